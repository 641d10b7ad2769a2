import pytest
import torch

from broadloom.errors import BroadloomError
from broadloom.model.precision import default_precision
from broadloom.ops import cards, dispatch
from broadloom.ops.kernels.launch import is_hopper_bf16, warps_for

GPU = torch.device("cuda", 0)


def pose_as(monkeypatch, capability, hip=None, kernels="auto"):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(cards, "_KERNELS", kernels)
    monkeypatch.setattr(cards, "_MISSING_TOOL", None)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ({"capability": (7, 5)}, ("fp32", False, False, False, 32)),
        ({"capability": (8, 0)}, ("bf16", True, False, False, 32)),
        ({"capability": (9, 0)}, ("bf16", True, True, True, 32)),
        ({"capability": (9, 0), "kernels": "portable"}, ("bf16", True, False, True, 32)),
        ({"capability": (9, 0), "kernels": "torch"}, ("bf16", False, False, True, 32)),
        ({"capability": (12, 0)}, ("bf16", True, False, True, 32)),
        ({"capability": (9, 0), "hip": "7.0"}, ("bf16", True, False, False, 16)),
    ],
    ids=["T4", "A100", "H100", "H100, portable", "H100, torch", "RTX 5090", "MI200"],
)
def test_each_card_gets_the_precision_kernels_and_warps_that_it_can_run(monkeypatch, card, expected):
    pose_as(monkeypatch, **card)
    kernels, hopper = dispatch.uses_kernels.__wrapped__(GPU), is_hopper_bf16.__wrapped__(GPU, torch.bfloat16)
    assert (default_precision(GPU), kernels, hopper, cards.has_float8(GPU), warps_for(2**20)) == expected


def test_a_missing_compiler_is_named_and_the_references_run(monkeypatch, caplog):
    pytest.importorskip("triton")
    pose_as(monkeypatch, (8, 0))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cards, "_MISSING_TOOL", cards._missing_tool())
    assert not dispatch.uses_kernels.__wrapped__(GPU) and "no C compiler" in caplog.text


def test_a_misspelt_choice_of_kernels_is_refused(monkeypatch):
    pose_as(monkeypatch, (9, 0), kernels="portible")
    with pytest.raises(BroadloomError, match=r"BROADLOOM_KERNELS is 'portible'.*portable"):
        dispatch.uses_kernels.__wrapped__(GPU)
