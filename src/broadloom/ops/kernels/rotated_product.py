"""Kernel of `ops.rotated_product`: a persistent product for Hopper, with the rotation as its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops import rotated_product
from broadloom.ops.kernels import few_rows
from broadloom.ops.kernels.launch import multiprocessors
from broadloom.ops.kernels.tiling import COLUMNS, HALF, ROWS, halves, pays, step_of, tile_place, tiled
from broadloom.ops.rotary import Rotation


def product_then_rotate(x: Tensor, matrix: Tensor, rotation: Rotation, turned: int) -> Tensor:
    if few_rows.suits(x, matrix):
        return few_rows.product_then_rotate(x, matrix, rotation, turned)
    if not suits(x, matrix, rotation, turned):
        return rotated_product.plain_product_then_rotate(x, matrix, rotation, turned)
    return launch(x, matrix, rotation, turned, x.dtype, (None, None))


def suits(x: Tensor, matrix: Tensor, rotation: Rotation, turned: int) -> bool:
    width, dim = len(matrix), 2 * rotation.cos.shape[1]
    return dim in (64, 128) and width % COLUMNS.value == 0 and turned * dim % COLUMNS.value == 0 and pays(x, width)


def launch(
    x: Tensor, matrix: Tensor, rotation: Rotation, turned: int, dtype: torch.dtype, scales: tuple[Tensor | None, ...]
) -> Tensor:
    """Operands in FP8 have scales."""
    (tokens, depth), width, dim, step = x.shape, len(matrix), 2 * rotation.cos.shape[1], step_of(x)
    out = x.new_empty((tokens, width), dtype=dtype)
    _product_then_rotate[(multiprocessors(x.device),)](
        tiled(x.contiguous(), ROWS, step), tiled(matrix, COLUMNS, step), *scales, tiled(out, ROWS, HALF),
        rotation.cos.contiguous(), rotation.sin.contiguous(), tokens, width, turned * dim, depth, step, dim // 2,
        num_warps=8, num_stages=3,
    )  # fmt: skip
    return out.unflatten(1, (-1, dim))


@triton.jit
def _turned(heads, cos, sin, PAIRS: tl.constexpr):
    first, second = heads.reshape(ROWS, HALF // (2 * PAIRS), 2, PAIRS).permute(0, 1, 3, 2).split()
    first, second = first.to(tl.float32), second.to(tl.float32)
    pairs = tl.join((first * cos - second * sin).to(heads.dtype), (second * cos + first * sin).to(heads.dtype))
    return pairs.permute(0, 1, 3, 2).reshape(ROWS, HALF)


@triton.jit(do_not_specialize=["tokens"])
def _product_then_rotate(
    x, matrix, x_scale, matrix_scale, out, cosines, sines, tokens,
    WIDTH: tl.constexpr, TURNED: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(WIDTH, COLUMNS)
    finished = tl.program_id(0) - tl.num_programs(0)
    scale = 1.0 if x_scale is None else tl.load(x_scale) * tl.load(matrix_scale)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = tile_place(tile, down, across, 16)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(DEPTH, STEP)):
            total = tl.dot(x.load([row * ROWS, step * STEP]), matrix.load([column * COLUMNS, step * STEP]).T, total)
        finished += tl.num_programs(0)
        row, column = tile_place(finished, down, across, 16)
        first, second = halves((total * scale).to(out.dtype))
        token = row * ROWS + tl.arange(0, ROWS)[:, None, None]
        angle, turns = (
            token * PAIRS + tl.arange(0, PAIRS)[None, None, :],
            (token < tokens) & (column * COLUMNS < TURNED),
        )
        cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0)
        out.store([row * ROWS, column * COLUMNS], _turned(first, cos, sin, PAIRS))
        out.store([row * ROWS, column * COLUMNS + HALF], _turned(second, cos, sin, PAIRS))
