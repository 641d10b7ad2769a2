"""Kernels of `ops.embedding`. Gradients are sorted instead of added atomically, so sums are in fp32 and repeatable."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv

ROWS, COLUMNS = 8, 1024


def take_rows(tokens: Tensor, table: Tensor, first_id: int) -> Tensor:
    width = table.shape[1]
    out = table.new_empty((*tokens.shape, width))
    _take_rows[tokens.numel(), cdiv(width, COLUMNS)](
        tokens.contiguous(), table, out, first_id, len(table), width, COLUMNS
    )
    return out


def add_rows(gradient: Tensor, rows: Tensor, total: Tensor) -> None:
    tokens, width = gradient.shape
    rows, order = rows.int().sort(stable=True)
    _add_rows[(tokens, cdiv(width, COLUMNS))](
        gradient.contiguous(), rows, order, total, tokens, len(total), width, ROWS, COLUMNS
    )


@triton.jit(do_not_specialize=["tokens", "held"])
def _add_rows(
    gradient, rows, order, total, tokens, held, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """The program at the start of each run of one row sums the run. The others have nothing to do."""
    start = tl.program_id(0)
    row = tl.load(rows + start)
    if (row >= 0) & (row < held) & (row != tl.load(rows + start - 1, start > 0, -1)):
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        while tl.load(rows + start, start < tokens, -1) == row:
            place = start + tl.arange(0, ROWS)[:, None]
            same = tl.load(rows + place, place < tokens, -1) == row
            token = tl.load(order + place, same, 0)
            sums += tl.load(gradient + token * WIDTH + column[None, :], same & (column[None, :] < WIDTH), 0.0)
            start += ROWS
        target = total + row.to(tl.int64) * WIDTH + column
        tl.store(target, tl.load(target, column < WIDTH) + tl.sum(sums, 0), column < WIDTH)


@triton.jit(do_not_specialize=["first_id", "height"], do_not_specialize_on_alignment=["tokens"])
def _take_rows(tokens, table, out, first_id, height, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    place, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(tokens + place).to(tl.int64) - first_id
    values = tl.load(table + row * WIDTH + column, (column < WIDTH) & (row >= 0) & (row < height), 0.0)
    tl.store(out + place * WIDTH + column, values, column < WIDTH)
