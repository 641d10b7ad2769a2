"""Kernels of `ops.rotary`. A program takes one token, with its heads as the rows of a tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import next_power_of_2, warps_for
from broadloom.ops.rotary import HeadNorms, Rotation


def rotate(query_key: Tensor, rotated: Tensor, rotation: Rotation, heads: int, norms: HeadNorms | None) -> None:
    tokens, all_heads, dim = query_key.shape
    _rotate[(tokens,)](
        query_key, query_key.stride(0), rotated, rotated.stride(0), *_tables(rotation, norms),
        **_shape(heads, all_heads - heads, dim),
    )  # fmt: skip


def unrotate_and_pack(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, query_key: Tensor | None, norms: HeadNorms | None
) -> tuple[Tensor, Tensor | None]:
    (tokens, heads, dim), kv_heads = query.shape, key.shape[1]
    packed = query.new_empty((tokens, heads + 2 * kv_heads, dim))
    norm_sums = None if norms is None else query.new_empty((tokens, 2, dim), dtype=torch.float32)
    _unrotate_and_pack[(tokens,)](
        query, query.stride(), key, key.stride(), value, value.stride(),
        query_key, 0 if query_key is None else query_key.stride(0), packed, norm_sums, *_tables(rotation, norms),
        **_shape(heads, kv_heads, dim),
    )  # fmt: skip
    return packed, None if norm_sums is None else norm_sums.sum(0)


def _tables(rotation: Rotation, norms: HeadNorms | None) -> tuple[Tensor | float | None, ...]:
    gains = (None, None, 0.0) if norms is None else (norms.query.data, norms.key.data, norms.eps)
    return rotation.cos.contiguous(), rotation.sin.contiguous(), *gains


def _shape(heads: int, kv_heads: int, dim: int) -> dict[str, int]:
    rows, kv_rows, columns = map(next_power_of_2, (heads, kv_heads, dim // 2))
    return {
        "HEADS": heads, "KV_HEADS": kv_heads, "HALF": dim // 2, "ROWS": rows, "KV_ROWS": kv_rows, "COLUMNS": columns,
        "num_warps": warps_for(rows * columns),
    }  # fmt: skip


@triton.jit
def _load_halves(start, head_stride, stride, head, column, inside, HALF: tl.constexpr):
    first = start + head.to(tl.int64) * head_stride + column.to(tl.int64) * stride
    second = start + head.to(tl.int64) * head_stride + (column + HALF).to(tl.int64) * stride
    return tl.load(first, inside, 0.0).to(tl.float32), tl.load(second, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(start, first, second, head, column, inside, HALF: tl.constexpr):
    tl.store(start + head * 2 * HALF + column, first, inside)
    tl.store(start + head * 2 * HALF + HALF + column, second, inside)


@triton.jit
def _turn(first, second, cosines, sines, head, column, inside, DIRECTION: tl.constexpr):
    # Every head loads the angles for itself, from the cache, which spares a trip through shared memory.
    cos = tl.load(cosines + 0 * head + column, inside, 0.0)
    sin = tl.load(sines + 0 * head + column, inside, 0.0) * DIRECTION
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _norm_factor(first, second, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)


@triton.jit
def _rotate_heads(
    source, target, cosines, sines, gain, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS) & (column < HALF)
    first, second = _load_halves(source, 2 * HALF, 1, head, column, inside, HALF)
    if gain is not None:
        factor = _norm_factor(first, second, eps, HALF)
        first_gain, second_gain = _load_halves(gain, 0, 1, head, column, inside, HALF)
        first, second = first * factor * first_gain, second * factor * second_gain
    first, second = _turn(first, second, cosines, sines, head, column, inside, 1)
    _store_halves(target, first, second, head, column, inside, HALF)


@triton.jit
def _rotate(
    source, source_stride, target, target_stride, cosines, sines, query_gain, key_gain, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    source, target = source + token * source_stride, target + token * target_stride
    cosines, sines = cosines + token * HALF, sines + token * HALF
    _rotate_heads(source, target, cosines, sines, query_gain, eps, HEADS, HALF, ROWS, COLUMNS)
    keys = HEADS * 2 * HALF
    _rotate_heads(source + keys, target + keys, cosines, sines, key_gain, eps, KV_HEADS, HALF, KV_ROWS, COLUMNS)


@triton.jit
def _pack_heads(
    gradient, strides, packed, cosines, sines, gain, eps, inputs, input_place, sums, sum_place,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS) & (column < HALF)
    gradient += tl.program_id(0).to(tl.int64) * strides[0]
    first, second = _load_halves(gradient, strides[1], strides[2], head, column, inside, HALF)
    if cosines is not None:
        first, second = _turn(first, second, cosines, sines, head, column, inside, -1)
    if gain is not None:
        first_x, second_x = _load_halves(inputs + input_place, 2 * HALF, 1, head, column, inside, HALF)
        factor = _norm_factor(first_x, second_x, eps, HALF)
        first_x, second_x = first_x * factor, second_x * factor
        first_sum, second_sum = tl.sum(first * first_x, 0)[None, :], tl.sum(second * second_x, 0)[None, :]
        _store_halves(sums + sum_place, first_sum, second_sum, 0, column, column < HALF, HALF)
        first_gain, second_gain = _load_halves(gain, 0, 1, head, column, inside, HALF)
        first, second = first * first_gain, second * second_gain
        along = tl.sum(first * first_x + second * second_x, 1)[:, None] / (2 * HALF)
        first, second = (first - first_x * along) * factor, (second - second_x * along) * factor
    _store_halves(packed, first, second, head, column, inside, HALF)


@triton.jit
def _unrotate_and_pack(
    query, query_strides, key, key_strides, value, value_strides, inputs, input_stride, packed, sums,
    cosines, sines, query_gain, key_gain, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    keys, values = HEADS * 2 * HALF, (HEADS + KV_HEADS) * 2 * HALF
    packed += token * (HEADS + 2 * KV_HEADS) * 2 * HALF
    cosines, sines = cosines + token * HALF, sines + token * HALF
    _pack_heads(
        query, query_strides, packed, cosines, sines, query_gain, eps,
        inputs, token * input_stride, sums, token * 4 * HALF, HEADS, HALF, ROWS, COLUMNS,
    )  # fmt: skip
    _pack_heads(
        key, key_strides, packed + keys, cosines, sines, key_gain, eps,
        inputs, token * input_stride + keys, sums, (token * 4 + 2) * HALF, KV_HEADS, HALF, KV_ROWS, COLUMNS,
    )  # fmt: skip
    _pack_heads(
        value, value_strides, packed + values, None, None, None, eps,
        None, 0, None, 0, KV_HEADS, HALF, KV_ROWS, COLUMNS,
    )  # fmt: skip
