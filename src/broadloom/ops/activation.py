"""The feed-forward part's activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.recomputation import cheap


def swiglu(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up` from [tokens, 2 * width], gate first. The backward pass overwrites `gate_up`."""
    gate_up = gate_up.contiguous()
    return cheap(_SwiGlu.apply(gate_up), lambda: swiglu_forward(gate_up.detach()))


def gelu(x: Tensor) -> Tensor:
    """GELU's tanh form. torch's own kernel already makes one pass over memory in each direction."""
    return cheap(F.gelu(x, approximate="tanh"), lambda: F.gelu(x.detach(), approximate="tanh"))


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        gate_up = gate_up.detach()
        ctx.save_for_backward(gate_up)
        return swiglu_forward(gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        swiglu_backward(gate_up, gradient)
        # Autograd can't see a kernel's write, and must refuse a second backward pass.
        torch.autograd.graph.increment_version(gate_up)
        return gate_up


@has_kernel
def swiglu_forward(gate_up: Tensor) -> Tensor:
    gate, up = widened(gate_up).chunk(2, -1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


@has_kernel
def swiglu_backward(gate_up: Tensor, gradient: Tensor) -> None:
    """Replace `gate_up` with its gradient."""
    gate, up = widened(gate_up).chunk(2, -1)
    gate_slot, up_slot = gate_up.chunk(2, -1)
    gate_gradient = torch.ops.aten.silu_backward(up * gradient, gate)
    torch.mul(F.silu(gate), gradient, out=up_slot)
    gate_slot.copy_(gate_gradient)
