"""Kernel of `ops.recurrent.gated_norm`. A program takes some tokens of one head."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.activation import gated, gated_gradients
from broadloom.ops.kernels.launch import cdiv, next_power_of_2, warps_for, with_whole_heads

ROWS = 32


def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _GatedNorm.apply(x.contiguous(), with_whole_heads(gate), gain, eps)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
        output, ctx.eps = torch.empty_like(x), eps
        _launch(x, gate, gain, eps, None, output, None, None)
        ctx.save_for_backward(x, gate, gain)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, gain = ctx.saved_tensors
        x_gradient, gate_gradient = torch.empty_like(x), torch.empty_like(x)
        terms = x.new_empty((cdiv(len(x), ROWS), *x.shape[1:]), dtype=torch.float32)
        _launch(x, gate, gain, ctx.eps, gradient.contiguous(), x_gradient, gate_gradient, terms)
        return x_gradient, gate_gradient, terms.sum(0).sum(0), None


def _launch(x: Tensor, gate: Tensor, gain: Tensor, eps: float, *others: Tensor | None) -> None:
    (tokens, heads, dim), columns = x.shape, next_power_of_2(x.shape[2])
    _gated_norm[cdiv(tokens, ROWS), heads](
        x, gate, gate.stride(0), gain, *others, tokens, eps, heads, dim, ROWS, columns,
        num_warps=warps_for(ROWS * columns),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    X, gates, gate_stride, gains, gradient, result, gate_gradient, terms, tokens, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`result` is the output or, given its gradient, that of x."""
    token, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    channel, inside = tl.program_id(1) * DIM + column, (token < tokens) & (column < DIM)
    place = token * HEADS * DIM + channel
    x = tl.load(X + place, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + token * gate_stride + channel, inside, 0.0).to(tl.float32)
    gain = tl.load(gains + column, column < DIM, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
    x *= factor
    if gradient is None:
        tl.store(result + place, gated(gate, x * gain), inside)
    else:
        d_gate, dy = gated_gradients(gate, x * gain, tl.load(gradient + place, inside, 0.0).to(tl.float32))
        tl.store(gate_gradient + place, d_gate, inside)
        tl.store(
            terms + tl.program_id(0).to(tl.int64) * HEADS * DIM + channel, tl.sum(dy * x, 0)[None, :], column < DIM
        )
        dy *= gain
        tl.store(result + place, (dy - x * (tl.sum(dy * x, 1)[:, None] / DIM)) * factor, inside)
