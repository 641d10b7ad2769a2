"""Every layout takes the steps of one rank: the same loss, gradient norm, gradients and weights."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from broadloom.comm.streams import SideStream
from broadloom.engine.sharding import Sharding
from tests.ranks import run_ranks
from tests.training.harness import (
    GEMMA3,
    GEMMA4,
    GLM,
    GPT_OSS,
    MIXTURE,
    OLMO3,
    PHI3,
    QWEN3_5,
    assert_same_tensors,
    make_config,
    merge,
    run_alone,
    take_steps,
)

pytestmark = pytest.mark.slow

TIED = {"tie_word_embeddings": True}
DEEP = {"num_hidden_layers": 7}
BIASED = {"model_type": "starcoder2", "sliding_window": 7}
SPARSE = (
    "model.sparse_attention={block: 16, local_blocks: 1, stride: 4, dense_layers: [1]}",
    "data.sequence_length=90",
)
MANY_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 64}
LORA = ("model.lora={rank: 4, alpha: 4, dropout: 0.3}",)
FROZEN = ("model.freeze=['model.embed_tokens.*', 'model.layers.0.*', 'model.layers.1.*', '*k_proj.*']",)
RECOMPUTED = ("training.recompute_layers=2",)
MUON, COMPACT = ("optimizer.name=muon",), ("optimizer.state=compact",)
QLORA = (*LORA, "model.quantize=nf4")
IN_BLOCKS = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}  # half a row is a block of NF4
SFT, DPO = ("objective=sft",), ("objective=dpo",)
DISTILL = ("objective=distill", "distill={teacher: unused, temperature: 2, label_weight: 0.5}")
# Heads of a size that the GPU's attention kernels are tuned for.
ON_GPU = {"head_dim": 64, "hidden_size": 128, "intermediate_size": 256}
EXPERTS = MIXTURE | {"num_hidden_layers": 2, "router_aux_loss_coef": 0.5}
# With equal scores, every token goes to the same expert, and all ranks but one get none.
LOPSIDED, FROZEN_ROUTER = EXPERTS | {"initializer_range": 0.0, "num_experts_per_tok": 1}, ("model.freeze=['*.gate']",)


@dataclass(frozen=True, eq=False)
class Layout:
    ranks: int
    parallel: str
    settings: tuple = ()
    architecture: dict = field(default_factory=dict)

    def config(self, *overrides, alone=False):
        parallel = () if alone else (f"parallel={{{self.parallel}}}",)
        return make_config(*self.settings, *parallel, *overrides, **self.architecture)

    def __str__(self):
        extras = [setting.partition("={")[0].partition("=[")[0] for setting in self.settings]
        family = self.architecture.get("model_type")
        extras += [family] if family else [key for key in self.architecture if key not in ON_GPU]
        return " ".join([f"{self.ranks}_ranks", self.parallel, *extras])


LAYOUTS = [
    *(Layout(ranks, f"zero: {zero}") for ranks in (2, 3, 4) for zero in (1, 2, 3)),
    *(Layout(2, f"zero: {zero}, breadth: 2", RECOMPUTED, TIED) for zero in (1, 2, 3)),
    Layout(3, "zero: 3, breadth: 3", ("training.batch_size=11",), DEEP),
    Layout(4, "zero: 3", ("training.batch_size=2",), TIED),
    Layout(3, "zero: 3", FROZEN, DEEP | TIED),
    Layout(2, "zero: 3", ("optimizer.offload=true",)),
    Layout(2, "zero: 3", ("training.keep_gathered=3", *RECOMPUTED), DEEP),
    Layout(3, "shard_ranks: 1"),
    Layout(4, "zero: 1, shard_ranks: 2"),
    Layout(4, "zero: 3, shard_ranks: 2, breadth: 2", ("training.batch_size=11",), TIED),
    Layout(2, "pipeline: 2"),
    Layout(2, "pipeline: 2, stages_per_rank: 2, breadth: 2", (), TIED),
    Layout(2, "pipeline: 2, stages_per_rank: 3, defer_weight_gradients: false", RECOMPUTED, DEEP),
    Layout(2, "pipeline: 2, stages_per_rank: 2", FROZEN, DEEP | TIED),
    Layout(2, "pipeline: 2, schedule: gpipe", RECOMPUTED, BIASED),
    Layout(3, "pipeline: 3, schedule: 1f1b", (), DEEP | TIED),
    Layout(3, "pipeline: 3, stages_per_rank: 2, schedule: depth_first", (), DEEP),
    Layout(4, "pipeline: 4, stages_per_rank: 2", ("training.micro_batch_size=2",), DEEP | TIED),
    Layout(4, "pipeline: 2, stages_per_rank: 3, zero: 3, breadth: 2", (), DEEP),
    Layout(4, "pipeline: 2, stages_per_rank: 4, zero: 3, breadth: 2", ("training.keep_gathered=1",), DEEP),
    Layout(4, "pipeline: 2, stages_per_rank: 3, zero: 3, schedule: depth_first", (), DEEP | TIED),
    Layout(4, "pipeline: 2, zero: 2, schedule: 1f1b", RECOMPUTED, TIED),
    Layout(2, "tensor: 2"),
    Layout(2, "tensor: 2", RECOMPUTED, BIASED | TIED),
    Layout(4, "tensor: 4", (), {"model_type": "qwen2"}),
    Layout(4, "tensor: 2, zero: 3", ("training.z_loss=0.01",), {"model_type": "qwen3", "num_key_value_heads": 1}),
    Layout(2, "context: 2"),
    Layout(4, "context: 4, zero: 1", ("training.micro_batch_size=2",), {"model_type": "mistral", "sliding_window": 5}),
    Layout(4, "context: 2, shard_ranks: 2", RECOMPUTED, TIED),
    Layout(4, "tensor: 2, context: 2", SPARSE, MANY_HEADS),
    Layout(4, "pipeline: 2, zero: 3", SPARSE + RECOMPUTED, MANY_HEADS),
    Layout(8, "tensor: 2, context: 4", SPARSE, MANY_HEADS),
    Layout(8, "tensor: 4, zero: 3", LORA),
    Layout(8, "pipeline: 2, tensor: 2, context: 2, stages_per_rank: 2", RECOMPUTED, DEEP | TIED),
    Layout(8, "pipeline: 2, tensor: 2, zero: 3, stages_per_rank: 3, breadth: 2", (), DEEP | BIASED),
    Layout(8, "pipeline: 2, zero: 2, shard_ranks: 2", (), TIED),
    *(
        Layout(2, parallel, settings, architecture)
        for parallel in ("zero: 3", "pipeline: 2, stages_per_rank: 2", "tensor: 2", "context: 2")
        for settings, architecture in ((SFT, {}), (DPO, TIED), (DISTILL, {}), (LORA + RECOMPUTED, TIED))
    ),
    *(
        Layout(2, parallel, settings, family)
        for family in (GEMMA3, OLMO3, QWEN3_5)
        for parallel, settings in (
            ("zero: 3", RECOMPUTED),
            ("pipeline: 2, stages_per_rank: 2", ()),
            ("tensor: 2", ()),
            ("context: 2", ()),
        )
    ),
    Layout(4, "pipeline: 2, tensor: 2, schedule: 1f1b", (*RECOMPUTED, "training.offload_inputs=true"), DEEP),
    Layout(3, "zero: 3", QLORA + RECOMPUTED, DEEP),
    Layout(4, "tensor: 2, pipeline: 2", QLORA, IN_BLOCKS),
    Layout(4, "expert: 2", QLORA, MIXTURE),
    Layout(4, "tensor: 2, expert: 2", MUON, MIXTURE),
    Layout(3, "zero: 3", MUON),
    Layout(4, "zero: 1, shard_ranks: 2", MUON + FROZEN, DEEP),
    Layout(4, "tensor: 4", MUON, {"model_type": "qwen2"}),
    Layout(8, "pipeline: 2, tensor: 2, zero: 3", MUON, TIED),
    Layout(4, "tensor: 2, context: 2", MUON + LORA),
    *(Layout(4, "tensor: 2, context: 2", LORA + SPARSE, family) for family in (GEMMA3, PHI3, QWEN3_5)),
    Layout(4, "tensor: 4", (), OLMO3),
    Layout(4, "tensor: 2, pipeline: 2", RECOMPUTED, GEMMA4 | {"rms_norm_eps": 1e-2}),
    Layout(4, "tensor: 2, zero: 3", (), PHI3),
    Layout(4, "pipeline: 2, zero: 3", DPO + LORA),
    Layout(4, "pipeline: 2, zero: 3", DISTILL + LORA),
    Layout(2, "tensor: 2", RECOMPUTED, EXPERTS),
    Layout(2, "context: 2", ("training.micro_batch_size=3",), GLM | {"router_aux_loss_coef": 0.5}),
    Layout(2, "expert: 2", DISTILL + RECOMPUTED, EXPERTS),
    Layout(2, "expert: 2, zero: 1", ("model.lora={rank: 8, targets: [q_proj, experts]}",), EXPERTS),
    Layout(4, "expert: 4, zero: 2", FROZEN_ROUTER, LOPSIDED),
    Layout(4, "expert: 2, zero: 3", MUON, EXPERTS | {"num_hidden_layers": 4, "mlp_only_layers": [1]}),
    Layout(4, "expert: 2, zero: 2, shard_ranks: 2", ("optimizer.offload=true",), EXPERTS),
    Layout(4, "expert: 2, pipeline: 2", (), GLM),
    Layout(2, "expert: 2, breadth: 3", ("training.recompute_layers=2", "training.offload_inputs=true"), GLM),
    Layout(4, "expert: 2, tensor: 2, zero: 1", (), QWEN3_5 | EXPERTS | {"model_type": "qwen3_next"}),
    Layout(8, "expert: 2, tensor: 2, context: 2, zero: 1", (), GPT_OSS | {"head_dim": 8}),
]

THREE_ROWS = ("training.micro_batch_size=3",)  # ranks that share a card take turns, so each collective is slow
ALL_EXPERTS = EXPERTS | ON_GPU | {"num_experts": 4, "num_experts_per_tok": 4}  # no rounding can change a choice
GPU_LAYOUTS = [
    *(Layout(ranks, f"zero: {zero}", (), ON_GPU) for ranks in (2, 4) for zero in (1, 2, 3)),
    Layout(2, "zero: 3, breadth: 2", RECOMPUTED, ON_GPU | TIED),
    Layout(2, "zero: 3, reduce_precision: bf16", (), ON_GPU),
    Layout(2, "zero: 3", ("optimizer.offload=true",), ON_GPU),
    Layout(4, "zero: 3, shard_ranks: 2, breadth: 2", ("training.batch_size=11",), ON_GPU),
    Layout(2, "pipeline: 2, stages_per_rank: 2", (), ON_GPU | TIED),
    Layout(4, "pipeline: 2, stages_per_rank: 3, zero: 3, breadth: 2", (), ON_GPU | DEEP),
    Layout(2, "tensor: 2", THREE_ROWS, ON_GPU | BIASED),
    Layout(2, "context: 2", THREE_ROWS, ON_GPU | {"model_type": "qwen3"}),
    Layout(4, "tensor: 2, context: 2", SPARSE + THREE_ROWS, MANY_HEADS | ON_GPU),
    Layout(4, "pipeline: 2, tensor: 2", DISTILL + THREE_ROWS, ON_GPU),
    Layout(2, "zero: 3", SFT + LORA, ON_GPU),
    Layout(2, "expert: 2", THREE_ROWS, ALL_EXPERTS),
    Layout(4, "expert: 4, zero: 2", FROZEN_ROUTER, LOPSIDED | ON_GPU),
    Layout(4, "expert: 2, zero: 3, breadth: 2", ("training.recompute_layers=1",), ALL_EXPERTS),
    Layout(4, "expert: 2, pipeline: 2, zero: 1", THREE_ROWS, ALL_EXPERTS),
    Layout(4, "expert: 2, tensor: 2", THREE_ROWS, ALL_EXPERTS),
    Layout(2, "zero: 3", MUON + COMPACT, ON_GPU),
    Layout(2, "zero: 3", QLORA, ON_GPU),
]


@contextmanager
def hostile_slots(device):
    """Fill each slot with NaN as soon as it is free and, on a GPU, delay both streams at random."""
    gather, claim, reduce_scatter = Sharding.gather, Sharding.claim, Sharding._reduce_scatter
    chance = random.Random(dist.get_rank())

    def poisoned_gather(self, owner):
        stays = self._tenants.get(self._state.holding.weight_slots[owner]) == owner
        for unit in self._state.of(owner).values():
            if unit.layout.trained.shards > 1:
                (unit.weight_slot[: unit.layout.trained.size] if stays else unit.weight_slot._base).fill_(torch.nan)
        gather(self, owner)

    def poisoned_claim(self, owner):
        claim(self, owner)
        for unit in self._state.of(owner).values():
            if unit.layout.trained.shards > 1 or owner not in self._reduced:
                unit.gradient_slot.fill_(torch.nan)

    def poisoned_reduce_scatter(self, unit, first):
        reduce_scatter(self, unit, first)
        unit.gradient_slot.fill_(torch.nan)

    def delay():
        torch.cuda._sleep(chance.choice([0, 0, 500_000, 10_000_000]))

    with (
        patch.multiple(Sharding, gather=poisoned_gather, claim=poisoned_claim, _reduce_scatter=poisoned_reduce_scatter),
        patch.object(SideStream, "disturb", delay if device == "cuda" else None),
    ):
        yield


def take_hostile_steps(configs):
    with hostile_slots("cpu"):
        return [take_steps(config) for config in configs]


@cache
def records_on(ranks):
    """All layouts of one size share one set of processes."""
    layouts = [layout for layout in LAYOUTS if layout.ranks == ranks]
    records = run_ranks(take_hostile_steps, ranks, [layout.config() for layout in layouts])
    return dict(zip(layouts, zip(*records, strict=True), strict=True))


def record_alone(config, known={}):  # noqa: B006 - many layouts have the same model and settings
    if (key := config.model_dump_json()) not in known:
        known[key] = run_alone(config)
    return known[key]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_layout_takes_the_steps_of_one_rank(layout):
    actual, expected = merge(records_on(layout.ranks)[layout]), record_alone(layout.config(alone=True))
    for step, metrics in enumerate(expected.metrics):
        assert actual.metrics[step] == pytest.approx(metrics, rel=1e-5, abs=1e-6)
        assert_same_tensors(actual.gradients[step], expected.gradients[step])
    assert_same_tensors(actual.weights, expected.weights)
    assert actual.score.means == pytest.approx(expected.score.means, rel=1e-5, abs=1e-6)
    assert actual.score.target_tokens == expected.score.target_tokens


def in_bf16(device):
    return f"training.device={device}", "training.precision=bf16", "data.sequence_length=96"


def take_calm_and_hostile_steps(configs):
    calm = [take_steps(config) for config in configs]
    with hostile_slots(configs[0].training.device):
        return list(zip(calm, map(take_steps, configs), strict=True))


@cache
def bf16_records(layouts, device):
    """For each layout, the calm run's records of every rank and then the hostile run's."""
    configs = [layout.config(*in_bf16(device)) for layout in layouts]
    ranks = run_ranks(take_calm_and_hostile_steps, layouts[0].ranks, configs, device=device)
    return {layout: list(zip(*runs, strict=True)) for layout, *runs in zip(layouts, *ranks, strict=True)}


def check_in_bf16(layout, together, device):
    """The layout's error against fp32 is at most twice that of one rank in bf16."""
    exact = run_alone(layout.config(in_bf16(device)[-1], alone=True))
    one_rank = run_alone(layout.config(*in_bf16(device), alone=True))

    def error(tensors, truth):
        return torch.cat([(tensors[name] - truth[name]).flatten() for name in truth]).norm()

    for actual in map(merge, bf16_records(together, device)[layout]):
        for step, truth in enumerate(exact.gradients):
            assert error(actual.gradients[step], truth) <= 2 * error(one_rank.gradients[step], truth)
            assert actual.metrics[step]["loss"] == pytest.approx(exact.metrics[step]["loss"], rel=2**-7)
        assert error(actual.weights, exact.weights) <= 2 * error(one_rank.weights, exact.weights)
    truth = exact.gradients[0]
    assert error(one_rank.gradients[0], truth) <= 0.05 * error(dict.fromkeys(truth, 0), truth)


IN_BF16 = (
    *(Layout(2, f"{parallel}, reduce_precision: bf16") for parallel in ("zero: 3", "shard_ranks: 1")),
    Layout(2, "zero: 3", COMPACT),
    Layout(2, "tensor: 2", COMPACT + MUON, {"model_type": "qwen2", "num_key_value_heads": 1}),
)


@pytest.mark.parametrize("layout", IN_BF16, ids=str)
def test_layout_in_bf16(layout):
    check_in_bf16(layout, IN_BF16, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", GPU_LAYOUTS, ids=str)
def test_layout_on_nccl(layout):
    def kind(layout):
        return layout.ranks, layout.parallel.startswith("zero")

    check_in_bf16(layout, tuple(other for other in GPU_LAYOUTS if kind(other) == kind(layout)), "cuda")
