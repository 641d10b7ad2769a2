"""Kernels of `ops.logits.head_product`. The logits never leave the product's registers.

A softmax usually needs a whole row before it can write any of it. Here a tile writes `exp(logit - shift)` at once, and
the division by the row's sum is left to the two products that follow. The shift is the label's own logit, so no sum can
vanish. bf16 has the range for any loss up to about 40; a row beyond that has its shift raised, and a second launch,
which otherwise ends at once, writes the chunk again.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv, multiprocessors, next_power_of_2, warps_for
from broadloom.ops.kernels.tiling import COLUMNS, HALF, ROWS, STEP, halves, pays, tile_place, tiled
from broadloom.ops.logits import head_product

LOG2_E = tl.constexpr(math.log2(math.e))
LARGEST_EXPONENT = tl.constexpr(60.0)  # of two; leaves room for the sum, and for its inverse times a small scale
GROUP = 16
FLAT_TILE = 4096


def logit_gradient(
    hidden: Tensor, matrix: Tensor, size: int, labels: Tensor, scale: Tensor, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    if not pays(hidden, len(matrix)) or len(matrix) % 8:
        return head_product.plain_logit_gradient(hidden, matrix, size, labels, scale, out)
    hidden, (tokens, depth), tiles = hidden.contiguous(), hidden.shape, cdiv(len(matrix), COLUMNS.value)
    labels = labels.clamp(min=0).int()  # any label serves where the scale is zero
    picked, shifts, losses, factors = (hidden.new_empty(tokens, dtype=torch.float32) for _ in range(4))
    sums, raised = picked.new_empty((tiles, tokens)), labels.new_zeros(())
    columns = next_power_of_2(depth)
    _label_logits[(tokens,)](hidden, matrix, labels, picked, shifts, depth, columns, num_warps=warps_for(columns))
    for again in (0, 1):
        _exponentials[(multiprocessors(hidden.device),)](
            tiled(hidden, ROWS, STEP), tiled(matrix, COLUMNS, STEP), tiled(out, ROWS, HALF),
            labels, shifts, raised, sums, tokens, again, size, len(matrix), depth, GROUP,
            num_warps=8, num_stages=4,
        )  # fmt: skip
        _finish[(cdiv(tokens, 16),)](
            out, labels, picked, shifts, raised, sums, scale, losses, factors, tokens, tiles, len(matrix)
        )
    return losses, factors


def scale_rows(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    _scale_rows[len(x), cdiv(x.shape[1], FLAT_TILE)](x.contiguous(), factors, out, x.shape[1], FLAT_TILE, num_warps=8)
    return out


@triton.jit
def _label_logits(hidden, matrix, labels, picked, shifts, DEPTH: tl.constexpr, BLOCK: tl.constexpr):
    """Like all logits and shifts here, these are in powers of two."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(matrix + tl.load(labels + token).to(tl.int64) * DEPTH + channel, channel < DEPTH, 0.0)
    features = tl.load(hidden + token * DEPTH + channel, channel < DEPTH, 0.0)
    logit = tl.sum(row.to(tl.float32) * features.to(tl.float32)) * LOG2_E
    tl.store(picked + token, logit)
    tl.store(shifts + token, logit)


@triton.jit(do_not_specialize=["tokens", "again"])
def _exponentials(
    hidden, matrix, out, labels, shifts, raised, sums, tokens, again,
    SIZE: tl.constexpr, PADDED: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """The label's own term is left out of the sums, so that a sure token's small gradient keeps all its digits.

    Where a row's terms are too large, a tile stores their largest exponent, negated, in place of their sum.
    """
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(PADDED, COLUMNS)
    tiles = tl.where((again == 0) | (tl.load(raised) > 0), down * across, 0)
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile_place(tile, down, across, GROUP)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(DEPTH, STEP)):
            features = hidden.load([row * ROWS, step * STEP])
            total = tl.dot(features, matrix.load([column * COLUMNS, step * STEP]).T, total)
        finished += tl.num_programs(0)
        row, column = tile_place(finished, down, across, GROUP)
        token, place = row * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        inside = token < tokens
        shift, label = tl.load(shifts + token, inside, 0.0), tl.load(labels + token, inside, 0) - column * COLUMNS
        counted = place != label[:, None]
        if SIZE % COLUMNS.value or SIZE < PADDED:
            counted &= place < SIZE - column * COLUMNS
        exponents = tl.where(counted, total * LOG2_E - shift[:, None], -float("inf"))
        largest, terms = tl.max(exponents, 1), tl.exp2(exponents)
        first, second = halves(terms.to(out.dtype))
        out.store([row * ROWS, column * COLUMNS], first)
        out.store([row * ROWS, column * COLUMNS + HALF], second)
        tl.store(
            sums + column * tokens + token, tl.where(largest > LARGEST_EXPONENT, -largest, tl.sum(terms, 1)), inside
        )


@triton.jit(do_not_specialize=["tokens", "tiles"], do_not_specialize_on_alignment=["scales"])
def _finish(out, labels, picked, shifts, raised, sums, scales, losses, factors, tokens, tiles, PADDED: tl.constexpr):
    token, tile = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, 128)[:, None]
    inside, partial, least = token < tokens, tl.zeros((128, 16), tl.float32), tl.zeros((128, 16), tl.float32)
    shift = tl.load(shifts + token, inside, 0.0)
    for first in range(0, tiles, 128):
        parts = tl.load(sums + (first + tile) * tokens + token[None, :], (first + tile < tiles) & inside[None, :], 0.0)
        partial, least = partial + parts, tl.minimum(least, parts)
    others, excess, lift = tl.sum(partial, 0), -tl.min(least, 0), shift - tl.load(picked + token, inside, 0.0)
    whole = others + tl.exp2(-lift)
    tl.store(out + token.to(tl.int64) * PADDED + tl.load(labels + token, inside, 0), -others, inside)
    tl.store(losses + token, (tl.log2(whole) + lift) / LOG2_E, inside)
    tl.store(factors + token, tl.load(scales + token, inside, 0.0) / whole, inside)
    tl.store(shifts + token, shift + excess, inside & (excess > 0))
    tl.store(raised, 1, tl.max(excess) > 0)


@triton.jit
def _scale_rows(x, factors, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = tl.program_id(0).to(tl.int64) * WIDTH + column
    values = tl.load(x + place, column < WIDTH).to(tl.float32) * tl.load(factors + tl.program_id(0))
    tl.store(out + place, values, column < WIDTH)
