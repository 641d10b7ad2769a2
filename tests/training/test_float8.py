"""FP8 runs. On a CPU the references stand in for FP8 hardware."""

from unittest.mock import patch

import pytest
import torch

from broadloom.errors import ConfigError
from broadloom.training.startup import setup
from tests.ranks import run_ranks
from tests.training.harness import (
    GEMMA3,
    GLM,
    GPT_OSS,
    QWEN3_5,
    assert_same_tensors,
    make_config,
    merge,
    run_alone,
    take_steps,
)
from tests.training.test_layouts import ALL_EXPERTS, BIASED, FROZEN, LORA, ON_GPU, RECOMPUTED, Layout, hostile_slots

pytestmark = pytest.mark.slow

FP8 = "training.precision=fp8"
WIDE = {"head_dim": 16, "hidden_size": 64, "intermediate_size": 96}
HYBRID = QWEN3_5 | {"linear_num_value_heads": 16}
MODELS = {"llama": ((), {}), "starcoder2": ((), BIASED), "lora": (LORA, {})}
MODELS |= {"experts": ((), ALL_EXPERTS | {"moe_intermediate_size": 48})}
MODELS |= {"gpt-oss": ((), GPT_OSS | {"num_hidden_layers": 1, "num_experts_per_tok": 4})}


def take_emulated_steps(*configs):
    with patch.object(setup, "has_float8", lambda device: True):
        return [take_steps(config) for config in configs]


def take_hostile_steps(*configs):
    with hostile_slots(configs[0].training.device):
        return take_emulated_steps(*configs)


def distance(tensors, truth):
    return (
        torch.cat([(tensors[name] - truth[name]).flatten() for name in truth]).norm()
        / torch.cat([tensor.flatten() for tensor in truth.values()]).norm()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("lora", "family"), MODELS.values(), ids=MODELS)
def test_fp8_gradients_follow_the_exact_ones(device, lora, family):
    exact = run_alone(make_config(*lora, **ON_GPU | family))
    narrow = merge(take_emulated_steps(make_config(FP8, f"training.device={device}", *lora, **ON_GPU | family)))
    for step, truth in enumerate(exact.gradients):
        assert narrow.metrics[step]["loss"] == pytest.approx(exact.metrics[step]["loss"], rel=5e-3)
        # bf16 is off by about 0.01, and a single rounding to e5m2 by 0.05.
        assert 0.04 < distance(narrow.gradients[step], truth) < 0.2
    assert narrow.score.means == pytest.approx(exact.score.means, rel=1e-2)


def test_fp8_layouts_take_the_steps_of_one_rank():
    """These layouts leave each tensor, and so each scale, as it is on one rank."""
    layouts = [
        Layout(3, "zero: 1", (), WIDE),
        Layout(3, "zero: 3", FROZEN + RECOMPUTED, WIDE | BIASED),
        Layout(3, "zero: 3, breadth: 2", (), WIDE | {"model_type": "qwen3"}),
        Layout(3, "zero: 3", LORA, WIDE),
        Layout(3, "pipeline: 3", (), WIDE),
        Layout(3, "zero: 3", (), WIDE | HYBRID),
        Layout(3, "zero: 3", ("model.lora={rank: 8, targets: [experts]}",), WIDE | GLM | {"moe_intermediate_size": 32}),
    ]
    ranks = run_ranks(take_hostile_steps, 3, *(layout.config(FP8) for layout in layouts))
    for layout, records in zip(layouts, zip(*ranks, strict=True), strict=True):
        actual, expected = merge(records), merge(take_emulated_steps(layout.config(FP8, alone=True)))
        assert_same_tensors(actual.gradients[0], expected.gradients[0])
        assert actual.score.means == pytest.approx(expected.score.means, rel=1e-3)


@pytest.mark.parametrize(
    ("device", "layout"),
    [
        ("cpu", Layout(2, "tensor: 2", (), ON_GPU)),
        ("cpu", Layout(4, "expert: 2", *MODELS["experts"])),
        pytest.param("cuda", Layout(2, "zero: 3", (), ON_GPU), marks=pytest.mark.gpu),
        pytest.param("cuda", Layout(2, "expert: 2", *MODELS["experts"]), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_fp8_on_other_layouts_follows_the_exact_gradients(device, layout):
    ranks = run_ranks(take_hostile_steps, layout.ranks, layout.config(FP8, f"training.device={device}"), device=device)
    actual, exact = merge([records[0] for records in ranks]), run_alone(layout.config(alone=True))
    assert max(map(distance, actual.gradients, exact.gradients)) < 0.2


@pytest.mark.parametrize(
    ("settings", "architecture", "message"),
    [
        ((), WIDE, "this device is cpu"),
        ((), WIDE | {"intermediate_size": 40}, r"multiples of 16.*gate_proj.weight is \(40, 64\)"),
    ],
)
def test_fp8_is_refused_by_name(settings, architecture, message):
    with pytest.raises(ConfigError, match=message):
        take_steps(make_config(FP8, *settings, **architecture))


@pytest.mark.parametrize("family", [GEMMA3 | {"query_pre_attn_scalar": 64}, HYBRID], ids=["gemma3", "qwen3.5"])
def test_other_mixers_and_norms_follow_the_exact_gradient_in_fp8(family):
    shape = family | ON_GPU | {"num_hidden_layers": 2}
    exact, narrow = run_alone(make_config(**shape)), merge(take_emulated_steps(make_config(FP8, **shape)))
    assert 0.04 < distance(narrow.gradients[0], exact.gradients[0]) < 0.2
