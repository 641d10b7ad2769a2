"""Kernels of `ops.norm`. A program holds whole rows in registers, so each tensor crosses memory once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.few_rows import early_launch, let_next_start, wait_for_previous
from broadloom.ops.kernels.launch import cdiv, multiprocessors, next_power_of_2, warps_for

# On an H100 the backward pass reaches 2.6 TB/s with these, and 2.2 without stages.
WARPS_PER_MULTIPROCESSOR = 16
STAGES = 3


def add_norm_forward(
    stream: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, width = stream.shape
    rows, columns = row_tile(width)
    summed = stream if update is None else stream.new_empty(stream.shape)
    normed = stream.new_empty(stream.shape)
    _add_norm[(cdiv(tokens, rows),)](
        stream.contiguous(), _contiguous(update), weight, bias, summed, normed, tokens, eps,
        width, rows, columns, **early_launch(tokens, stream), num_warps=warps_for(rows * columns),
    )  # fmt: skip
    return summed, normed


def add_norm_backward(
    stream: Tensor,
    normed_gradient: Tensor,
    stream_gradient: Tensor | None,
    weight: Tensor,
    eps: float,
    centred: bool,
    trained: bool,
) -> tuple[Tensor, Tensor | None]:
    tokens, width = stream.shape
    rows, columns = row_tile(width)
    warps = warps_for(rows * columns)
    resident = max(1, WARPS_PER_MULTIPROCESSOR // warps) * multiprocessors(stream.device)
    programs = min(cdiv(tokens, rows), resident)
    gradient = stream.new_empty(stream.shape)
    weight_sums = stream.new_empty((programs, width), dtype=torch.float32) if trained else None
    stages = STAGES if columns * stream.element_size() <= 16384 else 1  # wider rows overflow shared memory
    _add_norm_backward[(programs,)](
        stream.contiguous(), normed_gradient.contiguous(), _contiguous(stream_gradient), weight, gradient, weight_sums,
        tokens, eps, centred, width, rows, columns, stages, num_warps=warps,
    )  # fmt: skip
    return gradient, None if weight_sums is None else _column_sums(weight_sums)


def _column_sums(parts: Tensor) -> Tensor:
    """torch's sum takes several times as long for so few rows."""
    sums = parts.new_empty(parts.shape[1])
    _sum_parts[(cdiv(len(sums), 16),)](parts, sums, len(parts), len(sums))
    return sums


def row_tile(width: int) -> tuple[int, int]:
    columns = next_power_of_2(width)
    return max(1, (4096 if columns == width else 1024) // columns), columns  # masks take registers


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit
def _less_mean(x, inside, WIDTH: tl.constexpr):
    return tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)


@triton.jit
def summed_rows(stream, update, summed, place, inside):
    """Store the sum, if there is an update, and return it as it was stored."""
    x = tl.load(stream + place, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + place, inside, 0.0).to(tl.float32)).to(x.dtype)
        tl.store(summed + place, x, inside)
    return x.to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    stream, update, weight, bias, summed, normed, tokens, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    let_next_start(EARLY)
    wait_for_previous(EARLY)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    place, inside = row * WIDTH + column, (row < tokens) & (column < WIDTH)
    x = summed_rows(stream, update, summed, place, inside)
    if bias is not None:
        x = _less_mean(x, inside, WIDTH)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    x *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(normed + place, x, inside)


@triton.jit(do_not_specialize=["tokens"])
def _add_norm_backward(
    stream, normed_gradient, stream_gradient, weight, gradient, weight_sums, tokens, eps,
    CENTRED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Each program walks over many tiles, and leaves one partial sum of the weight's gradient."""
    column = tl.arange(0, COLUMNS)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        place, inside = row * WIDTH + column, (row < tokens) & (column < WIDTH)
        x = tl.load(stream + place, inside, 0.0).to(tl.float32)
        dy = tl.load(normed_gradient + place, inside, 0.0).to(tl.float32)
        if CENTRED:
            x = _less_mean(x, inside, WIDTH)
        factor = tl.where(row < tokens, tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps), 0.0)
        x *= factor
        weight_sum += dy * x
        dy *= gain
        dx = (dy - x * (tl.sum(dy * x, 1)[:, None] / WIDTH)) * factor
        if CENTRED:
            dx = _less_mean(dx, inside, WIDTH)
        if stream_gradient is not None:
            dx += tl.load(stream_gradient + place, inside, 0.0).to(tl.float32)
        tl.store(gradient + place, dx, inside)
    if weight_sums is not None:
        tl.store(weight_sums + tl.program_id(0) * WIDTH + column, tl.sum(weight_sum, 0)[None, :], column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _sum_parts(parts, sums, count, WIDTH: tl.constexpr):
    row, column = tl.arange(0, 256)[:, None], tl.program_id(0) * 16 + tl.arange(0, 16)
    total = tl.zeros((256, 16), tl.float32)
    for first in range(0, count, 256):
        total += tl.load(parts + (first + row) * WIDTH + column, (first + row < count) & (column < WIDTH), 0.0)
    tl.store(sums + column, tl.sum(total, 0), column < WIDTH)
