"""A linear layer whose weight gradient goes straight into the engine's buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.quantised.float8_products import Float8Linear
from broadloom.ops.recomputation import unread
from broadloom.ops.weight import Weight


def linear(x: Tensor, weight: Weight, bias: Weight | None = None, read: bool = True) -> Tensor:
    """`x @ weight.T + bias`, for `x` of shape [tokens, inputs]."""
    return (_Linear if weight.float8 is None else Float8Linear).apply(x, weight, bias, read)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Weight | None, read: bool) -> Tensor:
        ctx.weight, ctx.bias = weight, bias
        ctx.save_for_backward(None if weight.grad is None else x)
        return product(x, weight.data, None if bias is None else bias.data) if read else unread(x, weight.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        x_gradient = gradient @ ctx.weight.data
        ctx.weight.add_product(gradient, x)
        if ctx.bias is not None:
            ctx.bias.add_column_sums(gradient)
        return x_gradient, None, None, None


@has_kernel
def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, matrix, bias)
