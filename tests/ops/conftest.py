"""Every op's test runs on its reference, on its kernel in Triton's interpreter, and on its kernel on a GPU."""

import os
from dataclasses import dataclass

import pytest
import torch

from broadloom.ops import Weight, dispatch
from broadloom.ops.cards import is_hopper


@dataclass
class Bench:
    """Makes inputs for one way of running an op, and compares results with float64 ones."""

    way: str
    device: str
    dtype: torch.dtype

    @property
    def is_hopper_bf16(self):
        return self.dtype == torch.bfloat16 and is_hopper(torch.device(self.device))

    def random(self, *shape, dtype=None):
        return torch.randn(*shape).to(self.device, dtype or self.dtype)

    def weight(self, *shape, mean=0.0, std=1.0):
        """A trained weight whose gradient holds leftovers that must never be read."""
        data = self.random(*shape) * std + mean
        return Weight(data, torch.full_like(data, torch.nan, dtype=torch.float32))

    @staticmethod
    def exact(tensor):
        return tensor.detach().double().clone().requires_grad_()

    def check(self, got, expected, roundings=1):
        """The whole and, more loosely, each element must match, so that one wrong element can't hide.

        `roundings` is for an op that chains products, and so rounds on the way.
        """
        assert got.shape == expected.shape
        error, limit = got.double() - expected, 6e-3 * roundings if self.dtype == torch.bfloat16 else 1e-5
        assert error.norm() <= limit * expected.norm()
        if error.numel():
            assert error.abs().max() <= 3 * limit * expected.abs().max()


@pytest.fixture(
    params=[
        "reference",
        "reference-bf16",
        pytest.param("interpreter", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("gpu-bf16", marks=pytest.mark.gpu),
    ]
)
def bench(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "interpreter":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Triton compiles its kernels here")
        pytest.importorskip("triton", minversion="3.7")
        monkeypatch.setattr(dispatch, "uses_kernels", lambda device: True)
    device = "cuda" if "gpu" in request.param else "cpu"
    return Bench(
        request.param.removesuffix("-bf16"), device, torch.bfloat16 if "bf16" in request.param else torch.float32
    )
