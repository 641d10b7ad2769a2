"""A linear layer whose weight gradient goes straight into the engine's buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.weight import Weight


def linear(x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of shape [tokens, inputs]."""
    return _Linear.apply(x, weight, bias)


def add_bias_gradient(bias: Weight | None, gradient: Tensor) -> None:
    if bias is not None and bias.grad is not None:
        bias.add_gradient(gradient.sum(0, dtype=torch.promote_types(gradient.dtype, torch.float32)))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
        ctx.weight, ctx.bias = weight, bias
        ctx.save_for_backward(None if weight.grad is None else x)
        return F.linear(x, weight.data, None if bias is None else bias.data)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        x_gradient = gradient @ ctx.weight.data
        ctx.weight.add_product(gradient, x)
        add_bias_gradient(ctx.bias, gradient)
        return x_gradient, None, None
