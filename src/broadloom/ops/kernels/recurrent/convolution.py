"""The convolution's kernel. A program walks along some tokens of a few heads, with the last ones in its registers."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.activation import gated, gated_gradients
from broadloom.ops.kernels.launch import cdiv, next_power_of_2, with_whole_heads
from broadloom.ops.recurrent import convolution

EPS = tl.constexpr(convolution.EPS)
TILING = {"RUN": 32, "ROWS": 4, "STAGES": 4, "num_warps": 4}  # a warp for each head, so that no sum leaves its warp


def convolve(x: Tensor, filters: Tensor, positions: Tensor, length: float | None = None) -> Tensor:
    filters = filters.permute(2, 0, 1).contiguous()
    return _Convolve.apply(with_whole_heads(x), filters, positions.contiguous(), length)


class _Convolve(torch.autograd.Function):
    """Its filters are [taps, heads, dim]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, positions: Tensor, length: float | None) -> Tensor:
        ctx.length = length
        ctx.save_for_backward(x, filters, positions)
        return _launch(x, filters, positions, length)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, filters, positions = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return _launch(x, filters, positions, ctx.length, gradient.contiguous()), None, None, None
        terms = x.new_empty((cdiv(len(x), TILING["RUN"]), *filters.shape), dtype=torch.float32)
        return _launch(x, filters, positions, ctx.length, gradient.contiguous(), terms), terms.sum(0), None, None


def _launch(
    x: Tensor, filters: Tensor, positions: Tensor, length: float | None, gradient: Tensor | None = None,
    terms: Tensor | None = None,
) -> Tensor:  # fmt: skip
    result, (tokens, heads, dim) = x.new_empty(x.shape), x.shape
    _convolve[cdiv(tokens, TILING["RUN"]), cdiv(heads, TILING["ROWS"])](
        x, x.stride(0), filters, positions, gradient, result, terms, tokens, length, *filters.shape,
        next_power_of_2(dim), **TILING,
    )  # fmt: skip
    return result


@triton.jit
def _aged(newest, rows, reach):
    """`rows` a token later, by age. Those from before the document's start are zero."""
    aged = (newest,)
    for age in tl.static_range(1, len(rows)):
        aged += (tl.where(reach >= age, rows[age - 1], 0.0),)
    return aged


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x, stride, filters, positions, gradient, result, terms, tokens, length, TAPS: tl.constexpr, HEADS: tl.constexpr,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The output or, given its gradient, that of `x` and each run's term of the filters'."""
    WIDTH: tl.constexpr = HEADS * DIM
    LAG: tl.constexpr = 0 if gradient is None else TAPS - 1  # a token's gradient is whole once its readers have passed
    head, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    channel, real, first = head * DIM + column, (head < HEADS) & (column < DIM), tl.program_id(0).to(tl.int64) * RUN
    taps, seen, sums = (), (), ()  # type: tuple, tuple, tuple
    for age in tl.static_range(TAPS):
        taps += (tl.load(filters + (TAPS - 1 - age) * WIDTH + channel, real, 0.0).to(tl.float32),)
        seen += (tl.load(x + (first - 1 - age) * stride + channel, real & (first > age), 0.0).to(tl.float32),)
        sums += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    owed = sums
    for turn in tl.range(tl.minimum(tokens - first, RUN).to(tl.int32) + LAG, num_stages=STAGES):
        token = first + turn
        inside, reach = real & (token < tokens), tl.load(positions + token, token < tokens, 0)
        seen = _aged(tl.load(x + token * stride + channel, inside, 0.0).to(tl.float32), seen, reach)
        total = seen[0] * taps[0]
        for age in tl.static_range(1, TAPS):
            total += seen[age] * taps[age]
        y = gated(total, 1.0)
        if length is not None:
            factor = tl.rsqrt(tl.sum(y * y, 1)[:, None] + EPS)
            y *= factor
        if gradient is None:
            tl.store(result + token * WIDTH + channel, y if length is None else y * length, real)
        else:
            dy = tl.load(gradient + token * WIDTH + channel, inside, 0.0).to(tl.float32)
            if length is not None:
                dy = (dy - y * tl.sum(dy * y, 1)[:, None]) * (factor * length)
            dy = gated_gradients(total, 1.0, dy)[0]
            now_owed, now_sums = (dy * taps[0],), ()  # type: tuple, tuple
            for age in tl.static_range(1, TAPS):
                now_owed += (tl.where(reach >= age, owed[age - 1] + dy * taps[age], owed[age - 1]),)
            for age in tl.static_range(TAPS):
                now_sums += (sums[age] + tl.where(turn < RUN, dy, 0.0) * seen[age],)
            owed, sums = now_owed, now_sums
            tl.store(result + (token - LAG) * WIDTH + channel, owed[LAG], real & (turn >= LAG))
    if terms is not None:
        for age in tl.static_range(TAPS):
            tl.store(terms + (first // RUN * TAPS + TAPS - 1 - age) * WIDTH + channel, sums[age], real)
