"""Prompts for grpo, as users have them."""

import pytest

from broadloom.config import load_config
from broadloom.config.schema import ModelConfig
from broadloom.data import prepare_data
from broadloom.data.prompts import prompts_at
from broadloom.errors import BroadloomError
from broadloom.text import load_tokenizer
from tests.training.harness import LLAMA

ASKED, ANSWERED = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
CONFIG = {
    "output": "run",
    "objective": "grpo",
    "model": {"architecture": LLAMA},
    "data": {"sequence_length": 64},
    "training": {"epochs": 1},
    "grpo": {"max_new_tokens": 8, "rewards": "exact"},
}


def prepared(rows, *overrides):
    return prepare_data(load_config(CONFIG, overrides), load_tokenizer(ModelConfig()), train_data=rows)


@pytest.mark.parametrize(
    ("row", "overrides", "content", "fields"),
    [
        ({"prompt": "Why?", "completion": "So."}, [], "Why?", {"completion": "So."}),
        ({"text": "Why?"}, ["grpo.chat=true"], [ASKED], {}),
        ({"Question": "Why?", "answer": 4}, [], [ASKED], {"answer": 4}),
        ({"messages": [ASKED, ANSWERED]}, [], [ASKED], {"answer": "So."}),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, [], [ASKED], {}),
        ({"instruction": "Why?", "output": "So."}, [], [ASKED], {"output": "So."}),
        ({"chosen": [ASKED, ANSWERED]}, [], [ASKED], {"answer": "So."}),
        ({"q": "Why?", "id": 1}, ["data.train={path: train_data, fields: {prompt: q}, ignore: [id]}"], "Why?", {}),
    ],
)
def test_prompts_come_from_any_format(row, overrides, content, fields):
    (prompt,) = prompts_at(prepared([row], *overrides).train, range(8))
    assert (prompt.content, prompt.fields) == (content, fields)


def test_prompts_with_no_room_are_dropped_and_held_out_ones_are_never_trained(caplog):
    rows = [{"prompt": "x" * length} for length in range(49, 59)] + [{"prompt": ""}, {"prompt": "y", "extra": 1}]
    data = prepared(rows, "data.validation_share=0.2")
    trained, held = (
        [p.content for p in prompts_at(one, range(99))] for one in (data.train, data.validation["held_out"])
    )
    assert len(held) == 2 and sorted(trained + held) == [row["prompt"] for row in rows[:9] + rows[-1:]]
    assert "train_data[9]): over 57 tokens" in caplog.text and "the prompt is empty" in caplog.text
    assert all("extra" in prompt.fields for prompt in prompts_at(data.train, range(99)))
    with pytest.raises(BroadloomError, match=r"train_data\[0\]: the record's fields are `q`, and a prompt is one of"):
        prepared([{"q": "Why?"}])
