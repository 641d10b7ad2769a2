import json

import pytest

from tests.commands import run
from tests.data.fixtures import write_lines


@pytest.fixture
def config(tmp_path):
    records = [{"prompt": "[red]2+2?\x1b[2J", "completion": "four"}, {"prompt": "long" * 20, "completion": "x"}]
    settings = {
        "output": str(tmp_path / "run"),
        "objective": "sft",
        "model": {"architecture": {"model_type": "llama"}},
        "data": {"train": str(write_lines(tmp_path / "a.jsonl", records)), "sequence_length": 36},
        "training": {"epochs": 4, "batch_size": 3},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings))
    return tmp_path / "run.yaml"


def test_inspect_marks_the_trained_tokens_and_leaves_text_inert(config):
    output = run("inspect", config, "--rows", 1).stdout
    assert output.count("[red]2+2?\\x1b[2J«four") == 1
    assert "50.0% full" in output
    assert "dropped 1 (first: one of 82 tokens): longer than 36 tokens" in output
    assert "last step, 2" in run("inspect", config, "--step", 3, status=1).stderr


def test_prepare_fills_the_cache_and_writes_no_run(config, tmp_path):
    first = run("prepare", config, f"data.cache={tmp_path}/cache", "--json")
    second = run("inspect", config, f"data.cache={tmp_path}/cache", "--json", "--step", 2)
    assert "Tokenising" in first.stderr and "Tokenising" not in second.stderr
    assert (json.loads(first.stdout)["steps"], json.loads(first.stdout)["train"][0]["tokens"]) == (2, 18)
    assert [(row["row"], row["target_tokens"]) for row in json.loads(second.stdout)["rows"]] == [(3, 5)]
    assert not (tmp_path / "run").exists()
