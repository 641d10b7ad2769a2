import errno
import json
import resource
import shutil

import pytest

import broadloom
from broadloom import BroadloomError
from broadloom.checkpoint import export
from broadloom.checkpoint.snapshot import Snapshot
from broadloom.config.hub import model_folder
from tests.checkpoint.runs import (
    assert_same_run,
    attach_zeros,
    contents,
    flip_byte,
    make_config,
    open_run,
    rewind,
    saved_steps,
    train,
)
from tests.commands import Job
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

LAST = "checkpoints/step-000004"


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


def change_step(path):
    path.write_text(path.read_text().replace('"step": 4', '"step": 5'))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weight-00000.safetensors", cut_off, "bytes instead of"),
        ("weight-00000.safetensors", flip_byte, "doesn't match its checksum"),
        ("exp_avg_sq-00000.safetensors", flip_byte, "doesn't match its checksum"),
        ("exp_avg-00000.safetensors", lambda path: path.unlink(), "is missing"),
        ("tokenizer.json", flip_byte, "doesn't match its checksum"),
        ("manifest.json", lambda path: path.unlink(), "is missing"),
        ("manifest.json", cut_off, "isn't valid JSON"),
        ("manifest.json", change_step, "doesn't match its checksum"),
    ],
)
def test_a_damaged_checkpoint_is_reported_passed_over_and_kept(run, unbroken, log, file, damage, message):
    damage(run / LAST / file)
    damaged = {path.name: content for path, content in contents(run / LAST).items()}
    assert_same_run(train(run), unbroken)
    assert f"{run / LAST / file}" in log.text and message in log.text and "Resuming from step 2" in log.text
    assert {p.name: content for p, content in contents(run / "checkpoints/damaged-step-000004").items()} == damaged


def test_all_ranks_pass_over_what_one_of_them_finds(run, unbroken):
    flip_byte(run / LAST / "exp_avg-00000.safetensors")  # second by name, so rank 1 checks it
    run_ranks(broadloom.train, 2, make_config(run))
    assert (run / "checkpoints/damaged-step-000004").exists()
    assert_same_run(run, unbroken, 1e-5)


def test_a_run_with_no_whole_checkpoint_is_not_started_again(run):
    for file in run.glob("checkpoints/*/weight-00000.safetensors"):
        flip_byte(file)
    before = contents(run)
    with pytest.raises(BroadloomError, match="Every checkpoint there is damaged"):
        train(run)
    assert contents(run) == before


def test_readers_pass_over_damage_too_and_change_nothing(run, tmp_path):
    def exported_step():
        export(run, tmp_path / "out")
        return json.loads((tmp_path / "out/broadloom.json").read_text())["step"]

    flip_byte(run / LAST / "exp_avg-00000.safetensors")
    assert exported_step() == 4  # an export needs no moments
    flip_byte(run / LAST / "config.json")
    before = contents(run)
    assert exported_step() == 2 and model_folder(run).name == "step-000002"
    with pytest.raises(BroadloomError, match=r"config\.json doesn't match"):
        export(run / LAST, tmp_path / "out")
    assert contents(run) == before


def test_neighbouring_checkpoints_share_no_frozen_file(tmp_path):
    settings = ("model.lora={rank: 2}", "checkpoint={every: 1, keep: 4}")
    run = train(tmp_path / "run", *settings)
    whole = shutil.copytree(run, tmp_path / "whole")
    files = sorted(run.glob("checkpoints/*/frozen-00000.safetensors"))
    first, second, third, fourth = (file.stat().st_ino for file in files)
    assert first == third != second == fourth
    flip_byte(files[-1])
    assert_same_run(train(run, *settings), whole)


def test_what_a_kill_leaves_of_a_save_is_cleared(run, unbroken):
    (run / LAST).rename(run / "checkpoints/.partial-000004-0badcafe")
    assert_same_run(train(run), unbroken)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000002", "step-000004"]


def train_with_small_files(config):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    broadloom.train(config)


def test_a_disk_that_stays_full_stops_the_run_and_loses_no_checkpoint(run, unbroken):
    before = contents(rewind(run, 2) / "checkpoints")
    with Job(train_with_small_files, make_config(run, "checkpoint={every: 1, keep: 1}")) as job:
        job.wait()
    assert job.status != 0 and "couldn't be saved" in job.stderr and "File too large" in job.stderr
    assert contents(run / "checkpoints") == before
    assert_same_run(train(run), unbroken)


def train_with_a_full_disk(config, steps):
    """Only rank 1's disk is full, and only at these steps."""
    write = Snapshot.write

    def failing(snapshot, content, path):
        if path.name.endswith("00001.safetensors") and int(path.parent.name.split("-")[1]) in steps:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return write(snapshot, content, path)

    Snapshot.write = failing
    try:
        broadloom.train(config)
    except BroadloomError as error:
        return str(error)


def test_one_failed_save_is_outlived_and_two_raise_on_all_ranks(tmp_path):
    config = make_config(tmp_path / "run", "training.steps=6", "checkpoint={every: 1, keep: 9}")
    for message in run_ranks(train_with_a_full_disk, 2, config, (2, 4, 5)):
        assert "Step 5 couldn't be saved" in message and "No space left on device" in message
    assert sorted(path.name for path in (config.output / "checkpoints").iterdir()) == ["step-000001", "step-000003"]


def test_pruning_spares_milestones_and_the_best(tmp_path):
    def save(losses, *overrides):
        with open_run(tmp_path / "run", *overrides) as run:
            attach_zeros(run, "cpu")
            for loss in losses:
                run.save(run.step + 1, validation_loss=loss)
        return saved_steps(run.folder)

    losses = [float("nan"), 1.0, 3.0, None, 2.0, 3.0, None, 2.0]
    assert save(losses, "checkpoint={keep: 2, milestone_every: 3}") == [2, 3, 6, 7, 8]
    assert save([9.0, 8.0, 9.0, 9.0], "checkpoint={keep: 1}", "data.validation=harder.txt") == [2, 3, 6, 10, 12]
    assert save([None], "checkpoint={keep: 1, keep_best: false}") == [3, 6, 13]


def test_milestones_are_saved_between_the_regular_saves(tmp_path):
    assert saved_steps(train(tmp_path / "run", "checkpoint={every: 2, keep: 1, milestone_every: 3}")) == [3, 4]


def test_pruning_keeps_an_old_checkpoint_that_is_damaged(run, log):
    cut_off(run / "checkpoints/step-000002/weight-00000.safetensors")
    train(run, "training.steps=6")
    assert saved_steps(run) == [4, 6] and (run / "checkpoints/damaged-step-000002").exists()
    assert "step-000002/weight-00000.safetensors has" in log.text
