"""The QKV product in FP8, with the rotation inside it. Its output's gradient only ever exists in FP8."""

from typing import Any

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.quantised import float8_products as products
from broadloom.ops.quantised.float8 import GRADIENTS, Float8Weight, Narrowed, ScaleGuess, narrow
from broadloom.ops.rotary import Rotation, rotate, unrotate_and_pack
from broadloom.ops.weight import Weight


class Float8RotatedHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, qkv: Weight, rotation: Rotation, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
        (rows, _, scale), ctx.x_columns = products.narrow_input(x, qkv, ctx.needs_input_grad[0])
        assert rows is not None and qkv.float8 is not None
        ctx.qkv, ctx.rotation = qkv, rotation
        packed = product_then_rotate(rows, scale, qkv.float8, x.dtype, rotation, heads + kv_heads)
        return packed.split([heads, kv_heads, kv_heads], 1)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        qkv = ctx.qkv
        gradient = narrow_unrotated(query, key, value, ctx.rotation, qkv.float8.gradients, qkv.grad is not None)
        x_gradient = products.input_gradient(gradient, qkv, query.dtype)
        products.add_weight_gradient(gradient, products.taken_columns(ctx), qkv)
        return x_gradient, None, None, None, None


@has_kernel
def product_then_rotate(
    x: Tensor, scale: Tensor, qkv: Float8Weight, dtype: torch.dtype, rotation: Rotation, turned: int
) -> Tensor:
    """[tokens, heads, dim], of which the first `turned` heads are rotated."""
    heads = products.multiply(x, scale, qkv.data, qkv.scale, dtype).unflatten(1, (-1, 2 * rotation.cos.shape[1]))
    rotate(heads[:, :turned], heads[:, :turned], rotation, turned, None)
    return heads


@has_kernel
def narrow_unrotated(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, guess: ScaleGuess, columns: bool
) -> Narrowed:
    """From the gradients of q, k and v, that of the product's output."""
    packed = unrotate_and_pack(query, key, value, rotation, None, None)[0]
    return narrow(packed.flatten(1), GRADIENTS, guess, rows=True, columns=columns)
