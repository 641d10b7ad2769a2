"""Weights that give no finite step never become a checkpoint or an export."""

import math
from itertools import pairwise

import pytest

from broadloom import BroadloomError
from broadloom.training.trainer import Trainer
from tests.checkpoint.runs import (
    assert_same_run,
    attach_zeros,
    metric,
    open_run,
    rewind,
    saved_steps,
    train,
    weights,
)
from tests.data.fixtures import write_lines


@pytest.mark.parametrize(
    "settings",
    [
        ["training.steps=6"],
        ["training.steps=3"],
        ["training.steps=6", "checkpoint.every=1"],
        ["training.time_limit_minutes=1e-9"],
    ],
    ids=["to its end", "in its last step", "with a save on the ruinous step", "and stops at once"],
)
def test_a_ruined_run_fails_and_a_sane_rate_goes_on_from_the_sound_state(run, unbroken, settings):
    with pytest.raises(BroadloomError, match="finite"):
        train(rewind(run, 2), "checkpoint.keep=1", "optimizer.lr=1e30", *settings)
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000002"] and not (run / "model").exists()
    assert_same_run(train(run, "checkpoint.keep=1"), unbroken)


def test_weights_that_overflow_into_a_gradient_of_zero_are_ruined_too(tmp_path):
    settings = ["model.architecture.model_type=qwen3", "checkpoint.keep=1"]
    run = train(tmp_path / "run", *settings, "training.steps=2")
    with pytest.raises(BroadloomError, match="too large"):
        train(run, *settings, "training.steps=6", "optimizer.lr=1e12")
    assert metric(run, "grad_norm")[-1] == 0 and saved_steps(run) == [2]


def test_a_save_whose_weights_are_small_but_give_no_finite_gradient_is_dropped(run, monkeypatch):
    def backward(trainer, *arguments, real=Trainer._backward):
        means, norm = real(trainer, *arguments)
        return means, norm * (math.nan if trainer.optimizer.updates > 2 else 1)

    monkeypatch.setattr(Trainer, "_backward", backward)
    rewind(run, 2)
    for steps in (3, 20):
        with pytest.raises(BroadloomError, match="finite"):
            train(run, f"training.steps={steps}", "checkpoint={every: 1, keep: 1}")
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000002"]


def test_bad_rows_cost_a_sound_state_neither_its_save_nor_its_export(tmp_path, monkeypatch):
    def load(trainer, task, step, rows, real=Trainer._load):
        trainer.has_bad_rows = step > 2
        return real(trainer, task, step, rows)

    def backward(trainer, *arguments, real=Trainer._backward):
        means, norm = real(trainer, *arguments)
        return means, norm * (math.nan if trainer.has_bad_rows else 1)

    monkeypatch.setattr(Trainer, "_load", load)
    monkeypatch.setattr(Trainer, "_backward", backward)
    with pytest.raises(BroadloomError, match="2 steps in a row"):
        train(tmp_path / "run", "training.max_skipped_steps=2")
    assert saved_steps(tmp_path / "run") == [2]
    assert saved_steps(train(tmp_path / "run", "training.time_limit_minutes=1e-9")) == [2, 3]
    assert metric(train(tmp_path / "run"), "skipped_steps")[-1] == 2 and weights(tmp_path / "run/model")


def test_a_save_that_an_error_left_unproven_displaces_no_other(tmp_path):
    with pytest.raises(ZeroDivisionError), open_run(tmp_path / "run", "checkpoint.keep=1") as run:
        attach_zeros(run, "cpu")
        run.save(1)
        run.save(2, proven=False)
        raise ZeroDivisionError
    assert saved_steps(run.folder) == [1, 2]


def test_a_step_with_no_targets_changes_no_weight(tmp_path):
    data = write_lines(tmp_path / "ids.jsonl", [{"input_ids": [1] * 48, "labels": [1] * 9 + [-100] * 39}])
    settings = [f"data.train={data}", "training.batch_size=1", "checkpoint={every: 1, keep: 9}"]
    run = train(tmp_path / "run", *settings)
    saved = [(run / f"checkpoints/step-00000{step}/weight-00000.safetensors").read_bytes() for step in (1, 2, 3, 4)]
    learnt = [targets > 0 for targets in metric(run, "target_tokens")[1:]]
    assert not all(learnt) and [before != after for before, after in pairwise(saved)] == learnt
