"""The gated feed-forward part in FP8. Its widest tensors, SwiGLU's result and its input's gradient, are never wider."""

from typing import Any

import torch
from torch import Tensor

from broadloom.ops.activation import Curve
from broadloom.ops.dispatch import has_kernel
from broadloom.ops.quantised import float8_products as products
from broadloom.ops.quantised.float8 import (
    Float8Weight,
    Narrowed,
    ScaleGuess,
    narrow_swiglu,
    narrow_swiglu_backward,
    transposed,
)
from broadloom.ops.recomputation import unread
from broadloom.ops.weight import Weight


class Float8FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Weight, down: Weight, curve: Curve, read: bool) -> Tensor:
        (rows, _, scale), ctx.x_columns = products.narrow_input(x, up, ctx.needs_input_grad[0])
        assert rows is not None and up.float8 is not None and down.float8 is not None
        gate_up, gated = product_then_swiglu(rows, scale, up.float8, x.dtype, down.float8.inputs, curve)
        ctx.up, ctx.down, ctx.curve = up, down, curve
        ctx.save_for_backward(gate_up, gated.scale)
        return products.output(gated, down, x.dtype) if read else unread(x, down.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up, gated_scale), up, down = ctx.saved_tensors, ctx.up, ctx.down
        narrowed = products.narrow_gradient(gradient, down)
        assert narrowed.rows is not None
        gate_up_gradient, gated = product_then_swiglu_backward(
            narrowed.rows, narrowed.scale, down.float8, gate_up, gated_scale, up.float8.gradients, ctx.curve
        )
        products.add_weight_gradient(narrowed, gated, down)
        products.add_weight_gradient(gate_up_gradient, products.taken_columns(ctx), up)
        return products.input_gradient(gate_up_gradient, up, gradient.dtype), None, None, None, None


@has_kernel
def product_then_swiglu(
    x: Tensor, scale: Tensor, up: Float8Weight, dtype: torch.dtype, guess: ScaleGuess, curve: Curve
) -> tuple[Tensor, Narrowed]:
    """The product, and SwiGLU's result in rows."""
    gate_up = products.multiply(x, scale, up.data, up.scale, dtype)
    return gate_up, narrow_swiglu(gate_up, guess, curve)


@has_kernel
def product_then_swiglu_backward(
    gradient: Tensor, scale: Tensor, down: Float8Weight, gate_up: Tensor, result_scale: Tensor, guess: ScaleGuess,
    curve: Curve,
) -> tuple[Narrowed, Narrowed]:  # fmt: skip
    """`narrow_swiglu_backward`, given the gradient of the down product's output."""
    incoming = products.multiply(gradient, scale, transposed(down.data), down.scale, gate_up.dtype)
    return narrow_swiglu_backward(gate_up, incoming, result_scale, guess, curve)
