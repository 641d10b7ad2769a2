import shutil
import time
from types import SimpleNamespace

import pytest

from broadloom import BroadloomError, load_config
from broadloom.checkpoint import folder as folders
from tests.checkpoint.runs import attach_zeros, contents, make_config, open_run, saved_steps, train
from tests.commands import Job


def hold(folder):
    with folders.claim(folder):
        print("locked", flush=True)
        time.sleep(600)


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "LOCK_PATIENCE_SECONDS", 0)
    with Job(hold, tmp_path / "run") as job:
        job.wait_until(lambda: "locked" in job.stdout)
        for _ in range(2):  # a run that is turned away leaves the lock alone
            with pytest.raises(BroadloomError, match=f"locked by another run .process {job.process.pid} "):
                train(tmp_path / "run")
    assert (tmp_path / "run/.lock").exists()
    assert saved_steps(train(tmp_path / "run")) == [2, 4]


def test_one_process_cannot_enter_twice(tmp_path):
    with folders.claim(tmp_path / "run"), pytest.raises(BroadloomError, match="already"):
        train(tmp_path / "run")


@pytest.mark.parametrize("name", ["config.yaml", "config.json", "metrics.jsonl", "model/a.bin", "checkpoints/a.pt"])
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, name):
    file = tmp_path / "theirs" / name
    file.parent.mkdir(parents=True)
    file.write_text("theirs")
    before = contents(tmp_path / "theirs")
    with pytest.raises(BroadloomError, match="isn't a Broadloom run"):
        train(tmp_path / "theirs")
    assert contents(tmp_path / "theirs") == before


def test_a_folder_may_hold_other_files(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/slurm.out").write_text("log")
    train(tmp_path / "run")
    assert load_config(tmp_path / "run/config.yaml") == make_config(tmp_path / "run")
    assert (tmp_path / "run/slurm.out").read_text() == "log"


def test_a_mistake_before_training_leaves_no_trace(tmp_path):
    with pytest.raises(BroadloomError, match=r"missing\.jsonl"):
        train(tmp_path / "run", "data.train=missing.jsonl", f"output={tmp_path / 'runs/deep/run'}")
    assert not (tmp_path / "runs").exists()


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_over(run):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(BroadloomError, match="has a finished model but no checkpoint"):
        train(run)
    assert contents(run) == before


def test_a_run_whose_checkpoints_were_deleted_says_that_it_starts_over_and_keeps_its_metrics(run, log):
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")
    before = (run / "metrics.jsonl").read_text()
    train(run, "training.steps=1")
    assert "starts over" in log.text and (run / "metrics-earlier.jsonl").read_text() == before


def test_a_disk_with_too_little_room_is_named_before_the_first_step(tmp_path, monkeypatch, log):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=800_000))
    with open_run(tmp_path / "run", "checkpoint.keep=2") as run:
        pieces = attach_zeros(run, "cpu")
    size = sum(tensor.nbytes for piece in pieces for tensor in piece.tensors.values())
    assert f"room for 3 more checkpoint(s) of {size / 1e9:.3g} GB" in log.text


def test_with_checkpoints_off_no_weights_are_written(tmp_path):
    run = train(tmp_path / "run", "checkpoint={enabled: false}")
    assert (run / "metrics.jsonl").exists() and not list(run.rglob("*.safetensors"))
