"""The gated feed-forward part, with SwiGLU inside the products on either side of it."""

from typing import Any

import torch
from torch import Tensor

from broadloom.ops.activation import Curve, swiglu_backward, swiglu_forward
from broadloom.ops.dispatch import has_kernel
from broadloom.ops.products import product
from broadloom.ops.quantised.float8_feed_forward import Float8FeedForward
from broadloom.ops.recomputation import cheap, unread
from broadloom.ops.weight import Weight


def gated_feed_forward(x: Tensor, up: Weight, down: Weight, curve: Curve = "silu", read: bool = True) -> Tensor:
    """`linear(swiglu(linear(x, up), curve), down)`."""
    return (_FeedForward if up.float8 is None else Float8FeedForward).apply(x, up, down, curve, read)


class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Weight, down: Weight, curve: Curve, read: bool) -> Tensor:
        gate_up, gated = product_then_swiglu(x, up.data, curve)
        gated = cheap(gated, lambda: swiglu_forward(gate_up, curve))
        ctx.up, ctx.down, ctx.curve = up, down, curve
        ctx.save_for_backward(None if up.grad is None else x, gate_up, None if down.grad is None else gated)
        return product(gated, down.data, None) if read else unread(x, down.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, gated = ctx.saved_tensors
        ctx.down.add_product(gradient, gated)
        product_then_swiglu_backward(gradient, ctx.down.data, gate_up, ctx.curve)
        torch.autograd.graph.increment_version(gate_up)
        ctx.up.add_product(gate_up, x)
        return gate_up @ ctx.up.data, None, None, None, None


@has_kernel
def product_then_swiglu(x: Tensor, up: Tensor, curve: Curve) -> tuple[Tensor, Tensor]:
    gate_up = x @ up.T
    return gate_up, swiglu_forward(gate_up, curve)


@has_kernel
def product_then_swiglu_backward(gradient: Tensor, down: Tensor, gate_up: Tensor, curve: Curve) -> None:
    """Replace `gate_up` with its gradient, given that of the down product's output."""
    swiglu_backward(gate_up, gradient @ down, curve)
