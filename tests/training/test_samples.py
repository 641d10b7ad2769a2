"""Generating on the weights that train."""

import json

import pytest
import torch

import broadloom
from broadloom.comm.connect import connect
from broadloom.config import load_config
from broadloom.errors import BroadloomError
from broadloom.generation.generator import Generator
from broadloom.generation.whole import whole_model
from broadloom.report.page import write_report
from broadloom.text import Conversation
from tests.commands import write_small_run
from tests.generation.models import BYTES
from tests.ranks import run_ranks
from tests.training.harness import make_config, make_task, make_trainer

MESSAGES = [{"role": "user", "content": "2 times 2?"}]
PROMPTS = f"samples.prompts={json.dumps(['<b>3 times', MESSAGES])}"
LORA = "model.lora={rank: 2, alpha: 2}"  # at the default scale, random adapters magnify one rounding 5,000 times


def samples_between_steps(layouts):
    """For each layout: a sample before a step and one after it, and whether they read the engine's memory."""
    outcomes = []
    with connect(make_config(*layouts[0]).training.device, 2) as connection:
        for layout in layouts:
            trainer = make_trainer(make_config(*layout, num_hidden_layers=4), connection)
            task, results = make_task(trainer, 10), []
            for step in (0, 1):
                if step:
                    trainer.step(task, step, lr=0.01)
                model = whole_model(trainer.engine)
                results += Generator(model, BYTES).generate(["ab"], max_new_tokens=4, seed=0, ignore_end=True)
            matrices = (units[1].mixer.layer.qkv._parts[0][0].data for units in (model.units, trainer.engine.modules))
            outcomes.append((results, len({matrix.data_ptr() for matrix in matrices}) == 1))
            trainer.optimizer.finish()
    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_layout_generates_from_its_latest_weights_and_only_zero_3_copies_them(device):
    base = [f"training.device={device}", "training.precision=fp32", LORA]
    ((expected, in_place),) = samples_between_steps([base])
    assert in_place and expected[0].logprobs != expected[1].logprobs
    layouts = [[*base, layout] for layout in ("parallel.zero=1", "parallel.zero=3", "parallel.context=2")]
    for outcomes in run_ranks(samples_between_steps, 2, layouts, device=device):
        assert [in_place for _, in_place in outcomes[:2]] == [True, False]
        for results, _ in outcomes:
            for result, wanted in zip(results, expected, strict=True):
                assert result.token_ids == wanted.token_ids
                assert result.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        [],
        [
            "model.implementation=transformers",
            "model.architecture={model_type: gpt2, n_embd: 32, n_layer: 2, n_head: 4}",
        ],
    ],
    ids=["native", "gpt2, whose matrices are transposed"],
)
def test_prompts_are_answered_at_each_validation_as_the_export_would(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    write_small_run(tmp_path, documents=20)
    shared = [LORA, "optimizer.lr=0.05", "training.steps=5", "training.evaluate_every=2", *model]

    broadloom.train(load_config("run.yaml", [*shared, PROMPTS, "samples.max_new_tokens=8", "samples.temperature=0.3"]))

    lines = [json.loads(line) for line in (tmp_path / "run/samples.jsonl").read_text().splitlines()]
    merged = broadloom.load_generator("run", "cpu")
    expected = merged.generate(["<b>3 times", Conversation(MESSAGES)], max_new_tokens=8, temperature=0.3, seed=0)
    assert [line["step"] for line in lines] == [2, 4, 5]
    assert [sample["text"] for sample in lines[-1]["samples"]] == [result.text for result in expected]
    page = write_report([tmp_path / "run"]).read_text()
    assert "&lt;b&gt;3 times" in page and page.count("<th>Step 4</th>") == 2

    def run_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Generator, "generate", run_out_of_memory)
    broadloom.train(load_config("run.yaml", [*shared, PROMPTS, "output=full"]))
    weights = [(tmp_path / run / "model/model.safetensors").read_bytes() for run in ("full", "run")]
    assert weights[0] == weights[1]  # a run goes on without its samples, and they change nothing


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["samples.prompts=[{Question: why}]"], "a text in quotes"),
        (["samples.prompts=[a, '']"], "samples.prompts: Prompt 2 is empty"),
        ([PROMPTS, "parallel.pipeline=2"], "parallel.pipeline splits it"),
    ],
)
def test_what_cannot_be_answered_is_refused_before_the_run(overrides, message):
    with pytest.raises(BroadloomError, match=message):
        broadloom.train(make_config(*overrides))
