"""What saves memory changes no result: recomputation, offloading and slices."""

import random
from unittest.mock import patch

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from broadloom.comm.streams import SideStream
from broadloom.engine import pinned
from broadloom.errors import BroadloomError
from broadloom.ops import norm
from broadloom.plan.job import Job
from broadloom.plan.layout.grid import Grid
from broadloom.spec.huggingface import resolve_architecture
from tests.training.harness import (
    GEMMA3,
    assert_same_tensors,
    make_config,
    run_alone,
)
from tests.training.test_layouts import BIASED, LORA, ON_GPU, RECOMPUTED
from tests.training.test_step import COMPACT, DEVICES, MUON, started


@pytest.mark.parametrize("settings", [(), LORA + RECOMPUTED])
def test_recomputing_activations_changes_no_gradient(settings):
    with patch.object(norm, "add_norm_forward", wraps=norm.add_norm_forward) as norms:
        kept = run_alone(make_config(*settings, "training.recompute_activations=false"))
        calls = norms.call_count
        recomputed = run_alone(make_config(*settings, "training.recompute_activations=true"))
    assert norms.call_count > 2 * calls
    assert_same_tensors(recomputed.gradients[-1], kept.gradients[-1], tolerance=0)


def products(config):
    """The FLOPs of a step's matmuls, for each token and layer, and its gradients."""
    with FlopCounterMode(display=False) as counter:
        gradients = run_alone(config, steps=1).gradients[0]
    counts = counter.get_flop_counts()["Global"]
    flops = sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    return flops / (config.training.batch_size * config.data.sequence_length * 3), gradients


# Of a block's weights: q and o, k and v, and gate and up. A norm after `down_proj` needs its 32 x 40 too.
@pytest.mark.parametrize(
    ("architecture", "settings", "weights"),
    [
        ({}, (), 32 * (2 * 32 + 2 * 16 + 2 * 40)),
        (BIASED, (), 32 * (2 * 32 + 2 * 16 + 40)),
        (GEMMA3, (), 32 * (2 * 64 + 2 * 32 + 3 * 40)),
        ({"intermediate_size": 48}, ("training.precision=fp8",), 32 * (2 * 32 + 2 * 16 + 2 * 48)),
    ],
)
def test_a_recomputed_block_leaves_out_the_product_that_nothing_reads(architecture, settings, weights, monkeypatch):
    monkeypatch.setattr("broadloom.training.startup.setup.has_float8", lambda device: True)
    config = make_config(*settings, "training.recompute_layers=all", **architecture)
    (kept, expected), (again, actual) = products(make_config(*settings, **architecture)), products(config)
    assert again - kept == pytest.approx(2 * weights)
    assert_same_tensors(actual, expected, tolerance=0)
    job = Job.of(config, resolve_architecture(config.model, None), Grid(), config.training.precision or "fp32")
    planned = job.cost(1).recomputation
    assert planned.flops + planned.fp8_flops == 2 * weights * config.data.sequence_length


def test_offload_checks_host_memory_first(monkeypatch):
    monkeypatch.setattr("broadloom.engine.optim.offload.host_memory_per_rank", lambda: 1000)
    with pytest.raises(BroadloomError, match="GiB of host memory"):
        started("optimizer.offload=true")


@pytest.mark.parametrize(
    ("line", "top", "name", "none"),
    [("0::", "", "memory.max", "max"), ("4:cpu,memory:", "memory", "memory.limit_in_bytes", str(2**63 - 4096))],
)
def test_slurms_memory_limit_is_found_between_the_task_and_the_top(tmp_path, line, top, name, none):
    task = tmp_path / "sys/fs/cgroup" / top / "slurm/job_7/step_0/task_0"
    task.mkdir(parents=True)
    (task / name).write_text(f"{none}\n")
    (task.parents[1] / name).write_text("123456\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:pids:/other\n{line}/slurm/job_7/step_0/task_0\n")
    assert min(pinned._cgroup_limits(tmp_path)) == 123456


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offload_takes_the_same_steps(device, precision, monkeypatch):
    """Part of each block's first moments travels early. On a GPU, the side streams lag behind at random."""
    chance = random.Random(0)
    if device == "cuda":
        monkeypatch.setattr(SideStream, "disturb", lambda: torch.cuda._sleep(chance.choice([0, 0, 0, 2_000_000])))
    monkeypatch.setattr("broadloom.engine.optim.offload.CHUNK", 2**15)
    monkeypatch.setattr("broadloom.training.trainer.early_moments", lambda *_: {1: 40_000, 2: 64, 3: 2**16})
    settings = (f"training.device={device}", f"training.precision={precision}")
    expected = run_alone(make_config(*settings, **ON_GPU), steps=4)
    actual = run_alone(make_config(*settings, "optimizer.offload=true", **ON_GPU), steps=4)
    assert actual.metrics == expected.metrics
    assert_same_tensors(actual.gradients[-1], expected.gradients[-1], tolerance=0)
    assert_same_tensors(actual.weights, expected.weights, tolerance=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", [(MUON,), (COMPACT,)])
def test_other_state_takes_the_same_steps_offloaded(device, optimizer):
    settings = (f"training.device={device}", "training.precision=bf16", *optimizer)
    expected, actual = (run_alone(make_config(*settings, f"optimizer.offload={on}"), steps=1) for on in (False, True))
    assert_same_tensors(actual.weights, expected.weights, tolerance=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "model", [(), ("model.lora={rank: 4, alpha: 4, dropout: 0.3}", "training.recompute_activations=true")]
)
def test_slices_and_inputs_on_the_host_change_no_gradient(device, model, monkeypatch):
    monkeypatch.setattr("broadloom.plan.job.SLICE_TOKENS", 10)
    settings = (f"training.device={device}", "training.precision=fp32", "parallel.breadth=2", *model)
    on_host = ("training.recompute_layers=2", "training.offload_inputs=true")
    expected, sent, sliced = (
        run_alone(make_config(*settings, *more), steps=1).gradients[0]
        for more in ((), on_host, (*on_host, "training.slice_feed_forward=true"))
    )
    assert_same_tensors(sent, expected, tolerance=0)
    assert_same_tensors(sliced, expected)
