"""The feed-forward part's activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.recomputation import cheap

Curve = Literal["silu", "gelu"]
"""What the gate goes through. Every op that has SwiGLU in it also takes GELU's tanh form, which makes it GeGLU."""


def swiglu(gate_up: Tensor, curve: Curve = "silu") -> Tensor:
    """`curve(gate) * up` from [tokens, 2 * width], gate first. The backward pass overwrites `gate_up`."""
    gate_up = gate_up.contiguous()
    return cheap(_SwiGlu.apply(gate_up, curve), lambda: swiglu_forward(gate_up.detach(), curve))


def gelu(x: Tensor) -> Tensor:
    """GELU's tanh form. torch's own kernel already makes one pass over memory in each direction."""
    return cheap(F.gelu(x, approximate="tanh"), lambda: F.gelu(x.detach(), approximate="tanh"))


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, curve: Curve) -> Tensor:
        gate_up, ctx.curve = gate_up.detach(), curve
        ctx.save_for_backward(gate_up)
        return swiglu_forward(gate_up, curve)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        swiglu_backward(gate_up, gradient, ctx.curve)
        # Autograd can't see a kernel's write, and must refuse a second backward pass.
        torch.autograd.graph.increment_version(gate_up)
        return gate_up, None


_CURVES: dict[Curve, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (F.silu, torch.ops.aten.silu_backward),
    "gelu": (partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
}


@has_kernel
def swiglu_forward(gate_up: Tensor, curve: Curve = "silu") -> Tensor:
    gate, up = widened(gate_up).chunk(2, -1)
    return _CURVES[curve][0](gate).mul_(up).to(gate_up.dtype)


@has_kernel
def swiglu_backward(gate_up: Tensor, gradient: Tensor, curve: Curve = "silu") -> None:
    """Replace `gate_up` with its gradient."""
    gate, up = widened(gate_up).chunk(2, -1)
    gate_slot, up_slot = gate_up.chunk(2, -1)
    forward, backward = _CURVES[curve]
    gate_gradient = backward(up * gradient, gate)
    torch.mul(forward(gate), gradient, out=up_slot)
    gate_slot.copy_(gate_gradient)
