"""Kernels of `ops.quantised.float8_rotary`."""

import inspect

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels import rotated_product
from broadloom.ops.kernels.launch import cdiv, with_whole_heads
from broadloom.ops.kernels.quantised.float8 import empty_narrowed, padded_tokens, scale_factor, store_narrowed
from broadloom.ops.quantised import float8_rotary
from broadloom.ops.quantised.float8 import GRADIENTS, Float8Weight, Narrowed, ScaleGuess
from broadloom.ops.rotary import Rotation

ROWS, WARPS = tl.constexpr(128), 8  # the fastest on an H100


def product_then_rotate(
    x: Tensor, scale: Tensor, qkv: Float8Weight, dtype: torch.dtype, rotation: Rotation, turned: int
) -> Tensor:
    if not rotated_product.suits(x, qkv.data, rotation, turned):
        return inspect.unwrap(float8_rotary.product_then_rotate)(x, scale, qkv, dtype, rotation, turned)
    return rotated_product.launch(x, qkv.data, rotation, turned, dtype, (scale, qkv.scale))


def narrow_unrotated(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, guess: ScaleGuess, columns: bool
) -> Narrowed:
    (tokens, heads, dim), kv_heads = query.shape, key.shape[1]
    if dim not in (64, 128):
        return inspect.unwrap(float8_rotary.narrow_unrotated)(query, key, value, rotation, guess, columns)
    query, key, value = map(with_whole_heads, (query, key, value))
    narrowed = empty_narrowed(query, (heads + 2 * kv_heads) * dim, GRADIENTS, rows=True, columns=columns)
    guessed, largest = guess.renew(query.device)
    for again in (0, 1):
        _narrow_unrotated[heads // kv_heads + 2, cdiv(tokens, ROWS.value)](
            query, query.stride(0), key, key.stride(0), value, value.stride(0),
            rotation.cos.contiguous(), rotation.sin.contiguous(), *narrowed, guessed, largest,
            tokens, padded_tokens(tokens), again, GRADIENTS.top, GRADIENTS.rung, heads, kv_heads, dim // 2,
            num_warps=WARPS,
        )  # fmt: skip
    return narrowed


@triton.jit(do_not_specialize=["tokens", "again"])
def _narrow_unrotated(
    query, query_stride, key, key_stride, value, value_stride, cosines, sines,
    rows, columns, scale, guessed, largest, tokens, padded, again,
    TOP: tl.constexpr, RUNG: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """A program takes as many heads as there are keys, so they lie in one tensor and share their angles."""
    factor, needed = scale_factor(guessed, largest, scale, again, TOP, RUNG)
    if not needed:
        return
    DIM: tl.constexpr = 2 * PAIRS
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    start, token = tl.program_id(0) * KV_HEADS, tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row, pair, inside = token[:, None].to(tl.int64), tl.arange(0, PAIRS)[None, :], token[:, None] < tokens
    stride = tl.where(start < HEADS, query_stride, tl.where(start == HEADS, key_stride, value_stride))
    source = tl.where(start < HEADS, query + start * DIM, tl.where(start == HEADS, key, value)) + row * stride + pair
    turns = inside & (start <= HEADS)
    cos, sin = tl.load(cosines + row * PAIRS + pair, turns, 1.0), tl.load(sines + row * PAIRS + pair, turns, 0.0)
    seen = tl.zeros((ROWS, PAIRS // 8), tl.float32)
    for head in tl.range(KV_HEADS, num_stages=3):
        first = tl.load(source + head * DIM, inside, 0.0).to(tl.float32)
        second = tl.load(source + head * DIM + PAIRS, inside, 0.0).to(tl.float32)
        first, second = first * cos + second * sin, second * cos - first * sin
        first, second = first.to(query.dtype.element_ty), second.to(query.dtype.element_ty)
        sizes = tl.maximum(tl.abs(first.to(tl.float32)), tl.abs(second.to(tl.float32)))
        seen = tl.maximum(seen, tl.max(sizes.reshape(ROWS, PAIRS // 8, 8), 2))
        tile = token, (start + head) * DIM + tl.arange(0, DIM), tokens, padded
        values = tl.join(first, second).permute(0, 2, 1).reshape(ROWS, DIM)
        store_narrowed(values, factor, rows, columns, tile, 0, WIDTH, WIDTH)
    if again == 0:
        tl.atomic_max(largest, tl.max(seen), sem="relaxed")
