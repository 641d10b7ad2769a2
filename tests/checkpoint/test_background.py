"""A save runs beside training, and still holds the state of its own step."""

import threading

import pytest
import torch

from broadloom.checkpoint import snapshot
from broadloom.checkpoint.reading import Checkpoint
from broadloom.comm.streams import SideStream
from tests.checkpoint.runs import assert_same_run, attach_zeros, open_run, rewind, saved_steps, train

pytestmark = pytest.mark.slow


def changing(pieces):
    return [tensor for piece in pieces if not piece.parameter.frozen for tensor in piece.tensors.values()]


def stored_values(folder, step, pieces):
    Checkpoint(folder / f"checkpoints/step-{step:06d}").restore(pieces)
    return torch.cat([tensor.flatten() for tensor in changing(pieces)]).unique().tolist()


def test_training_goes_on_during_a_save_and_only_the_update_waits(tmp_path, monkeypatch):
    disk, write = threading.Event(), snapshot.write_safetensors
    monkeypatch.setattr(snapshot, "write_safetensors", lambda *arguments: disk.wait(60) and write(*arguments))
    with open_run(tmp_path / "run") as run:
        pieces = attach_zeros(run, "cpu")
        run.save(1)
        update = threading.Thread(target=lambda: (run.before_update(), torch._foreach_add_(changing(pieces), 1)))
        update.start()
        update.join(0.1)
        assert update.is_alive() and saved_steps(run.folder) == []
        disk.set()
        update.join()
    assert stored_values(run.folder, 1, pieces) == [0]


def test_an_error_in_training_lets_the_save_finish(tmp_path):
    with pytest.raises(ZeroDivisionError), open_run(tmp_path / "run") as run:
        attach_zeros(run, "cpu")
        run.save(1)
        raise ZeroDivisionError
    assert saved_steps(run.folder) == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["copy", "update"])
@pytest.mark.parametrize("staged", [True, False])
def test_a_save_holds_its_own_step_whichever_stream_is_late(tmp_path, monkeypatch, late, staged):
    def delay(on_default_stream):
        if (torch.cuda.current_stream() == torch.cuda.default_stream()) == on_default_stream:
            torch.cuda._sleep(100_000_000)

    if late == "copy":
        monkeypatch.setattr(SideStream, "disturb", lambda: delay(on_default_stream=False))
    if not staged:
        monkeypatch.setattr(snapshot, "host_memory_per_rank", lambda: 0)
    with open_run(tmp_path / "run") as run:
        pieces = attach_zeros(run, "cuda")
        for step in (1, 2, 3):
            run.before_update()
            if late == "update":
                delay(on_default_stream=True)
            torch._foreach_add_(changing(pieces), 1)
            run.save(step)
    assert [stored_values(run.folder, step, pieces) for step in (1, 2, 3)] == [[1], [2], [3]]


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["optimizer.offload=false", "optimizer.offload=true", "model.lora={rank: 8}"])
def test_a_gpu_run_resumes(tmp_path, setting):
    settings = ["training.device=cuda", "model.architecture.head_dim=64", "model.architecture.hidden_size=128", setting]
    whole = train(tmp_path / "whole", *settings)
    resumed = train(rewind(train(tmp_path / "resumed", *settings), 2), *settings)
    assert_same_run(resumed, whole, 2**-8)  # one rounding of the export's bf16: some kernels add in any order
