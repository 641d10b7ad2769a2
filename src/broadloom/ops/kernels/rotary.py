"""Kernels of `ops.rotary`. A program takes one token, with its heads as the rows of a tile."""

import inspect
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops import rotary
from broadloom.ops.kernels.launch import next_power_of_2, warps_for
from broadloom.ops.rotary import HeadNorms, Rotation


def rotate(query_key: Tensor, rotated: Tensor, rotation: Rotation, heads: int, norms: HeadNorms | None) -> None:
    if _spans_ranks(norms):
        return inspect.unwrap(rotary.rotate)(query_key, rotated, rotation, heads, norms)
    tokens, all_heads, dim = query_key.shape
    _rotate[(tokens,)](
        query_key, query_key.stride(0), rotated, rotated.stride(0), *_tables(rotation, norms),
        **_shape(heads, all_heads - heads, dim, rotation, norms),
    )  # fmt: skip
    return None


def unrotate_and_pack(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, query_key: Tensor | None, norms: HeadNorms | None
) -> tuple[Tensor, Sequence[Tensor] | None]:
    if _spans_ranks(norms):
        return inspect.unwrap(rotary.unrotate_and_pack)(query, key, value, rotation, query_key, norms)
    (tokens, heads, dim), kv_heads = query.shape, key.shape[1]
    packed = query.new_empty((tokens, heads + 2 * kv_heads, dim))
    rows = [heads, kv_heads] if norms and norms.across else [1, 1]  # of each token's terms of the gains' gradients
    dtype = query.dtype if norms and norms.across else torch.float32
    terms = query.new_empty((tokens, sum(rows), dim), dtype=dtype) if norms else None
    _unrotate_and_pack[(tokens,)](
        query, query.stride(), key, key.stride(), value, value.stride(),
        query_key, 0 if query_key is None else query_key.stride(0), packed, terms, *_tables(rotation, norms),
        **_shape(heads, kv_heads, dim, rotation, norms),
    )  # fmt: skip
    return packed, None if terms is None else [x.flatten() for x in terms.sum(0, dtype=torch.float32).split(rows)]


def _spans_ranks(norms: HeadNorms | None) -> bool:
    """The ranks then exchange their sums halfway through, which one kernel can't."""
    return bool(norms and norms.across and norms.across.size > 1)


def _tables(rotation: Rotation, norms: HeadNorms | None) -> tuple[Tensor | float | None, ...]:
    gains = (None, None, 0.0) if norms is None else (norms.query.data, norms.key.data, norms.eps)
    return rotation.cos.contiguous(), rotation.sin.contiguous(), *gains


def _shape(heads: int, kv_heads: int, dim: int, rotation: Rotation, norms: HeadNorms | None) -> dict[str, int]:
    rows, kv_rows, columns = map(next_power_of_2, (heads, kv_heads, dim // 2))
    return {
        "HEADS": heads, "KV_HEADS": kv_heads, "HALF": dim // 2, "ROWS": rows, "KV_ROWS": kv_rows, "COLUMNS": columns,
        "PAIRS": rotation.cos.shape[1], "ACROSS": bool(norms and norms.across), "num_warps": warps_for(rows * columns),
    }  # fmt: skip


@triton.jit
def _halves(ROWS: tl.constexpr, COLUMNS: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr):
    """The heads, the channels that turn with each other, and which exist. Channels that stay are paired off too."""
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    first, second = column, column + HALF
    if PAIRS < HALF:
        first, second = column + tl.where(column < PAIRS, 0, PAIRS), column + tl.where(column < PAIRS, PAIRS, HALF)
    return head, first, second, (head < HEADS) & (column < HALF)


@triton.jit
def _load_halves(start, head_stride, stride, tile):
    head, first, second, inside = tile
    first = start + head.to(tl.int64) * head_stride + first.to(tl.int64) * stride
    second = start + head.to(tl.int64) * head_stride + second.to(tl.int64) * stride
    return tl.load(first, inside, 0.0).to(tl.float32), tl.load(second, inside, 0.0).to(tl.float32)


@triton.jit
def _store_halves(start, first, second, tile, HALF: tl.constexpr):
    head, first_channel, second_channel, inside = tile
    tl.store(start + head * 2 * HALF + first_channel, first, inside)
    tl.store(start + head * 2 * HALF + second_channel, second, inside)


@triton.jit
def _turn(first, second, cosines, sines, tile, DIRECTION: tl.constexpr, HALF: tl.constexpr, PAIRS: tl.constexpr):
    head, channel, _, inside = tile
    if PAIRS < HALF:
        inside &= channel < PAIRS
    # Every head loads the angles for itself, from the cache, which spares a trip through shared memory.
    cos = tl.load(cosines + 0 * head + channel, inside, 1.0 if PAIRS < HALF else 0.0)
    sin = tl.load(sines + 0 * head + channel, inside, 0.0) * DIRECTION
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _mean(x, HEADS: tl.constexpr, HALF: tl.constexpr, ACROSS: tl.constexpr):
    """Over a head, or over all heads. Each value of x is the sum of two channels'."""
    return tl.sum(x) / (2 * HALF * HEADS) if ACROSS else tl.sum(x, 1)[:, None] / (2 * HALF)


@triton.jit
def _rotate_heads(
    source, target, cosines, sines, gain, eps,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    tile = _halves(ROWS, COLUMNS, HEADS, HALF, PAIRS)
    first, second = _load_halves(source, 2 * HALF, 1, tile)
    if gain is not None:
        factor = tl.rsqrt(_mean(first * first + second * second, HEADS, HALF, ACROSS) + eps)
        first_gain, second_gain = _load_halves(gain, 2 * HALF if ACROSS else 0, 1, tile)
        first, second = first * factor * first_gain, second * factor * second_gain
    first, second = _turn(first, second, cosines, sines, tile, 1, HALF, PAIRS)
    _store_halves(target, first, second, tile, HALF)


@triton.jit
def _rotate(
    source, source_stride, target, target_stride, cosines, sines, query_gain, key_gain, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    source, target = source + token * source_stride, target + token * target_stride
    cosines, sines = cosines + token * PAIRS, sines + token * PAIRS
    _rotate_heads(source, target, cosines, sines, query_gain, eps, HEADS, HALF, ROWS, COLUMNS, PAIRS, ACROSS)
    keys = HEADS * 2 * HALF
    _rotate_heads(
        source + keys, target + keys, cosines, sines, key_gain, eps, KV_HEADS, HALF, KV_ROWS, COLUMNS, PAIRS, ACROSS
    )


@triton.jit
def _pack_heads(
    gradient, strides, packed, cosines, sines, gain, eps, inputs, input_place, terms, term_place,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    tile = _halves(ROWS, COLUMNS, HEADS, HALF, PAIRS)
    gradient += tl.program_id(0).to(tl.int64) * strides[0]
    first, second = _load_halves(gradient, strides[1], strides[2], tile)
    if cosines is not None:
        first, second = _turn(first, second, cosines, sines, tile, -1, HALF, PAIRS)
    if gain is not None:
        first_x, second_x = _load_halves(inputs + input_place, 2 * HALF, 1, tile)
        factor = tl.rsqrt(_mean(first_x * first_x + second_x * second_x, HEADS, HALF, ACROSS) + eps)
        first_x, second_x = first_x * factor, second_x * factor
        if ACROSS:
            _store_halves(terms + term_place, first * first_x, second * second_x, tile, HALF)
        else:
            first_sum, second_sum = tl.sum(first * first_x, 0)[None, :], tl.sum(second * second_x, 0)[None, :]
            _store_halves(terms + term_place, first_sum, second_sum, _halves(1, COLUMNS, 1, HALF, PAIRS), HALF)
        first_gain, second_gain = _load_halves(gain, 2 * HALF if ACROSS else 0, 1, tile)
        first, second = first * first_gain, second * second_gain
        along = _mean(first * first_x + second * second_x, HEADS, HALF, ACROSS)
        first, second = (first - first_x * along) * factor, (second - second_x * along) * factor
    _store_halves(packed, first, second, tile, HALF)


@triton.jit
def _unrotate_and_pack(
    query, query_strides, key, key_strides, value, value_strides, inputs, input_stride, packed, terms,
    cosines, sines, query_gain, key_gain, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    keys, values = HEADS * 2 * HALF, (HEADS + KV_HEADS) * 2 * HALF
    packed += token * (HEADS + 2 * KV_HEADS) * 2 * HALF
    cosines, sines = cosines + token * PAIRS, sines + token * PAIRS
    _pack_heads(
        query, query_strides, packed, cosines, sines, query_gain, eps, inputs, token * input_stride,
        terms, token * values if ACROSS else token * 4 * HALF, HEADS, HALF, ROWS, COLUMNS, PAIRS, ACROSS,
    )  # fmt: skip
    _pack_heads(
        key, key_strides, packed + keys, cosines, sines, key_gain, eps, inputs, token * input_stride + keys,
        terms, token * values + keys if ACROSS else (token * 4 + 2) * HALF,
        KV_HEADS, HALF, KV_ROWS, COLUMNS, PAIRS, ACROSS,
    )  # fmt: skip
    _pack_heads(
        value, value_strides, packed + values, None, None, None, eps,
        None, 0, None, 0, KV_HEADS, HALF, KV_ROWS, COLUMNS, HALF, False,
    )  # fmt: skip
