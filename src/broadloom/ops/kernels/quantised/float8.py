"""Kernels of `ops.quantised.float8`. One kernel makes a tensor, measures it, casts it and transposes it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.activation import Curve
from broadloom.ops.kernels.activation import gated, gated_gradients
from broadloom.ops.kernels.launch import cdiv, multiprocessors
from broadloom.ops.quantised import float8
from broadloom.ops.quantised.float8 import GRADIENTS, MULTIPLE, VALUES, Format, Narrowed, ScaleGuess

COPY, SWIGLU, SWIGLU_BACKWARD = (tl.constexpr(kind) for kind in range(3))
LEAST_EXPONENT = tl.constexpr(float8.LEAST_EXPONENT)

# A tile's rows and columns, a program's warps, and programs a multiprocessor. The fastest on an H100.
TILES = {COPY: (128, 64, 4, 4), SWIGLU: (16, 256, 4, 6), SWIGLU_BACKWARD: (128, 64, 16, 1)}
TRANSPOSE_TILE = 128
FLAT_TILE = 4096


def narrow(x: Tensor, form: Format, guess: ScaleGuess, rows: bool, columns: bool) -> Narrowed:
    narrowed = empty_narrowed(x, x.shape[1], form, rows, columns)
    launch_narrow(COPY, x.contiguous(), x.shape[1], narrowed, form, guess.renew(x.device))
    return narrowed


def narrow_swiglu(gate_up: Tensor, guess: ScaleGuess, curve: Curve = "silu") -> Narrowed:
    width = gate_up.shape[1] // 2
    narrowed = empty_narrowed(gate_up, width, VALUES, rows=True, columns=False)
    launch_narrow(SWIGLU, gate_up, width, narrowed, VALUES, guess.renew(gate_up.device), curve)
    return narrowed


def narrow_swiglu_backward(
    gate_up: Tensor, gradient: Tensor, result_scale: Tensor, guess: ScaleGuess, curve: Curve = "silu"
) -> tuple[Narrowed, Narrowed]:
    width = gradient.shape[1]
    narrowed = empty_narrowed(gate_up, 2 * width, GRADIENTS, rows=True, columns=True)
    result = empty_narrowed(gate_up, width, VALUES, rows=False, columns=True)._replace(scale=result_scale)
    backward = gradient, result.columns, result_scale
    launch_narrow(SWIGLU_BACKWARD, gate_up, width, narrowed, GRADIENTS, guess.renew(gate_up.device), curve, backward)
    return narrowed, result


def narrow_into(flat: Tensor, scale: Tensor, target: Tensor) -> None:
    _narrow_flat[(cdiv(len(flat), FLAT_TILE),)](flat, scale, target, len(flat), FLAT_TILE, num_warps=8)


def transposed(matrix: Tensor) -> Tensor:
    *stack, height, width = matrix.shape
    result = matrix.new_empty((*stack, width, height))
    grid = (cdiv(width, TRANSPOSE_TILE), cdiv(height, TRANSPOSE_TILE), *stack)
    _transpose[grid](matrix.view(torch.uint8), result.view(torch.uint8), height, width, TRANSPOSE_TILE, num_warps=8)
    return result


def padded_tokens(tokens: int) -> int:
    return cdiv(tokens, MULTIPLE) * MULTIPLE


def empty_narrowed(like: Tensor, width: int, form: Format, rows: bool, columns: bool) -> Narrowed:
    return Narrowed(
        like.new_empty((len(like), width), dtype=form.dtype) if rows else None,
        like.new_empty((width, padded_tokens(len(like))), dtype=form.dtype) if columns else None,
        like.new_empty((), dtype=torch.float32),
    )


def launch_narrow(
    kind: tl.constexpr,
    source: Tensor,
    width: int,
    narrowed: Narrowed,
    form: Format,
    sizes: tuple[Tensor, Tensor],
    curve: Curve = "silu",
    backward: tuple[Tensor | None, ...] = (None, None, None),
    launches: Sequence[int] = (0, 1),
) -> None:
    """`sizes` are those of `ScaleGuess.renew`. The second launch ends at once if the first one's scale was right."""
    tokens, (rows, columns, warps, resident) = len(source), TILES[kind]
    programs = min(cdiv(tokens, rows) * cdiv(width, columns), resident * multiprocessors(source.device))
    for again in launches:
        _narrow[(programs,)](
            source, *narrowed, *backward, *sizes, tokens, padded_tokens(tokens), again,
            kind, curve, form.top, form.rung, width, rows, columns, num_warps=warps,
        )  # fmt: skip


@triton.jit
def _exponent(largest, TOP: tl.constexpr, RUNG: tl.constexpr):
    """Of the scale, as in `scale_for`. The offset keeps the division away from negative numbers."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 126, LEAST_EXPONENT)
    return (exponent + 65 * RUNG - 1) // RUNG * RUNG - 64 * RUNG - TOP


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def scale_factor(guessed, largest, scale, again, TOP: tl.constexpr, RUNG: tl.constexpr):
    """What to multiply values by, and whether this launch has any work. The second launch stores the scale."""
    guess, found = _exponent(tl.load(guessed), TOP, RUNG), tl.load(largest)
    right = _exponent(found, TOP, RUNG)
    finite = tl.where(found < float("inf"), _power_of_two(right), float("nan"))
    tl.store(scale, finite, (again == 1) & (tl.program_id(0) == 0))
    return _power_of_two(-tl.where(again == 1, right, guess)), (again == 0) | (right != guess)


@triton.jit
def store_narrowed(values, factor, rows, columns, tile, offset, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Write a tile in either layout or both, `offset` channels further on.

    Each layout has a cast of its own. Where one cast's bytes are both packed and transposed, ptxas 12.8 miscompiles it.
    The values must be bf16 on a GPU, so that they are transposed before they are cast.
    """
    token, channel, tokens, padded = tile
    if rows is not None:
        place = token[:, None].to(tl.int64) * STRIDE + offset + channel[None, :]
        narrowed = (values.to(tl.float32) * factor).to(rows.dtype.element_ty)
        tl.store(rows + place, narrowed, (token[:, None] < tokens) & (channel[None, :] < WIDTH))
    if columns is not None:
        place = (offset + channel[:, None]).to(tl.int64) * padded + token[None, :]
        narrowed = (values.T.to(tl.float32) * factor).to(columns.dtype.element_ty)
        tl.store(columns + place, narrowed, (token[None, :] < padded) & (channel[:, None] < WIDTH))


@triton.jit(do_not_specialize=["tokens", "again"])
def _narrow(
    source, rows, columns, scale, gradient, result_columns, result_scale, guessed, largest, tokens, padded, again,
    KIND: tl.constexpr, CURVE: tl.constexpr, TOP: tl.constexpr, RUNG: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    factor, needed = scale_factor(guessed, largest, scale, again, TOP, RUNG)
    if not needed:
        return
    seen = tl.zeros((ROWS, COLUMNS // 16), tl.float32)
    dtype: tl.constexpr = source.dtype.element_ty
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for index in range(tl.program_id(0), tl.cdiv(tokens, ROWS) * across, tl.num_programs(0)):
        token, channel = index // across * ROWS + tl.arange(0, ROWS), index % across * COLUMNS + tl.arange(0, COLUMNS)
        tile, inside = (token, channel, tokens, padded), (token[:, None] < tokens) & (channel[None, :] < WIDTH)
        start = token[:, None].to(tl.int64) * WIDTH
        if KIND == COPY:
            values = tl.load(source + start + channel[None, :], inside, 0.0)
        else:
            gates = source + 2 * start + channel[None, :]
            gate, up = tl.load(gates, inside, 0.0).to(tl.float32), tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
            values = gated(gate, up, CURVE).to(dtype)
        if KIND == SWIGLU_BACKWARD:
            incoming = tl.load(gradient + start + channel[None, :], inside, 0.0).to(tl.float32)
            store_narrowed(values, 1 / tl.load(result_scale), None, result_columns, tile, 0, WIDTH, WIDTH)
            first, second = gated_gradients(gate, up, incoming, CURVE)
            first, second = first.to(dtype), second.to(dtype)
            store_narrowed(first, factor, rows, columns, tile, 0, 2 * WIDTH, WIDTH)
            store_narrowed(second, factor, rows, columns, tile, WIDTH, 2 * WIDTH, WIDTH)
            sizes = tl.maximum(tl.abs(first.to(tl.float32)), tl.abs(second.to(tl.float32)))
        else:
            store_narrowed(values, factor, rows, columns, tile, 0, WIDTH, WIDTH)
            sizes = tl.abs(values.to(tl.float32))
        seen = tl.maximum(seen, tl.max(sizes.reshape(ROWS, COLUMNS // 16, 16), 2))
    if again == 0:
        tl.atomic_max(largest, tl.max(seen), sem="relaxed")


@triton.jit
def _narrow_flat(flat, scale, target, size, TILE: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    values = tl.load(flat + place, place < size).to(tl.float32) * (1 / tl.load(scale))
    tl.store(target + place, values.to(target.dtype.element_ty), place < size)


@triton.jit
def _transpose(matrix, result, height, width, TILE: tl.constexpr):
    row = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside, first = (row < height) & (column < width), tl.program_id(2).to(tl.int64) * height * width
    tl.store(result + first + column * height + row, tl.load(matrix + first + row * width + column, inside), inside)
