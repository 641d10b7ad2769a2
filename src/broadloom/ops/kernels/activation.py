"""Kernels of `ops.activation`."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.activation import Curve
from broadloom.ops.kernels.launch import cdiv, warps_for

TILE = 2048  # elements
SILU = tl.constexpr("silu")  # Triton 3.6 takes no bare text as a default


def swiglu_forward(gate_up: Tensor, curve: Curve = "silu") -> Tensor:
    result = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    _launch(gate_up, result, curve, backward=False)
    return result


def swiglu_backward(gate_up: Tensor, gradient: Tensor, curve: Curve = "silu") -> None:
    _launch(gate_up, gradient.contiguous(), curve, backward=True)


def _launch(gate_up: Tensor, narrow: Tensor, curve: Curve, backward: bool) -> None:
    tokens, width = narrow.shape
    columns = min(max(width & -width, 128), TILE)  # a power of two that divides the width wastes no threads
    rows = TILE // columns
    programs = cdiv(tokens, rows) * cdiv(width, columns)
    _swiglu[(programs,)](gate_up, narrow, tokens, curve, backward, width, rows, columns, num_warps=warps_for(TILE))


@triton.jit
def _sigmoid(x):
    """`tl.sigmoid`, and any division, spends several more instructions on ranges that can't occur here."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _steepened(gate, CURVE: tl.constexpr):
    """Both curves are `gate * sigmoid(of this)`."""
    if CURVE == "gelu":
        gate *= 1.5957691216057308 + 0.07135481627260025 * gate * gate
    return gate


@triton.jit
def gated(gate, up, CURVE: tl.constexpr = SILU):
    return gate * _sigmoid(_steepened(gate, CURVE)) * up


@triton.jit
def gated_gradients(gate, up, gradient, CURVE: tl.constexpr = SILU):
    sigmoid = _sigmoid(_steepened(gate, CURVE))
    curved = gate * sigmoid
    slope = curved
    if CURVE == "gelu":
        slope *= 1.5957691216057308 + 3 * 0.07135481627260025 * gate * gate
    return gradient * up * (sigmoid + slope * (1 - sigmoid)), gradient * curved


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up, narrow, tokens,
    CURVE: tl.constexpr, BACKWARD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`narrow` is the result, or in the backward pass its gradient."""
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    gates, narrow = gate_up + row * 2 * WIDTH + column, narrow + row * WIDTH + column
    gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + WIDTH, inside).to(tl.float32)
    if BACKWARD:
        gate_gradient, up_gradient = gated_gradients(gate, up, tl.load(narrow, inside).to(tl.float32), CURVE)
        tl.store(gates, gate_gradient, inside)
        tl.store(gates + WIDTH, up_gradient, inside)
    else:
        tl.store(narrow, gated(gate, up, CURVE), inside)
