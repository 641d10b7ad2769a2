"""The convolution's kernels. A program takes some tokens of one head, and finds the earlier ones in the cache."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.activation import gated, gated_gradients
from broadloom.ops.kernels.launch import cdiv, next_power_of_2, warps_for, with_whole_heads
from broadloom.ops.recurrent import convolution

EPS = tl.constexpr(convolution.EPS)
ROWS = 32


def convolve(x: Tensor, filters: Tensor, positions: Tensor, length: float | None = None) -> Tensor:
    return _Convolve.apply(with_whole_heads(x), filters.mT.contiguous(), positions.contiguous(), length)


class _Convolve(torch.autograd.Function):
    """Its filters are [heads, taps, dim]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, positions: Tensor, length: float | None) -> Tensor:
        output, ctx.length = x.new_empty(x.shape), length
        grid, shape = _launch(x, filters)
        _convolve[grid](x, x.stride(0), filters, positions, None, output, None, len(x), length, **shape)
        ctx.save_for_backward(x, filters, positions)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, filters, positions = ctx.saved_tensors
        grid, shape = _launch(x, filters)
        sum_gradient, x_gradient = x.new_empty(x.shape), x.new_empty(x.shape)
        terms = x.new_empty((grid[0], *filters.shape), dtype=torch.float32) if ctx.needs_input_grad[1] else None
        _convolve[grid](
            x, x.stride(0), filters, positions, gradient.contiguous(), sum_gradient, terms, len(x), ctx.length, **shape
        )
        _convolve_back[grid](sum_gradient, filters, positions, x_gradient, len(x), **shape)
        return x_gradient, None if terms is None else terms.sum(0), None, None


def _launch(x: Tensor, filters: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    (heads, taps, dim), columns = filters.shape, next_power_of_2(x.shape[2])
    shape = {"HEADS": heads, "DIM": dim, "TAPS": taps, "ROWS": ROWS, "COLUMNS": columns}
    return (cdiv(len(x), ROWS), heads), shape | {"num_warps": warps_for(ROWS * columns)}


@triton.jit
def _tile(DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Its tokens, its channels among all heads', and which of those exist."""
    token, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return token, tl.program_id(1) * DIM + column, column < DIM


@triton.jit
def _tap(channel, age, DIM: tl.constexpr, TAPS: tl.constexpr):
    """Where the filters have the weights for a token that is so much earlier."""
    return channel + (tl.program_id(1) * (TAPS - 1) + TAPS - 1 - age) * DIM


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x, stride, filters, positions, gradient, result, terms, tokens, length,
    HEADS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The output or, given its gradient, that of the sum before the activation and each tile's term of the filters'."""
    token, channel, real = _tile(DIM, ROWS, COLUMNS)
    reach = tl.minimum(tl.load(positions + token, token < tokens, -1), token)
    place, inside = token * HEADS * DIM + channel, (token < tokens) & real
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for age in tl.static_range(TAPS):
        earlier = tl.load(x + (token - age) * stride + channel, real & (reach >= age), 0.0).to(tl.float32)
        total += earlier * tl.load(filters + _tap(channel, age, DIM, TAPS), real, 0.0).to(tl.float32)
    y = gated(total, 1.0)
    if length is not None:
        factor = tl.rsqrt(tl.sum(y * y, 1)[:, None] + EPS)
        y *= factor
    if gradient is None:
        tl.store(result + place, y if length is None else y * length, inside)
    else:
        dy = tl.load(gradient + place, inside, 0.0).to(tl.float32)
        if length is not None:
            dy = (dy - y * tl.sum(dy * y, 1)[:, None]) * (factor * length)
        dy = gated_gradients(total, 1.0, dy)[0]
        tl.store(result + place, dy, inside)
        if terms is not None:
            own = terms + tl.program_id(0).to(tl.int64) * HEADS * TAPS * DIM
            for age in tl.static_range(TAPS):
                earlier = tl.load(x + (token - age) * stride + channel, real & (reach >= age), 0.0).to(tl.float32)
                tl.store(own + _tap(channel, age, DIM, TAPS), tl.sum(dy * earlier, 0)[None, :], real)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_back(
    sum_gradient, filters, positions, x_gradient, tokens,
    HEADS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, channel, real = _tile(DIM, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for age in tl.static_range(TAPS):
        reads = tl.load(positions + token + age, token + age < tokens, -1) >= age
        later = tl.load(sum_gradient + (token + age) * HEADS * DIM + channel, real & reads, 0.0).to(tl.float32)
        total += later * tl.load(filters + _tap(channel, age, DIM, TAPS), real, 0.0).to(tl.float32)
    tl.store(x_gradient + token * HEADS * DIM + channel, total, (token < tokens) & real)
