"""One linear layer of every expert, for experts that plain torch puts together."""

from typing import Any

import torch
from torch import Tensor

from broadloom.ops.mixture import float8
from broadloom.ops.mixture.grouped import Groups, add_grouped_products, grouped_product
from broadloom.ops.weight import Weight


def grouped_linear(rows: Tensor, weight: Weight, groups: Groups, transposed: bool = False) -> Tensor:
    """Each row times its expert's matrix, which is [outputs, inputs] unless it is `transposed`."""
    return _GroupedLinear.apply(rows, weight, groups, transposed)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Weight, groups: Groups, transposed: bool) -> Tensor:
        ctx.weight, ctx.groups, ctx.transposed = weight, groups, transposed
        ctx.save_for_backward(None if weight.grad is None else rows)
        return _product(rows, weight, groups, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (rows,), weight, groups = ctx.saved_tensors, ctx.weight, ctx.groups
        left, right = (rows, gradient) if ctx.transposed else (gradient, rows)
        add_grouped_products(weight, left, right, groups)
        return _product(gradient, weight, groups, not ctx.transposed), None, None, None


def _product(rows: Tensor, weight: Weight, groups: Groups, transposed: bool) -> Tensor:
    """Plain torch reads the result whole, so the rows that aren't in use are zero."""
    result = rows.new_zeros(len(rows), weight.data.shape[1 + transposed])
    if weight.float8:
        return float8.multiply(float8.narrow_rows(rows), weight, groups, result, backwards=transposed)
    return grouped_product(rows, weight.data if transposed else weight.data.mT, groups, result)
