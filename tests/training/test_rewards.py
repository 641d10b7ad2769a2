"""Rewards as users write them."""

import json
import time

import numpy as np
import pytest

from broadloom.cli import main
from broadloom.config.schema import GrpoConfig
from broadloom.data.prompts import Prompt, prompts_at
from broadloom.errors import RewardError
from broadloom.training.rewards import load_rewards
from broadloom.training.rewards.calling import Completion
from tests.data.test_prompts import ANSWERED, ASKED, CONFIG, prepared
from tests.training.harness import LLAMA


def completion(text, answer=None, place="row 1"):
    return Completion(Prompt(np.ones(1, int), "Why?", {"answer": answer}, place), text, list(text.encode()))


@pytest.mark.parametrize(
    ("reward", "text", "answer", "score"),
    [
        ("number", "3 boxes cost $1,200.50.", "It is 2 * 600.25\n#### 1200.5", 1),
        ("number", "So it is 18, not 19", 18, 0),
        ("number", "10-3", "-3", 0),
        ("number", "x = \N{MINUS SIGN}3.", -3, 1),
        ("number", "1,2,3", 3.0, 1),
        ("number", "about .00001", 1e-5, 1),
        ("number", "no idea", 0, 0),
        ("exact", " Paris\n", "Paris", 1),
        ("exact", "paris", "Paris", 0),
        ({"function": "pattern", "pattern": "<a>.*</a>$"}, "so <a>1\n2</a>", None, 1),
        ({"function": "length", "tokens": 4}, "sixsix", None, -0.5),
    ],
)
def test_the_built_in_rewards(reward, text, answer, score):
    (loaded,) = load_rewards(GrpoConfig(rewards=reward))
    assert loaded.scores([completion(text, answer)], minutes=1) == [score]


def hangs(completions):
    while True:
        try:
            time.sleep(60)
        except Exception:
            continue


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda completions: [1 / int(x) for x in completions],
            r"ZeroDivisionError.*test_rewards.py, line.* on row 2\.",
        ),
        (lambda completions: [1, None], r"returned None, not a finite number, on row 2\."),
        (lambda completions: np.array([np.nan, 1]), r"returned nan, not a finite number, on row 1\."),
        (lambda completions: [1, "1"], "returned '1', not a finite number"),
        (lambda completions: [1], "returned 1 values, not a list of 2 numbers, on row 1; row 2"),
        (lambda completions: None, "returned None, not a list"),
        (lambda solution: solution, "missing 1 required positional argument: 'solution'"),
        (hangs, r"hangs hadn't returned.*test_rewards.py, line.* on row 1; row 2"),
    ],
)
def test_a_bad_reward_is_named_with_its_row(function, message):
    (reward,) = load_rewards(GrpoConfig(), [function])
    with pytest.raises(RewardError, match=message):
        reward.scores([completion("1"), completion("0", place="row 2")], minutes=0.001 if function is hangs else 1)


def test_a_chats_reward_gets_messages_that_it_may_change_and_may_be_async():
    async def reward(prompts, completions, completion_ids, **others):
        assert (prompts, completions, completion_ids, others) == ([[ASKED]], [[ANSWERED]], [[7]], {"level": [2]})
        prompts[0].clear()
        return [True]

    (prompt,) = prompts_at(prepared([{"prompt": [ASKED], "level": 2}]).train, range(8))
    assert load_rewards(GrpoConfig(), [reward])[0].scores([Completion(prompt, "So.", [7])], minutes=1) == [1]
    assert prompt.content == [ASKED]


def test_inspect_tries_the_rewards_and_plan_runs_none_but_counts_the_cache(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*arguments, "--json"])
        assert not ended.value.code, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.csv").write_text("prompt,answer\nWhy?,So.\n")
    (tmp_path / "run.yaml").write_text(json.dumps(CONFIG | {"data": {"train": "prompts.csv", "sequence_length": 64}}))
    (row,) = command("inspect", "run.yaml")["rows"]
    assert [(one["completion"], one["scores"]) for one in row["trials"]] == [("", {"exact": 0}), ("So.", {"exact": 1})]

    plain, with_kl = (command("plan", "run.yaml", "grpo.rewards=absent.py:f", f"grpo.beta={beta}") for beta in (0, 0.1))
    keys_and_values = 3 * 2 * 2 * 8 * 64  # layers, both, heads, their size, tokens
    assert plain["sampling_memory"] == 8 * 8 * 2 * (keys_and_values + LLAMA["vocab_size"])
    assert plain["memory"][0]["teacher"] == 0 < with_kl["memory"][0]["teacher"]
