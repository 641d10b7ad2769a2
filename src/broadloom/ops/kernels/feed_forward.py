"""Kernels of `ops.feed_forward`: persistent products for Hopper, with SwiGLU as their epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.activation import Curve, swiglu_backward, swiglu_forward
from broadloom.ops.kernels import few_rows
from broadloom.ops.kernels.activation import gated, gated_gradients
from broadloom.ops.kernels.launch import multiprocessors
from broadloom.ops.kernels.tiling import COLUMNS, HALF, ROWS, STEP, halves, pays, tile_place, tiled


def product_then_swiglu(x: Tensor, up: Tensor, curve: Curve) -> tuple[Tensor, Tensor]:
    (tokens, depth), width = x.shape, len(up) // 2
    if few_rows.suits(x, up):
        return few_rows.product_then_swiglu(x, up, curve)
    if not _pays(x, width):
        gate_up = x @ up.T
        return gate_up, swiglu_forward(gate_up, curve)
    gate_up, result = x.new_empty((tokens, 2 * width)), x.new_empty((tokens, width))
    _product_then_swiglu[(multiprocessors(x.device),)](
        tiled(x.contiguous(), ROWS, STEP), tiled(up.view(2, width, depth), 2, HALF, STEP),
        tiled(gate_up, ROWS, HALF), tiled(result, ROWS, HALF), tokens, width, depth, curve, num_warps=8, num_stages=4,
    )  # fmt: skip
    return gate_up, result


def product_then_swiglu_backward(gradient: Tensor, down: Tensor, gate_up: Tensor, curve: Curve) -> None:
    if not _pays(gradient, down.shape[1]):
        return swiglu_backward(gate_up, gradient @ down, curve)
    _product_then_swiglu_backward[(multiprocessors(down.device),)](
        tiled(gradient.contiguous(), ROWS, STEP), tiled(down, STEP, COLUMNS), gate_up,
        len(gradient), down.shape[1], len(down), curve, num_warps=8, num_stages=4,
    )  # fmt: skip
    return None


def _pays(x: Tensor, width: int) -> bool:
    return width % COLUMNS.value == 0 and pays(x, width)


@triton.jit(do_not_specialize=["tokens"])
def _product_then_swiglu(x, up, gate_up, result, tokens, WIDTH: tl.constexpr, DEPTH: tl.constexpr, CURVE: tl.constexpr):
    """A tile is half gate and half up."""
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(WIDTH, HALF)
    # The epilogue counts tiles for itself, which lets the next tile's loads start during it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = tile_place(tile, down, across, 16)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(DEPTH, STEP)):
            weights = up.load([0, column * HALF, step * STEP]).reshape(COLUMNS, STEP)
            total = tl.dot(x.load([row * ROWS, step * STEP]), weights.T, total)
        finished += tl.num_programs(0)
        row, column = tile_place(finished, down, across, 16)
        gate, linear = halves(total.to(x.dtype))
        gate_up.store([row * ROWS, column * HALF], gate)
        gate_up.store([row * ROWS, WIDTH + column * HALF], linear)
        result.store([row * ROWS, column * HALF], gated(gate.to(tl.float32), linear.to(tl.float32), CURVE).to(x.dtype))


@triton.jit
def _replace_with_gradients(gates, inside, incoming, WIDTH: tl.constexpr, CURVE: tl.constexpr):
    gate = tl.load(gates, eviction_policy="evict_first").to(tl.float32)
    linear = tl.load(gates + WIDTH, eviction_policy="evict_first").to(tl.float32)
    gate_gradient, linear_gradient = gated_gradients(gate, linear, incoming.to(tl.float32), CURVE)
    tl.store(gates, gate_gradient, inside)
    tl.store(gates + WIDTH, linear_gradient, inside)


@triton.jit(do_not_specialize=["tokens"])
def _product_then_swiglu_backward(
    gradient, weights, gate_up, tokens, WIDTH: tl.constexpr, DEPTH: tl.constexpr, CURVE: tl.constexpr
):
    down, across = tl.cdiv(tokens, ROWS), tl.cdiv(WIDTH, COLUMNS)
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = tile_place(tile, down, across, 8)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(DEPTH, STEP)):
            left = gradient.load([row * ROWS, step * STEP])
            total = tl.dot(left, weights.load([step * STEP, column * COLUMNS]), total)
        finished += tl.num_programs(0)
        row, column = tile_place(finished, down, across, 8)
        corner, token = gate_up + row.to(tl.int64) * ROWS * 2 * WIDTH + column * COLUMNS, tl.arange(0, ROWS)[:, None]
        last = tokens - 1 - row * ROWS  # rows past it read it again, as masked loads would spill registers
        parts = halves(total.to(gradient.dtype))
        if CURVE == "gelu":  # with more at once, its longer epilogue would spill registers
            parts = halves(parts[0]) + halves(parts[1])
        PART: tl.constexpr = COLUMNS // len(parts)
        gates, inside = corner + (tl.minimum(token, last) * 2 * WIDTH + tl.arange(0, PART)[None, :]), token <= last
        for part in tl.static_range(len(parts)):
            _replace_with_gradients(gates + part * PART, inside, parts[part], WIDTH, CURVE)
