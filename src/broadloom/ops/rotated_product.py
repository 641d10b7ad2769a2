"""The QKV product with the rotation inside it."""

from typing import Any

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.quantised.float8_rotary import Float8RotatedHeads
from broadloom.ops.rotary import Rotation, rotate, unrotate_and_pack
from broadloom.ops.weight import Weight


def rotated_heads(x: Tensor, qkv: Weight, rotation: Rotation, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    """`split_and_rotate(linear(x, qkv), ...)`."""
    return (_RotatedHeads if qkv.float8 is None else Float8RotatedHeads).apply(x, qkv, rotation, heads, kv_heads)


class _RotatedHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, qkv: Weight, rotation: Rotation, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
        ctx.qkv, ctx.rotation = qkv, rotation
        ctx.save_for_backward(None if qkv.grad is None else x)
        return product_then_rotate(x, qkv.data, rotation, heads + kv_heads).split([heads, kv_heads, kv_heads], 1)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        gradient = unrotate_and_pack(query, key, value, ctx.rotation, None, None)[0].flatten(1)
        x_gradient = gradient @ ctx.qkv.data
        ctx.qkv.add_product(gradient, *ctx.saved_tensors)
        return x_gradient, None, None, None, None


@has_kernel
def product_then_rotate(x: Tensor, matrix: Tensor, rotation: Rotation, turned: int) -> Tensor:
    """[tokens, heads, dim], of which the first `turned` heads are rotated."""
    return plain_product_then_rotate(x, matrix, rotation, turned)


def plain_product_then_rotate(x: Tensor, matrix: Tensor, rotation: Rotation, turned: int) -> Tensor:
    heads = (x @ matrix.T).unflatten(1, (-1, 2 * rotation.cos.shape[1]))
    rotate(heads[:, :turned], heads[:, :turned], rotation, turned, None)
    return heads
