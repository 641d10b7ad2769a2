"""Gluon's kernels run only under a release of Triton that is known, or that passes a trial."""

from types import SimpleNamespace

import pytest
import torch

from broadloom.ops.cards import is_hopper
from broadloom.ops.quantised import float8_feed_forward as plain

triton = pytest.importorskip("triton")
choice = pytest.importorskip("broadloom.ops.kernels.quantised.float8_feed_forward")
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("release", "agrees", "warning"),
    [("3.6.0", False, ""), ("3.7.1", True, ""), ("3.7.1", False, "give wrong results"), ("9.0.0", True, "don't know")],
)
def test_kernels_that_are_refused_are_named(monkeypatch, caplog, release, agrees, warning):
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(choice, "_agrees", lambda *trial: agrees)
    assert (choice._vetted.__wrapped__(CPU, 256, 320, "silu") is None) == bool(warning)
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_the_trial_finds_a_wrong_layout():
    def swapped(*arguments):
        gradient, result = plain.product_then_swiglu_backward(*arguments)
        return gradient._replace(
            columns=gradient.columns.view(torch.uint8).flip(1).view(gradient.columns.dtype)
        ), result

    wrong = SimpleNamespace(product_then_swiglu=plain.product_then_swiglu, product_then_swiglu_backward=swapped)
    assert choice._agrees(plain, CPU, 16, 32, "silu") and not choice._agrees(wrong, CPU, 16, 32, "silu")


@pytest.mark.gpu
def test_the_kernels_pass_their_trial():
    from broadloom.ops.kernels.hopper import float8_swiglu

    if not is_hopper(torch.device("cuda")):
        pytest.skip("they need a Hopper card")
    assert choice._agrees(float8_swiglu, torch.device("cuda"), 8192, 2048, "silu")
