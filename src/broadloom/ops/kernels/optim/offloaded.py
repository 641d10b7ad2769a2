"""Kernels of `ops.optim.offloaded`."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.cards import most_warps
from broadloom.ops.kernels.launch import cdiv
from broadloom.ops.kernels.optim.optimizer import step_arguments, updated
from broadloom.ops.optim.optimizer import AdamWStep

PROGRAMS = 16  # enough to fill the bus; the other multiprocessors run the next forward pass
TILE, WARPS = 4096, most_warps()  # four elements a thread, so that each fp32 access is of whole sectors
_SIGN = tl.constexpr(-(2**31))


def offloaded_adamw(
    shadow: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lower: Tensor | None,
    decayed: int,
    step: AdamWStep,
) -> None:
    _offloaded_adamw[(min(cdiv(len(shadow), TILE), PROGRAMS),)](
        shadow, grad, exp_avg, exp_avg_sq, lower, len(shadow), decayed, *step_arguments(step), TILE, num_warps=WARPS
    )


@triton.jit(do_not_specialize=["decayed"])
def _offloaded_adamw(
    shadow, grad, exp_avg, exp_avg_sq, lower, size, decayed, count, gradient_scale, rates, TILE: tl.constexpr
):
    scale, updates = tl.load(gradient_scale), tl.load(count)
    tiles = tl.where(scale == scale, tl.cdiv(size, TILE), 0)  # NaN skips the update
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        place = tl.cast(tile, tl.int64) * TILE + tl.arange(0, TILE)
        inside = place < size
        mean, mean_square = tl.load(exp_avg + place, inside, 0.0), tl.load(exp_avg_sq + place, inside, 0.0)
        weights = tl.load(shadow + place, inside, 0.0)
        if lower is not None:
            weights, mean_square = _restore_master(tl.load(lower + place, inside, 0), mean_square, weights)
        gradient = tl.load(grad + place, inside, 0.0).to(tl.float32) * scale
        weights, mean, mean_square = updated(weights, mean, mean_square, gradient, place < decayed, updates, rates)
        cast = weights.to(shadow.dtype.element_ty)
        if lower is not None:
            halves, mean_square = _halve_master(weights, mean_square, cast)
            tl.store(lower + place, halves, inside)
        tl.store(exp_avg + place, mean, inside)
        tl.store(exp_avg_sq + place, mean_square, inside)
        tl.store(shadow + place, cast, inside)


@triton.jit
def _halve_master(master, exp_avg_sq, shadow):
    bits = master.to(tl.int32, bitcast=True)
    sign = tl.where(bits >> 16 != shadow.to(tl.int16, bitcast=True), _SIGN, 0)
    return bits.to(tl.int16), (tl.abs(exp_avg_sq).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def _restore_master(lower, signed_sq, shadow):
    upper = shadow.to(tl.int16, bitcast=True).to(tl.int32) + (signed_sq.to(tl.int32, bitcast=True) >> 31)
    return (upper << 16 | lower.to(tl.int32) & 0xFFFF).to(tl.float32, bitcast=True), tl.abs(signed_sq)
