"""A persistent product whose epilogue runs beside the next tile's sum, where one in plain Triton would hold it up.

A program has three warpgroups. Two workers each sum half of a tile's rows, and leave the result in shared memory, in
bf16 and cut into pieces. The third finishes those pieces. A fourth, only to load, would leave too few registers for
the workers' products, so the second worker does that too.
"""

from functools import cache
from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from broadloom.ops.kernels.hopper.instructions import SWIZZLED, barriers, retire
from broadloom.ops.kernels.launch import cdiv, multiprocessors
from broadloom.ops.kernels.tiling import COLUMNS, ROWS, halves, tile_place

WORKERS, WORKER_ROWS = gl.constexpr(2), gl.constexpr(64)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)
STAGES, STEP_BYTES = gl.constexpr(3), gl.constexpr(128)
WORKER_REGISTERS = gl.constexpr(160)  # which leaves the third warpgroup 184
OPTIONS = {"num_warps": 4, "maxnreg": 168}


class Tiles(NamedTuple):
    down: gl.tensor
    across: gl.tensor


class Ring(NamedTuple):
    """Slots for the steps of the sum. The first worker says when it is `done` with one, and the second refills it."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    done: gl.shared_memory_descriptor


class Handover(NamedTuple):
    """Each worker's pieces are `ready` once it has written them, and `free` once they have been finished."""

    pieces: gl.shared_memory_descriptor  # [workers * pieces, worker rows, piece columns]
    ready: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


def described(tensor: Tensor, *block: int) -> TensorDescriptor:
    sides = [int(side) for side in block]
    return TensorDescriptor.from_tensor(tensor, sides, _layout(tensor.element_size(), sides[-1], len(sides)))


@cache
def _layout(element: int, width: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(width * element, STEP_BYTES.value), 8 * element, rank=rank)


def grid(x: Tensor, columns: int) -> tuple[int]:
    """No program may be without a tile."""
    return (min(multiprocessors(x.device), cdiv(len(x), ROWS.value) * (columns // COLUMNS.value)),)


@gluon.jit
def run(x, matrix, scale, tiles, finish: gl.constexpr, arguments, DEPTH: gl.constexpr, PIECE: gl.constexpr):
    """`x @ matrix.T * scale`, whose pieces go to `finish(handover, tiles, *arguments)`. The sum takes 3 steps or more.

    Where `matrix` is [2, width, depth], a tile has half of its columns from each. In bf16 it may also be
    [depth, width], as its descriptor's block shows.
    """
    right = gl.allocate_shared_memory(matrix.dtype, _staged(matrix.block_type.shape), matrix.layout)
    left = gl.allocate_shared_memory(x.dtype, _staged(x.block_type.shape), x.layout)
    pieces = gl.allocate_shared_memory(gl.bfloat16, [WORKERS * COLUMNS // PIECE, WORKER_ROWS, PIECE], SWIZZLED)
    ring = Ring(left, right, barriers(STAGES, 1), barriers(STAGES, 1))
    handover = Handover(pieces, barriers(WORKERS, 1), barriers(WORKERS, 1))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_finisher, (finish, handover, tiles, arguments)),
            (_worker, (x, matrix, scale, ring, handover, tiles, DEPTH, FIRST)),
            (_worker, (x, matrix, scale, ring, handover, tiles, DEPTH, SECOND)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[WORKER_REGISTERS, WORKER_REGISTERS],
    )
    retire((ring.full, ring.done, handover.ready, handover.free))


@gluon.jit
def own_tiles(tiles):
    return tl.cdiv(tiles.down * tiles.across - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def place(tiles, turn):
    """The row and column of this program's tile at that turn. Past the end, it is the product's last tile."""
    tile = gl.minimum(gl.program_id(0) + turn * gl.num_programs(0), tiles.down * tiles.across - 1)
    return tile_place(tile, tiles.down, tiles.across, 16)


@gluon.constexpr_function
def _staged(block):
    return [STAGES.value, *block]


@gluon.jit
def _finisher(finish: gl.constexpr, handover, tiles, arguments):
    finish(handover, tiles, *arguments)


@gluon.jit
def _fill(x, matrix, ring, slot, row, column, step, wanted):
    full, start = ring.full.index(slot), step * x.block_type.shape[1]
    mbarrier.expect(full, (ROWS + COLUMNS) * STEP_BYTES, wanted)
    tma.async_copy_global_to_shared(x, [row * ROWS, start], full, ring.left.index(slot), pred=wanted)
    if len(matrix.block_type.shape) == 3:
        at = 0, column * (COLUMNS // 2), start
    else:
        at = (column * COLUMNS, start) if matrix.block_type.shape[0] == COLUMNS else (start, column * COLUMNS)
    tma.async_copy_global_to_shared(matrix, at, full, ring.right.index(slot), pred=wanted)


@gluon.jit
def _worker(x, matrix, scale, ring, handover, tiles, DEPTH: gl.constexpr, WORKER: gl.constexpr):
    """It waits for each step's product, and the other worker's keeps the tensor cores busy meanwhile."""
    STEP: gl.constexpr = x.block_type.shape[1]
    STEPS: gl.constexpr = (DEPTH + STEP - 1) // STEP
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, STEP // 4])
    total, slot, phase, turns = gl.full([WORKER_ROWS, COLUMNS], 0.0, gl.float32, LAYOUT), 0, 0, own_tiles(tiles)
    row, column = place(tiles, 0)
    if WORKER == SECOND:
        for early in gl.static_range(STAGES):
            _fill(x, matrix, ring, early, row, column, early, True)
    for turn in range(turns):
        next_row, next_column = place(tiles, turn + 1)
        for step in range(STEPS):
            mbarrier.wait(ring.full.index(slot), phase)
            left, right = ring.left.index(slot).slice(WORKER * WORKER_ROWS, WORKER_ROWS), ring.right.index(slot)
            if len(right.shape) == 3:
                right = right.reshape([COLUMNS, STEP])
            if right.shape[0] == COLUMNS:
                right = right.permute((1, 0))
            total = hopper.warpgroup_mma(left, right, total, use_acc=step > 0, is_async=True)
            total = hopper.warpgroup_mma_wait(0, deps=[total])
            if WORKER == FIRST:
                mbarrier.arrive(ring.done.index(slot))
            else:
                mbarrier.wait(ring.done.index(slot), phase)
                same = step + STAGES < STEPS
                at = gl.where(same, row, next_row), gl.where(same, column, next_column)
                ahead = gl.where(same, step + STAGES, step + STAGES - STEPS)
                _fill(x, matrix, ring, slot, *at, ahead, same | (turn + 1 < turns))
            wraps = slot == STAGES - 1
            slot, phase = gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)
        row, column = next_row, next_column
        mbarrier.wait(handover.free.index(WORKER), (turn + 1) % 2)
        pieces = halves((total * scale).to(gl.bfloat16))
        if handover.pieces.shape[2] < COLUMNS // 2:
            pieces = halves(pieces[0]) + halves(pieces[1])
        for piece in gl.static_range(len(pieces)):
            handover.pieces.index(WORKER * len(pieces) + piece).store(pieces[piece])
        hopper.fence_async_shared()
        mbarrier.arrive(handover.ready.index(WORKER))
