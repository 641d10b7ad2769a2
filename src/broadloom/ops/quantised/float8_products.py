"""The three products of a linear layer in FP8. The weight's gradient is summed and kept in fp32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.quantised import cublas
from broadloom.ops.quantised.float8 import (
    GRADIENTS,
    VALUES,
    Narrowed,
    narrow,
    transposed,
)
from broadloom.ops.quantised.float8_norm import narrowing_of
from broadloom.ops.recomputation import unread
from broadloom.ops.weight import Weight


class Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, bias: Weight | None, read: bool) -> Tensor:
        narrowed, ctx.x_columns = narrow_input(x, weight, ctx.needs_input_grad[0])
        ctx.weight, ctx.bias = weight, bias
        offset = None if bias is None else bias.data
        return output(narrowed, weight, x.dtype, offset) if read else unread(x, weight.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        narrowed = narrow_gradient(gradient, ctx.weight)
        x_gradient = input_gradient(narrowed, ctx.weight, gradient.dtype)
        add_weight_gradient(narrowed, taken_columns(ctx), ctx.weight)
        if ctx.bias is not None:
            ctx.bias.add_column_sums(gradient)
        return x_gradient, None, None, None


def frozen_output(x: Tensor, weight: Weight, bias: Weight | None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd, in whichever precision the frozen weight has."""
    offset = None if bias is None else bias.data
    if weight.float8 is None:
        return F.linear(x, weight.data, offset)
    return output(narrow_input(x, weight, training=False)[0], weight, x.dtype, offset)


def frozen_input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    if weight.float8 is None:
        return gradient @ weight.data
    return input_gradient(narrow_gradient(gradient, weight), weight, gradient.dtype)


def narrow_input(x: Tensor, weight: Weight, training: bool) -> tuple[Narrowed, Callable[[], Narrowed] | None]:
    """The input in rows and, if the weight's gradient will need it, a way to get it in columns."""
    assert weight.float8 is not None
    needed = training and weight.grad is not None
    if made := narrowing_of(x):
        return made.rows, made.columns if needed else None
    narrowed = narrow(x, VALUES, weight.float8.inputs, rows=True, columns=needed)
    columns = narrowed._replace(rows=None)
    return narrowed, (lambda: columns) if needed else None


def taken_columns(ctx: Any) -> Narrowed | None:
    """The graph lets go of them here, as it would of a saved tensor."""
    make, ctx.x_columns = ctx.x_columns, None
    return make and make()


def narrow_gradient(gradient: Tensor, weight: Weight) -> Narrowed:
    """A pass of its own, since a norm's kernel has whole rows and too few of them to write the columns."""
    assert weight.float8 is not None
    return narrow(gradient, GRADIENTS, weight.float8.gradients, rows=True, columns=weight.grad is not None)


def output(x: Narrowed, weight: Weight, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    assert weight.float8 is not None and x.rows is not None
    return multiply(x.rows, x.scale, weight.float8.data, weight.float8.scale, dtype, bias)


def input_gradient(gradient: Narrowed, weight: Weight, dtype: torch.dtype) -> Tensor:
    assert weight.float8 is not None and gradient.rows is not None
    return multiply(gradient.rows, gradient.scale, transposed(weight.float8.data), weight.float8.scale, dtype)


def add_weight_gradient(gradient: Narrowed, x: Narrowed | None, weight: Weight) -> None:
    if x is not None and weight.grad is not None:
        weight.backlog.submit(partial(add_weight_gradient_now, gradient._replace(rows=None), x, weight))


def add_weight_gradient_now(gradient: Narrowed, x: Narrowed, weight: Weight) -> None:
    left, right = gradient.columns, x.columns
    assert weight.grad is not None and left is not None and right is not None
    if left.is_cuda:
        cublas.add_float8_product(weight.grad, left, gradient.scale, right, x.scale, overwrite=weight.fresh)
        weight.fresh = False
    else:
        weight.add_gradient(multiply(left, gradient.scale, right, x.scale, torch.float32))


def multiply(
    left: Tensor,
    left_scale: Tensor,
    right: Tensor,
    right_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`left @ right.T + bias`. Unless the result is in fp32, the sum is left to the tensor cores' narrower accumulator.

    On an H100 that is off by 0.4% over 28,672 terms of either sign, but by 22% where they mostly share one, as those of
    a weight's gradient can.
    """
    if left.is_cuda:
        fast = dtype != torch.float32
        return torch._scaled_mm(left, right.T, left_scale, right_scale, bias, out_dtype=dtype, use_fast_accum=fast)
    precise_bias = None if bias is None else bias.float()
    return F.linear(left.float() * left_scale, right.float() * right_scale, precise_bias).to(dtype)
