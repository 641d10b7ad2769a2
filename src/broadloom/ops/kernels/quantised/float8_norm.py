"""Kernels of `ops.quantised.float8_norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv, multiprocessors, warps_for
from broadloom.ops.kernels.norm import row_tile, summed_rows
from broadloom.ops.kernels.quantised.float8 import (
    COPY,
    TILES,
    empty_narrowed,
    padded_tokens,
    scale_factor,
    store_narrowed,
)
from broadloom.ops.quantised.float8 import VALUES, Narrowed, ScaleGuess


def narrow_add_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, guess: ScaleGuess
) -> tuple[Tensor, Narrowed, Tensor]:
    tokens, width = stream.shape
    rows, columns = row_tile(width)
    summed = stream if update is None else stream.new_empty(stream.shape)
    narrowed = empty_narrowed(stream, width, VALUES, rows=True, columns=False)
    factors, (guessed, largest) = stream.new_empty(tokens, dtype=torch.float32), guess.renew(stream.device)
    for again, programs in enumerate((cdiv(tokens, rows), 4 * multiprocessors(stream.device))):
        _narrow_add_norm[(programs,)](
            stream.contiguous(), None if update is None else update.contiguous(), weight, summed,
            narrowed.rows, narrowed.scale, factors, guessed, largest, tokens, eps, again,
            VALUES.top, VALUES.rung, width, rows, columns, num_warps=warps_for(rows * columns),
        )  # fmt: skip
    return summed, narrowed, factors


def narrow_norm_columns(summed: Tensor, factors: Tensor, weight: Tensor, scale: Tensor) -> Narrowed:
    (tokens, width), (rows, columns, warps, _) = summed.shape, TILES[COPY]
    result = empty_narrowed(summed, width, VALUES, rows=False, columns=True)._replace(scale=scale)
    _narrow_norm_columns[cdiv(width, columns), cdiv(tokens, rows)](
        summed.contiguous(), factors, weight, scale, result.columns, tokens, padded_tokens(tokens),
        width, rows, columns, num_warps=warps,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["tokens", "again"])
def _narrow_add_norm(
    stream, update, weight, summed, narrowed, scale, factors, guessed, largest, tokens, eps, again,
    TOP: tl.constexpr, RUNG: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    factor, needed = scale_factor(guessed, largest, scale, again, TOP, RUNG)
    column = tl.arange(0, COLUMNS)[None, :]
    for first in range(tl.program_id(0) * ROWS, tl.where(needed, tokens, 0), tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place, inside = row * WIDTH + column, (row < tokens) & (column < WIDTH)
        x = summed_rows(stream, update, summed, place, inside)
        standardising = tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
        gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
        normed = (x * standardising * gain).to(stream.dtype.element_ty).to(tl.float32)
        tl.store(narrowed + place, (normed * factor).to(narrowed.dtype.element_ty), inside)
        tl.store(factors + row, standardising, row < tokens)
        seen = tl.max(tl.abs(normed))
        tl.atomic_max(largest, seen, seen > tl.load(largest), sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _narrow_norm_columns(
    summed, factors, weight, scale, columns, tokens, padded,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (token[:, None] < tokens) & (channel[None, :] < WIDTH)
    x = tl.load(summed + token[:, None].to(tl.int64) * WIDTH + channel[None, :], inside, 0.0)
    normed = x.to(tl.float32) * tl.load(factors + token, token < tokens, 0.0)[:, None]
    normed *= tl.load(weight + channel, channel < WIDTH, 0.0).to(tl.float32)[None, :]
    store_narrowed(
        normed.to(x.dtype), 1 / tl.load(scale), None, columns, (token, channel, tokens, padded), 0, WIDTH, WIDTH
    )
