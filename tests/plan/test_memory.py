"""The memory model against the bytes that the real engine holds, on the CPU."""

import gc
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from broadloom.comm.connect import connect
from broadloom.comm.group import Group
from broadloom.comm.link import emulated_link
from broadloom.plan.estimate.hardware import HARDWARE
from broadloom.plan.estimate.memory import memory_by_rank, usable_bytes
from broadloom.plan.schedule.actions import Kind
from broadloom.training.rehearsal import rehearsal_trainer
from broadloom.training.startup import setup
from tests.plan.jobs import TINY, changed, job_of
from tests.training.harness import MIXTURE, make_config

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_hidden_layers": 6}
STARCODER = {"model_type": "starcoder2"}
WIDE_EXPERTS = MIXTURE | {"moe_intermediate_size": 96, "num_experts_per_tok": 8}
CASES = {
    "plain": (1, [], {}),
    "fp32": (1, ["training.precision=fp32"], {}),
    "fp8": (2, ["training.precision=fp8"], {}),
    "fp8 with biases": (1, ["training.precision=fp8"], STARCODER),
    "cheap recomputation": (1, ["training.recompute_activations=true"], {}),
    "LoRA": (2, ["model.lora={rank: 8}"], {"tie_word_embeddings": True}),
    "frozen products": (2, ["model.freeze=['*.mlp']", "parallel.zero=2"], {}),
    "a frozen gate": (1, ["model.freeze=['*.gate_proj']"], {}),
    "a frozen gate in fp8": (1, ["model.freeze=['*.gate_proj']", "training.precision=fp8"], {}),
    "offload": (1, ["optimizer.offload=true"], STARCODER),
    "slices": (1, ["training.slice_feed_forward=true"], {}),
    "LoRA in fp8": (1, ["model.lora={rank: 8}", "training.precision=fp8"], {}),
    "QLoRA": (2, ["model.lora={rank: 8}", "model.quantize=nf4"], {}),
    "Muon": (1, ["optimizer.name=muon"], {}),
    "compact": (1, ["optimizer.state=compact"], {}),
    "head norms": (4, ["parallel={zero: 1, shard_ranks: 2, reduce_precision: bf16}"], {"model_type": "qwen3"}),
    "tensor": (8, ["parallel.tensor=4", "training.recompute_activations=true"], {}),
    "context": (4, ["parallel.context=4"], {}),
    "experts": (2, ["parallel.tensor=2"], MIXTURE | {"moe_intermediate_size": 96}),
    "expert ranks": (4, ["parallel.expert=2"], WIDE_EXPERTS),
    "experts in FP8": (4, ["parallel.expert=2", "training.precision=fp8"], WIDE_EXPERTS),
    "adapters on experts": (1, ["model.lora={rank: 8, targets: [experts]}"], MIXTURE | {"moe_intermediate_size": 96}),
    "pipeline": (4, ["parallel={pipeline: 2, stages_per_rank: 3}"], {}),
}


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._storages = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return result

    def count(self):
        return sum(size for storage, size in self._storages.items() if not storage.expired())


@pytest.mark.parametrize("case", CASES)
def test_state_and_kept_activations_are_what_the_engine_holds(case, monkeypatch):
    monkeypatch.setattr("broadloom.plan.job.SLICE_TOKENS", 24)
    ranks, overrides, architecture = CASES[case]
    sizes = ["data.sequence_length=64", "training.batch_size=1", "training.precision=bf16"]
    config, after_forward = make_config(*sizes, *overrides, **SHAPE, **architecture), {}
    with emulated_link(ranks, latency=0), patch.object(setup, "has_float8", lambda _: True), LiveBytes() as live:
        trainer, task = rehearsal_trainer(config, steps=1)
        gc.collect()
        state, runner = live.count(), trainer.engine._runner

        def act(action, *arguments, original=runner._act):
            original(action, *arguments)
            if action.kind is Kind.FORWARD:
                after_forward[action.unit] = live.count()

        runner._act = act
        trainer.step(task, 1, 1e-3)
    job = trainer.job
    planned = replace(memory_by_rank(job)[0], activations=0, other=0).total
    on_host = 12 * sum(layout.trained.size for layout in job.layouts) * config.optimizer.offload
    assert planned + on_host == pytest.approx(state, rel=2e-3)
    if job.grid.pipeline == 1:
        assert job.cost(4).kept == pytest.approx(after_forward[4] - after_forward[3], rel=0.01)


@pytest.mark.parametrize("rows", [1, 3])
def test_offloaded_moments_arrive_early_only_in_memory_that_activations_have_left(rows, monkeypatch):
    """With three rows, the last micro-batch is the shorter one."""
    sizes = ["data.sequence_length=16", f"training.batch_size={rows}", "training.micro_batch_size=2"]
    config = make_config(
        *sizes, "optimizer.offload=true", "training.precision=bf16", "training.recompute_layers=2", **SHAPE
    )
    monkeypatch.setattr("broadloom.training.trainer.own_hardware", lambda _: replace(HARDWARE["h100"], host_gbs=1e9))
    held = {Kind.FORWARD: [], Kind.BACKWARD: []}
    with emulated_link(1, latency=0), LiveBytes() as live:
        trainer, task = rehearsal_trainer(config, steps=1)
        runner, visitors = trainer.engine._runner, trainer.engine.state.pending.borrowed
        arrived = set()

        def act(action, *arguments, original=runner._act):
            original(action, *arguments)
            held.get(action.kind, []).append(live.count())
            arrived.update(visitors)

        runner._act = act
        trainer.step(task, 1, 1e-3)
    assert len(arrived) == 4
    assert max(held[Kind.BACKWARD]) <= max(held[Kind.FORWARD])


@pytest.mark.parametrize(
    ("layout", "ranks", "tied"),
    [
        ("{}", 1, False),
        ("{}", 4, False),
        ("{pipeline: 2}", 2, True),
        ("{pipeline: 4, shard_ranks: 2, context: 2}", 16, False),
        ("{tensor: 4}", 8, False),
    ],
)
def test_the_planner_leaves_room_for_each_communicator_that_a_rank_opens(layout, ranks, tied):
    job, h100 = job_of(changed(TINY, tie_word_embeddings=tied), f"parallel={layout}", ranks=ranks), HARDWARE["h100"]
    with emulated_link(ranks, rank=ranks // 2), connect("cpu") as connection:
        world = setup.job_world(job, connection)
    groups = [group for group in (*vars(world).values(), *world.sharers.values()) if isinstance(group, Group)]
    opened = sum(group.size > 1 for group in groups) + (world.pipeline.size > 2)  # torch opens one for each neighbour
    lost = usable_bytes(job_of(TINY), h100) - usable_bytes(job, h100)
    assert lost == pytest.approx(0.97 * 0.6e9 * opened)
