"""Kernel of `ops.embedding`. It sorts instead of adding atomically, so its sums are in fp32 and repeatable."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv

ROWS, COLUMNS = 8, 1024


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
