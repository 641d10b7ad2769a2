"""Experts in FP8. Activations and their gradients are e4m3 with a scale for each row, so no token affects another.

The weights' gradients stay in bf16: they sum over rows, and FP8 would need each expert's rows gathered and transposed.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.activation import swiglu_backward, swiglu_forward
from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.mixture.grouped import Groups, add_grouped_products, sum_rows
from broadloom.ops.quantised.float8 import VALUES, transposed
from broadloom.ops.recomputation import unread
from broadloom.ops.weight import Weight

LARGEST, LEAST_SCALE = 448.0, 2.0**-80


class ScaledRows(NamedTuple):
    values: Tensor  # e4m3 [rows, width]
    scales: Tensor  # fp32 [rows]


class Float8Experts(torch.autograd.Function):
    """`gated_experts`. A row's scale needs the whole row, so the activation has a pass of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, groups: Groups, up: Weight, down: Weight, read: bool) -> Tensor:
        gate_up = multiply(narrow_rows(x), up, groups, _rows(x, groups, up.data.shape[1]), by_token=True)
        ctx.groups, ctx.up, ctx.down = groups, up, down
        ctx.save_for_backward(None if up.grad is None else x, weights, gate_up)
        if not read:
            return unread(x, x.shape[1])
        gated = narrow_swiglu_rows(gate_up, weights, groups)
        return sum_rows(multiply(gated, down, groups, _rows(x, groups, x.shape[1])), groups.places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, gate_up), groups = ctx.saved_tensors, ctx.groups
        gated = _rows(gradient, groups, gate_up.shape[1] // 2)
        multiply(narrow_rows(gradient), ctx.down, groups, gated, by_token=True, backwards=True)
        narrowed, weights_gradient = narrow_swiglu_rows_backward(gate_up, gated, weights, groups)
        torch.autograd.graph.increment_version(gate_up)
        rows = multiply(narrowed, ctx.up, groups, _rows(gradient, groups, gradient.shape[1]), backwards=True)
        x_gradient = sum_rows(rows, groups.places)
        add_grouped_products(ctx.down, gradient, gated, groups, by_token="left")
        add_grouped_products(ctx.up, gate_up, x, groups, by_token="right")
        return x_gradient, weights_gradient, None, None, None, None


def multiply(
    rows: ScaledRows, weight: Weight, groups: Groups, result: Tensor, by_token: bool = False, backwards: bool = False
) -> Tensor:
    """Each row, or its token's, times its expert's matrix: [outputs, inputs], or `backwards` the other way round."""
    assert weight.float8 is not None
    matrices = transposed(weight.float8.data) if backwards else weight.float8.data
    return scaled_product(result, rows, matrices, weight.float8.scale, groups, by_token)


def _rows(like: Tensor, groups: Groups, width: int) -> Tensor:
    return like.new_empty(len(groups.choices), width)


@has_kernel
def narrow_rows(x: Tensor) -> ScaledRows:
    scales = (x.float().abs().amax(1) / LARGEST).clamp(min=LEAST_SCALE)
    return ScaledRows((x.float() / scales[:, None]).to(VALUES.dtype), scales)


@has_kernel
def narrow_swiglu_rows(gate_up: Tensor, weights: Tensor, groups: Groups) -> ScaledRows:
    """Each row's weighted activation."""
    return narrow_rows(swiglu_forward(widened(gate_up)) * groups.by_row(weights))


@has_kernel
def narrow_swiglu_rows_backward(
    gate_up: Tensor, incoming: Tensor, weights: Tensor, groups: Groups
) -> tuple[ScaledRows, Tensor]:
    """Replace `gate_up` with its gradient, and `incoming` with the weighted activation.

    Returns the first in FP8 too, and the gradient of `weights`.
    """
    gated, row_weights = swiglu_forward(widened(gate_up)), groups.by_row(weights)
    weights_gradient = F.pad((incoming * gated).sum(1), (0, 1))[groups.places]
    swiglu_backward(gate_up, incoming * row_weights)
    incoming.copy_(gated * row_weights)
    return narrow_rows(gate_up), weights_gradient


@has_kernel
def scaled_product(
    result: Tensor, rows: ScaledRows, matrices: Tensor, scale: Tensor, groups: Groups, by_token: bool
) -> Tensor:
    """Like `grouped_product`, its kernel writes only the rows that are in use."""
    wide = rows.values.float() * rows.scales[:, None]
    wide, result = wide[groups.tokens] if by_token else wide, result.zero_()
    for expert, span in groups.spans():
        result[span] = wide[span] @ matrices[expert].float().T * scale
    return result
