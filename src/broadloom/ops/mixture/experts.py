"""SwiGLU experts as one op, which keeps only its input and the gates for the backward pass.

Tokens are gathered inside the matmuls' loads, and the activation is their epilogue. A choice's weight scales the
activation, and not the wider output, so its gradient needs no output either (as in SonicMoE, arXiv 2512.14080).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.activation import swiglu_backward, swiglu_forward
from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.mixture.float8 import Float8Experts
from broadloom.ops.mixture.grouped import Groups, add_grouped_products, grouped_product, sum_rows
from broadloom.ops.recomputation import unread
from broadloom.ops.weight import Weight


def gated_experts(x: Tensor, weights: Tensor, groups: Groups, up: Weight, down: Weight, read: bool = True) -> Tensor:
    """Each token's sum over its experts of `linear(swiglu(linear(x, up)), down)` times `weights` [tokens, top_k]."""
    return (Float8Experts if up.float8 else _Experts).apply(x, weights.contiguous(), groups, up, down, read)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, groups: Groups, up: Weight, down: Weight, read: bool) -> Tensor:
        gate_up, gated = gather_then_swiglu(x, up.data, weights, groups)
        ctx.groups, ctx.up, ctx.down = groups, up, down
        ctx.save_for_backward(None if up.grad is None else x, weights, gate_up)
        return _product_by_token(gated, down.data.mT, groups) if read else unread(x, x.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, gate_up), groups = ctx.saved_tensors, ctx.groups
        gated, weights_gradient = gather_then_swiglu_backward(gradient, ctx.down.data, gate_up, weights, groups)
        torch.autograd.graph.increment_version(gate_up)
        x_gradient = _product_by_token(gate_up, ctx.up.data, groups)
        # These come last, so that they run while the input's gradient goes back to other ranks.
        add_grouped_products(ctx.down, gradient, gated, groups, by_token="left")
        add_grouped_products(ctx.up, gate_up, x, groups, by_token="right")
        return x_gradient, weights_gradient, None, None, None, None


def _product_by_token(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    return sum_rows(
        grouped_product(rows, matrices, groups, rows.new_empty(len(rows), matrices.shape[2])), groups.places
    )


@has_kernel
def gather_then_swiglu(x: Tensor, up: Tensor, weights: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """Each row's gates, and its weighted activation."""
    gate_up = grouped_product(x[groups.tokens], up.mT, groups, x.new_zeros(len(groups.choices), up.shape[1]))
    return gate_up, (swiglu_forward(widened(gate_up)) * groups.by_row(weights)).to(x.dtype)


@has_kernel
def gather_then_swiglu_backward(
    gradient: Tensor, down: Tensor, gate_up: Tensor, weights: Tensor, groups: Groups
) -> tuple[Tensor, Tensor]:
    """Replace `gate_up` with its gradient. Returns the weighted activation again, and the gradient of `weights`."""
    gated = swiglu_forward(widened(gate_up))
    incoming = grouped_product(gradient[groups.tokens], down, groups, torch.zeros_like(gated))
    swiglu_backward(gate_up, incoming * groups.by_row(weights))
    weights_gradient = F.pad((incoming * gated).sum(1), (0, 1))[groups.places]
    return (gated * groups.by_row(weights)).to(gate_up.dtype), weights_gradient.to(weights.dtype)
