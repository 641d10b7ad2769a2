import gzip
import json
import logging
import math
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch

from broadloom.comm.connect import Connection
from broadloom.config import load_config
from broadloom.errors import BroadloomError
from broadloom.report.history import read_starts
from broadloom.spec.huggingface import resolve_architecture
from broadloom.training.logs import profiling
from broadloom.training.logs.journal import Journal
from broadloom.training.logs.metrics import Metrics
from broadloom.training.startup.setup import plan_job
from tests.commands import SMALL_RUN

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def record(folder, norms, *overrides, done=0, device="cpu"):
    config = load_config(SMALL_RUN | {"output": folder}, overrides)
    connection = Connection(torch.device(device))
    setup = plan_job(config, resolve_architecture(config.model, 259), connection)
    with (
        patch("broadloom.training.logs.metrics.peak_flops", return_value=1e12),
        Metrics(setup, connection, done, 9) as metrics,
    ):
        norms = torch.tensor(norms, device=device)
        reused = torch.zeros((), device=device)
        for step, norm in enumerate(norms, start=done + 1):
            with metrics.timing(step):
                reused.copy_(norm * 2)
            values = {
                "loss": reused,
                "grad_norm": norm,
                "lr": 0.5,
                "target_tokens": torch.full((), 2**24 + 1).to(device),
            }
            metrics.record(step, values, tokens=100, flops=1e6)
        return metrics.healthy()


def rows(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=lambda name: pytest.fail(f"{name} isn't JSON")) for line in lines]


@pytest.mark.parametrize("device", DEVICES)
def test_a_line_for_each_step(tmp_path, device, caplog):
    with caplog.at_level(logging.INFO, "broadloom"):
        assert record(tmp_path, [1.0, 2.0, 3.0], device=device)
    assert [(row["step"], row["loss"], row["grad_norm"]) for row in rows(tmp_path)] == [(1, 2, 1), (2, 4, 2), (3, 6, 3)]
    last = rows(tmp_path)[-1]
    assert (last["lr"], last["target_tokens"]) == (0.5, 2**24 + 1)
    assert last["mfu"] == pytest.approx(last["tokens_per_s"] / 100 * 1e6 / 1e12)
    assert 0 < last["memory_allocated"] <= last["memory_reserved"]
    assert "step 1/9  loss 2.0000" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_skipped_steps_are_counted_over_a_resume_and_stop_the_run_in_a_row(tmp_path, device):
    limit = "training.max_skipped_steps=2"
    assert not record(tmp_path, [math.nan, 1.0, math.inf], limit, device=device)
    with pytest.raises(BroadloomError, match="2 steps in a row, up to step 6"):
        record(tmp_path, [1.0, math.nan, math.nan, 1.0, 1.0], limit, done=3, device=device)
    assert [row["skipped_steps"] for row in rows(tmp_path)[:6]] == [1, 1, 2, 2, 3, 4]
    assert [row["grad_norm"] for row in rows(tmp_path)[:3]] == [None, 1, None]


@pytest.mark.parametrize("leftover", [b"", b'{"step": 4, "lo', b"\0\0\0\n"])
def test_a_resume_leaves_each_step_once(tmp_path, leftover):
    record(tmp_path, [1.0, 1.0, 1.0])
    for name in ("metrics.jsonl", "starts.jsonl"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + leftover)
    record(tmp_path, [5.0, 5.0], done=2)
    assert [(row["step"], row["grad_norm"]) for row in rows(tmp_path)] == [(1, 1), (2, 1), (3, 5), (4, 5)]
    assert [start.step for start in read_starts(tmp_path)] == [0, 2]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_lines_outlast_a_full_disk_but_no_checkpoint_goes_ahead_of_them(tmp_path, monkeypatch, caplog):
    journal = Journal(tmp_path, 0)
    with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patches:
        patches.setattr(journal, "_file", full)
        journal.append({"step": 1})
        with pytest.raises(BroadloomError, match="No space left"):
            journal.sync()
    journal.append({"step": 2})
    journal.close()
    assert rows(tmp_path) == [{"step": 1}, {"step": 2}]
    assert "No space left" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_trace_of_the_chosen_step(tmp_path, device):
    record(tmp_path, [1.0, 1.0, 1.0], "logging.profile_steps=2", device=device)
    (path,) = (tmp_path / "traces").iterdir()
    assert path.name == "step-000002-rank-0.json.gz"
    assert "aten::mul" in {event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]}


def test_tensorboard_shows_each_step_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    record(tmp_path, [1.0, 1.0, 1.0], "logging.tensorboard=true")
    record(tmp_path, [2.0], "logging.tensorboard=true", done=1)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(1, 2), (2, 4)]


def test_wandb_resumes_its_run_and_cannot_end_ours(tmp_path, monkeypatch, caplog):
    wandb = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    record(tmp_path, [1.0], "logging.wandb=project")
    assert wandb.init.return_value.log.call_args.args[0].items() >= {"step": 1, "loss": 2}.items()
    wandb.init.return_value.log.side_effect = ConnectionError("offline")
    record(tmp_path, [1.0, 1.0], "logging.wandb=project", done=1)
    assert len({call.kwargs["id"] for call in wandb.init.call_args_list}) == 1
    assert len(rows(tmp_path)) == 3 and "Weights & Biases failed at step 2" in caplog.text


@pytest.mark.parametrize("text", [None, '{"traceEvents": ['], ids=["nothing", "half"])
def test_a_trace_that_the_profiler_failed_to_write_is_reported_so(tmp_path, monkeypatch, caplog, text):
    monkeypatch.setattr(profiling.profile, "export_chrome_trace", lambda _, to: text and Path(to).write_text(text))
    with profiling.trace(tmp_path / "step.json.gz", torch.device("cpu")):
        pass
    assert "couldn't be written" in caplog.text and not any(tmp_path.iterdir())
