"""What a step promises beyond its arithmetic."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from broadloom.comm.connect import connect
from broadloom.comm.group import Group
from broadloom.engine.sharding import Sharding
from tests.ranks import run_ranks
from tests.training.harness import (
    assert_same_tensors,
    make_config,
    make_task,
    make_trainer,
    run_alone,
)
from tests.training.test_layouts import ON_GPU

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MUON, COMPACT = "optimizer.name=muon", "optimizer.state=compact"


def started(*overrides, **architecture):
    config = make_config(*overrides, **architecture)
    with connect(config.training.device, 1) as connection:
        trainer = make_trainer(config, connection)
    return trainer, make_task(trainer, length=20)


def state_of(trainer):
    trainer.optimizer.finish()
    return [tensor.float().clone() for piece in trainer.pieces() for tensor in piece.tensors.values()]


def bytes_of(trainer):
    tensors = [t for unit in trainer.engine.state.units.values() for t in vars(unit).values() if torch.is_tensor(t)]
    for segment in (segment for segments in trainer.optimizer.segments.values() for segment in segments):
        tensors += [t for stored in (segment.master, *segment.moments) for t in stored if t is not None]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", [(), (MUON, COMPACT)])
def test_a_step_with_a_bad_gradient_leaves_no_trace(device, optimizer):
    settings = (f"training.device={device}", "training.precision=fp32", *optimizer)
    (trainer, task), (unharmed, _) = started(*settings), started(*settings)
    before = state_of(trainer)
    with patch.object(task.objective, "_z_loss", float("inf")):
        assert not trainer.step(task, 1, 1e-2).values["grad_norm"].isfinite()
    assert all(map(torch.equal, state_of(trainer), before))
    trainer.step(task, 2, 1e-2)
    unharmed.step(task, 2, 1e-2)
    torch.testing.assert_close(state_of(trainer), state_of(unharmed))


def test_a_step_without_targets_has_no_gradient():
    trainer, task = started()
    trainer.step(task, 1, 1e-2)
    values = trainer.step(task, 50, 1e-2).values
    assert (values["loss"], values["grad_norm"], values["target_tokens"]) == (0, 0, 0)


def test_evaluation_writes_no_gradient():
    trainer, task = started()
    trainer.evaluate(task)
    assert not any(unit.gradient.any() for unit in trainer.engine.state.units.values())


def test_bytes_for_each_parameter():
    trained, _ = started("training.precision=bf16")
    adapted, _ = started("training.precision=bf16", "model.lora={rank: 2}")
    elements = sum(unit.layout.size for unit in trained.engine.state.units.values())
    adapters = sum(unit.layout.trained.size for unit in adapted.engine.state.units.values())
    assert bytes_of(trained) == 18 * elements
    assert bytes_of(started("training.precision=bf16", COMPACT)[0]) <= 9.25 * elements
    assert bytes_of(adapted) == 2 * elements + 18 * adapters


class Operators(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten" and not function.is_view:
            self.seen[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def watch_sharding(*overrides):
    """The collectives of a step, and the operators that gathers and reduces run beside them."""
    trainer, task = started(*overrides, num_hidden_layers=6)
    collectives, operators = Counter(), Counter()

    def watched(method):
        def call(self, owner):
            with Operators(operators):
                method(self, owner)

        return call

    with (
        patch.multiple(Sharding, gather=watched(Sharding.gather), reduce=watched(Sharding.reduce)),
        patch.multiple(
            Group,
            all_gather=lambda *_: collectives.update(["gather"]),
            reduce_scatter=lambda *_: collectives.update(["reduce"]),
        ),
    ):
        trainer.step(task, 1, 1e-2)
    return collectives, set(operators)


def watch_several():
    wave = ("training.batch_size=8", "parallel.breadth=4")
    cases = [("training.batch_size=2",), wave, (*wave, "training.recompute_layers=all"), (*wave, "parallel.zero=1")]
    return [watch_sharding(*case) for case in cases]


def test_a_wave_shares_its_collectives_and_copies_nothing():
    single, wave, recomputed, resident = run_ranks(watch_several, 2)[0]
    # Eight units go forward. Of the six blocks, three are still in their slots when the backward pass starts.
    assert single == wave == recomputed == ({"gather": 8 + 3, "reduce": 8}, {"zero_"})
    assert resident[0] == {"gather": 8, "reduce": 8}


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [(), ("objective=dpo", "model.lora={rank: 8}"), ("optimizer.offload=true",)])
def test_the_host_never_waits_inside_a_step(overrides):
    trainer, task = started("training.device=cuda", "data.sequence_length=128", *overrides, **ON_GPU)
    trainer.step(task, 1, 1e-2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = trainer.step(task, 2, 1e-2).values
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values["grad_norm"].isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [(), ("optimizer.offload=true",), ("objective=dpo", "model.lora={dropout: 0.1}")])
def test_fp32_on_a_gpu_takes_the_steps_of_the_cpu(overrides, monkeypatch):
    monkeypatch.setattr("broadloom.engine.optim.offload.CHUNK", 1024)
    actual = run_alone(make_config("training.device=cuda", "training.precision=fp32", *overrides))
    expected = run_alone(make_config(*(setting for setting in overrides if "offload" not in setting)))
    assert_same_tensors(actual.gradients[1], expected.gradients[1])
    assert_same_tensors(actual.weights, expected.weights)


@pytest.mark.gpu
def test_qlora_on_a_gpu_takes_the_steps_of_the_cpu():
    settings = ("model.lora={rank: 4, alpha: 4}", "model.quantize=nf4", "training.precision=fp32")
    actual, expected = (run_alone(make_config(*settings, f"training.device={on}")) for on in ("cuda", "cpu"))
    assert_same_tensors(actual.gradients[1], expected.gradients[1])
