"""lm-eval must score a model alike through its own `hf` model, through ours, and through the server."""

import json
import sys
from functools import partialmethod

import pytest

import broadloom
from broadloom.cli.lm_eval import lm_eval as command
from tests.generation.models import save_llama
from tests.serving.servers import KEY, serving

pytestmark = pytest.mark.slow

ROWS = [
    {"question": "The capital of France is", "choices": ["Paris", "a naïve river"], "answer": 0},
    {"question": "one, two, three,", "choices": ["five", "four"], "answer": 1},
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
    "generate_until": {"doc_to_target": "question", "generation_kwargs": {"until": ["e"], "max_gen_toks": 8}},
    "loglikelihood_rolling": {"doc_to_target": "{{question * 3}}"},
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A file for each kind of task."""
    from lm_eval.tasks import TaskManager

    # Reading the thousands of tasks that come with lm-eval would take most of the time.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    for kind, settings in TASKS.items():
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(shared | settings | {"task": kind, "output_type": kind}))
    return {kind: str(tmp_path / f"{kind}.yaml") for kind in TASKS}


def answers(model, arguments, tasks):
    import lm_eval

    results = lm_eval.simple_evaluate(model, arguments, tasks, device="cpu", bootstrap_iters=0)
    return {kind: [row["filtered_resps"] for row in rows] for kind, rows in results["samples"].items()}


def flat(choices):
    return [float(value) for row in choices for pair in row for value in pair]


def through_server(name, tasks, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serving(broadloom.load_generator(name, "cpu")) as address:
        arguments = {"model": "runs/tiny", "base_url": f"{address}/v1/completions", "auth_token": KEY, "batch_size": 4}
        return answers("local-completions", arguments | {"tokenizer_backend": "remote"}, tasks)


def test_every_kind_of_task_gets_the_answers_of_hf(tmp_path, tasks, monkeypatch):
    save_llama(folder := tmp_path / "model")
    expected = answers("hf", {"pretrained": str(folder), "max_length": 30}, [*tasks.values()])

    monkeypatch.setattr(sys, "argv", [])
    options = ["--model_args", "max_length=30", "--log_samples", "--output_path", str(tmp_path / "out")]
    command(str(folder), ["--tasks", *tasks.values(), *options], device="cpu")
    logs = {kind: next(tmp_path.glob(f"out/*/samples_{kind}_*")).read_text().splitlines() for kind in tasks}
    ours = {kind: [json.loads(line)["filtered_resps"] for line in lines] for kind, lines in logs.items()}
    choices = [[(logprob, greedy == "True") for logprob, greedy in row] for row in ours["multiple_choice"]]
    assert flat(choices) == pytest.approx(flat(expected["multiple_choice"]), abs=1e-3)
    assert flat([ours["loglikelihood_rolling"]]) == pytest.approx(flat([expected["loglikelihood_rolling"]]), abs=1e-3)
    assert ours["generate_until"] == expected["generate_until"]

    served = through_server(folder, [tasks["generate_until"]], monkeypatch)
    assert served["generate_until"][1] == expected["generate_until"][1]  # the other prompt was cut to fit


@pytest.mark.hub
def test_smollm2s_log_likelihoods_through_the_server_are_those_of_hf(tasks, monkeypatch):
    name, task = "HuggingFaceTB/SmolLM2-135M", [tasks["multiple_choice"]]
    expected = answers("hf", {"pretrained": name, "dtype": "float32"}, task)["multiple_choice"]
    assert flat(through_server(name, task, monkeypatch)["multiple_choice"]) == pytest.approx(flat(expected), abs=1e-4)
    assert {greedy for row in expected for _, greedy in row} == {True, False}
