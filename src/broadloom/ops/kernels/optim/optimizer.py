"""Kernels of `ops.optim.optimizer`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv
from broadloom.ops.optim.optimizer import AdamWStep

NORM_TILE = 16384
UPDATE_TILE = 1024


def squared_norm(flat: Tensor) -> Tensor:
    sums = flat.new_empty(cdiv(len(flat), NORM_TILE), dtype=torch.float32)
    _squared_norm[(len(sums),)](flat.contiguous(), sums, len(flat), NORM_TILE, num_warps=16)
    return sums.sum()


def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    shadow: Tensor | None,
    decayed: int,
    step: AdamWStep,
) -> None:
    _adamw[(cdiv(len(master), UPDATE_TILE),)](
        master, grad, exp_avg, exp_avg_sq, shadow, len(master), decayed, *step_arguments(step), UPDATE_TILE, num_warps=8
    )


def step_arguments(step: AdamWStep) -> tuple[Tensor, Tensor, tuple[float, ...]]:
    """A kernel's floats are fp32, in which 1 - 0.999 has four good digits. So it gets what it needs of each beta."""
    betas = [value for beta in step.betas for value in (beta, 1 - beta, math.log(max(beta, 1e-30)))]
    rates = step.lr, 1 - step.lr * step.weight_decay, step.eps, *betas
    return step.count, step.gradient_scale, tuple(map(float, rates))


@triton.jit
def _squared_norm(flat, sums, size, TILE: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(flat + place, place < size, 0.0).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(values * values))


@triton.jit
def _bias_correction(count, log_beta):
    """`1 - beta ** count`, by its series where the subtraction would cancel most digits."""
    x = count * log_beta
    return tl.where(x < -0.25, 1 - tl.exp(x), -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6))))))


@triton.jit
def updated(weights, mean, mean_square, gradient, decays, updates, rates):
    """Each sum names the product that it fuses with, so that every kernel that calls this rounds alike."""
    lr, decay, eps, beta1, rest1, log_beta1, beta2, rest2, log_beta2 = rates
    mean = tl.fma(mean, beta1, rest1 * gradient)
    mean_square = tl.fma(mean_square, beta2, rest2 * gradient * gradient)
    spread = tl.fma(tl.sqrt(mean_square), tl.rsqrt(_bias_correction(updates, log_beta2)), eps)
    change = lr / _bias_correction(updates, log_beta1) * mean / spread
    return tl.fma(weights, tl.where(decays, decay, 1.0), -change), mean, mean_square


@triton.jit(do_not_specialize=["decayed"])
def _adamw(master, grad, exp_avg, exp_avg_sq, shadow, size, decayed, count, gradient_scale, rates, TILE: tl.constexpr):
    scale, updates = tl.load(gradient_scale), tl.load(count)
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = place < tl.where(scale == scale, size, 0)  # NaN skips the update
    gradient = tl.load(grad + place, inside, 0.0).to(tl.float32) * scale
    mean, mean_square = tl.load(exp_avg + place, inside, 0.0), tl.load(exp_avg_sq + place, inside, 0.0)
    weights = tl.load(master + place, inside, 0.0)
    weights, mean, mean_square = updated(weights, mean, mean_square, gradient, place < decayed, updates, rates)
    tl.store(exp_avg + place, mean, inside)
    tl.store(exp_avg_sq + place, mean_square, inside)
    tl.store(master + place, weights, inside)
    if shadow is not None:
        tl.store(shadow + place, weights, inside)
