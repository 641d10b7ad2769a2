"""Kernels of `ops.optim.compact`. Each row of a tile is a group."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.cards import most_warps
from broadloom.ops.kernels.launch import cdiv
from broadloom.ops.kernels.optim.offloaded import PROGRAMS
from broadloom.ops.kernels.optim.optimizer import step_arguments, updated
from broadloom.ops.optim import compact
from broadloom.ops.optim.compact import Master, Moment
from broadloom.ops.optim.optimizer import AdamWStep
from broadloom.spec import optimizers

GROUP, GOLDEN = tl.constexpr(optimizers.GROUP), tl.constexpr(compact.GOLDEN)


def stored_adamw(grad: Tensor, master: Master, mean: Moment, square: Moment, decayed: int, step: AdamWStep) -> None:
    grid, tiling = _tiling(grad, mean.values)
    _stored_adamw[grid](grad, *master, *mean, *square, len(grad), decayed, *step_arguments(step), **tiling)


def nesterov(grad: Tensor, momentum: Moment, beta: float, step: AdamWStep) -> None:
    grid, tiling = _tiling(grad, momentum.values)
    _nesterov[grid](grad, *momentum, len(grad), step.count, step.gradient_scale, float(beta), 1.0 - beta, **tiling)


def descend(direction: Tensor, master: Master, factor: float, step: AdamWStep) -> None:
    grid, tiling = _tiling(direction, direction if master.rest is None else master.rest)
    rates = float(step.lr * factor), float(1 - step.lr * step.weight_decay)
    _descend[grid](direction, *master, len(direction), step.count, step.gradient_scale, *rates, **tiling)


def _tiling(flat: Tensor, state: Tensor) -> tuple[tuple[int], dict[str, Any]]:
    """A few large programs fill the bus to offloaded state, and leave the other multiprocessors free."""
    if state.device == flat.device:
        return (cdiv(len(flat), 16 * optimizers.GROUP),), {"ROWS": 16, "num_warps": 4}
    return (2 * PROGRAMS,), {"ROWS": 64, "num_warps": most_warps() // 2}


@triton.jit
def _begin(size, count, gradient_scale, ROWS: tl.constexpr):
    """The number of tiles, which is 0 if a NaN skips the update, and the step's dither."""
    scale = tl.load(gradient_scale)
    dither = ((tl.load(count).to(tl.int64) * GOLDEN) & 0xFFFF).to(tl.float32) / 65536
    return tl.where(scale == scale, tl.cdiv(size, ROWS * GROUP), 0), dither


@triton.jit
def _places(tile, ROWS: tl.constexpr):
    group = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return group, group * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def _raised(codes, SIGNED: tl.constexpr):
    squares = codes * codes
    return squares if SIGNED else squares * squares


@triton.jit
def _read_moment(values, scales, group, place, size):
    found = tl.load(values + place, place < size, 0).to(tl.float32)
    if scales is not None:
        scale = tl.load(scales + group, group * GROUP < size, 0.0)
        if values.dtype.element_ty == tl.int8:
            found = found * tl.abs(found) * (1 / 127.0**2) * scale
        else:
            found = _raised(found, False) * (1 / 255.0**4) * scale
    return found


@triton.jit
def _write_moment(values, scales, group, place, size, moment, dither):
    if scales is not None:
        SIGNED: tl.constexpr = values.dtype.element_ty == tl.int8  # type: ignore[annotation-unchecked]
        TOP: tl.constexpr = 127.0 if SIGNED else 255.0  # type: ignore[annotation-unchecked]
        sizes = tl.abs(moment)
        scale = tl.max(sizes, 1, keep_dims=True)
        wanted = sizes * (1 / tl.maximum(scale, 1e-37)) * (TOP**2 if SIGNED else TOP**4)
        below = tl.floor(tl.sqrt(wanted) if SIGNED else tl.sqrt(tl.sqrt(wanted)))
        level = _raised(below, SIGNED)
        codes = below + (wanted - level > dither * (_raised(below + 1, SIGNED) - level)).to(tl.float32)
        codes = tl.where(sizes == scale, TOP, tl.minimum(tl.maximum(codes, 0.0 if SIGNED else 2.0), TOP))
        moment = tl.where(moment < 0, -codes, codes)
        tl.store(scales + group, scale, group * GROUP < size)
        tl.store(values + place, moment.to(tl.int32).to(values.dtype.element_ty), place < size)
    else:
        tl.store(values + place, moment, place < size)


@triton.jit
def _read_master(shadow, rest, place, inside):
    if rest is None:
        weights = tl.load(shadow + place, inside, 0.0)
    elif rest.dtype.element_ty == tl.int8:
        upper = tl.load(shadow + place, inside, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
        weights = ((upper << 16) + (tl.load(rest + place, inside, 0).to(tl.int32) << 8)).to(tl.float32, bitcast=True)
    else:
        weights = tl.load(rest + place, inside, 0.0)
    return weights


@triton.jit
def _write_master(shadow, rest, place, inside, weights, dither):
    if rest is None:
        tl.store(shadow + place, weights, inside)
    elif rest.dtype.element_ty == tl.int8:
        bits = (weights.to(tl.int32, bitcast=True) + (dither * 256).to(tl.int32)) >> 8
        tl.store(shadow + place, ((bits + 128) >> 8).to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
        tl.store(rest + place, bits.to(tl.int8), inside)
    else:
        tl.store(shadow + place, weights, inside)
        tl.store(rest + place, weights, inside)


@triton.jit(do_not_specialize=["decayed"])
def _stored_adamw(
    grad, shadow, rest, means, mean_scales, squares, square_scales,
    size, decayed, count, gradient_scale, rates, ROWS: tl.constexpr,
):  # fmt: skip
    tiles, dither = _begin(size, count, gradient_scale, ROWS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        group, place = _places(tile, ROWS)
        gradient = tl.load(grad + place, place < size, 0.0) * tl.load(gradient_scale)
        weights = _read_master(shadow, rest, place, place < size)
        mean = _read_moment(means, mean_scales, group, place, size)
        square = _read_moment(squares, square_scales, group, place, size)
        weights, mean, square = updated(weights, mean, square, gradient, place < decayed, tl.load(count), rates)
        _write_moment(means, mean_scales, group, place, size, mean, dither)
        _write_moment(squares, square_scales, group, place, size, square, dither)
        _write_master(shadow, rest, place, place < size, weights, dither)


@triton.jit
def _nesterov(grad, means, scales, size, count, gradient_scale, beta, remainder, ROWS: tl.constexpr):
    tiles, dither = _begin(size, count, gradient_scale, ROWS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        group, place = _places(tile, ROWS)
        share = tl.load(grad + place, place < size, 0.0) * tl.load(gradient_scale) * remainder
        mean = tl.fma(_read_moment(means, scales, group, place, size), beta, share)
        tl.store(grad + place, tl.fma(mean, beta, share), place < size)
        _write_moment(means, scales, group, place, size, mean, dither)


@triton.jit
def _descend(direction, shadow, rest, size, count, gradient_scale, rate, decay, ROWS: tl.constexpr):
    tiles, dither = _begin(size, count, gradient_scale, ROWS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        _, place = _places(tile, ROWS)
        change = tl.load(direction + place, place < size, 0.0).to(tl.float32) * rate
        weights = tl.fma(_read_master(shadow, rest, place, place < size), decay, -change)
        _write_master(shadow, rest, place, place < size, weights, dither)
