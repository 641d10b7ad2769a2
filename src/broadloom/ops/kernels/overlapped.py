"""The down product's input gradient on Hopper, with SwiGLU's backward pass in warps of its own.

One warp loads operands, two warpgroups multiply them, and a third finishes the tile before, so the tensor cores never
wait for `gate_up` to cross memory. It is in Gluon, Triton's lower-level dialect, which the interpreter can't run.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from broadloom.ops.kernels.activation import gated_gradients
from broadloom.ops.kernels.feed_forward import tile_place
from broadloom.ops.kernels.launch import multiprocessors

# A tile is two by two pieces of this size. Each multiplying warpgroup takes a row of them.
ROWS, COLUMNS, STEP = gl.constexpr(64), gl.constexpr(128), gl.constexpr(64)
STAGES, GROUP = gl.constexpr(3), gl.constexpr(16)
UPPER, LOWER = gl.constexpr(0), gl.constexpr(1)
_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
_synchronise = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


class Ring(NamedTuple):
    """A producer waits until a slot is `empty` and fills it. A consumer waits until it is `full` and releases it."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


def product_then_swiglu_backward(gradient: Tensor, down: Tensor, gate_up: Tensor) -> None:
    _overlapped_swiglu_backward[(multiprocessors(down.device),)](
        TensorDescriptor.from_tensor(gradient.contiguous(), [ROWS.value, STEP.value], _SWIZZLED),
        TensorDescriptor.from_tensor(down, [STEP.value, 2 * COLUMNS.value], _SWIZZLED),
        gate_up, len(gradient), down.shape[1], len(down), num_warps=4, maxnreg=128,
    )  # fmt: skip


@gluon.jit
def _ring(SLOTS: gl.constexpr, CONSUMERS: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=CONSUMERS)
    return Ring(full, empty)


@gluon.jit
def _tiles(tokens, WIDTH: gl.constexpr):
    """How many there are down and across."""
    return gl.cdiv(tokens, 2 * ROWS), gl.cdiv(WIDTH, 2 * COLUMNS)


@gluon.jit
def _advance(slot, phase):
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _load(left, right, lefts, rights, operands, tokens, WIDTH: gl.constexpr, DEPTH: gl.constexpr):
    down, across = _tiles(tokens, WIDTH)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = tile_place(tile, down, across, GROUP)
        for start in range(0, DEPTH, STEP):
            full = operands.full.index(slot)
            mbarrier.wait(operands.empty.index(slot), phase ^ 1)
            mbarrier.expect(full, 2 * left.block_type.nbytes + right.block_type.nbytes)
            tma.async_copy_global_to_shared(right, [start, column * 2 * COLUMNS], full, rights.index(slot))
            for half in gl.static_range(2):
                top = (2 * row + half) * ROWS
                tma.async_copy_global_to_shared(left, [top, start], full, lefts.index(2 * slot + half))
            slot, phase = _advance(slot, phase)


@gluon.jit
def _multiply(
    lefts, rights, operands, pieces, products, tokens, HALF: gl.constexpr, WIDTH: gl.constexpr, DEPTH: gl.constexpr
):
    # With 16 warps in a program, one instruction may name at most 128 registers, so it is a piece wide.
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, COLUMNS, 16])
    down, across = _tiles(tokens, WIDTH)
    slot, phase, lap = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    for _tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        total = gl.full([ROWS, 2 * COLUMNS], 0.0, gl.float32, LAYOUT)
        for _start in range(0, DEPTH, STEP):
            mbarrier.wait(operands.full.index(slot), phase)
            pending = hopper.warpgroup_mma(lefts.index(2 * slot + HALF), rights.index(slot), total, is_async=True)
            total = hopper.warpgroup_mma_wait(0, deps=[pending])
            mbarrier.arrive(operands.empty.index(slot))
            slot, phase = _advance(slot, phase)
        first, second = gl.split(total.to(gl.bfloat16).reshape(ROWS, 2, COLUMNS).permute(0, 2, 1))
        mbarrier.wait(products.empty.index(HALF), lap ^ 1)
        pieces.index(2 * HALF).store(first)
        pieces.index(2 * HALF + 1).store(second)
        _synchronise()  # one thread arrives for all
        mbarrier.arrive(products.full.index(HALF))
        lap ^= 1


@gluon.jit
def _finish(pieces, products, gate_up, tokens, WIDTH: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    token = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    channel = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    down, across = _tiles(tokens, WIDTH)
    lap = gl.to_tensor(0)
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = tile_place(tile, down, across, GROUP)
        for half in range(2):
            top = (2 * row + half) * ROWS
            for side in range(2):
                corner = gate_up + (top.to(gl.int64) * 2 * WIDTH + (2 * column + side) * COLUMNS)
                gates, inside = corner + (token * 2 * WIDTH + channel), token < tokens - top
                gate = gl.load(gates, inside, 0.0, eviction_policy="evict_first")
                up = gl.load(gates + WIDTH, inside, 0.0, eviction_policy="evict_first")
                mbarrier.wait(products.full.index(half), lap)
                incoming = pieces.index(2 * half + side).load(LAYOUT).to(gl.float32)
                gate_gradient, up_gradient = gated_gradients(gate.to(gl.float32), up.to(gl.float32), incoming)
                gl.store(gates, gate_gradient, inside)
                gl.store(gates + WIDTH, up_gradient, inside)
            _synchronise()
            mbarrier.arrive(products.empty.index(half))
        lap ^= 1


@gluon.jit(do_not_specialize=["tokens"])
def _overlapped_swiglu_backward(left, right, gate_up, tokens, WIDTH: gl.constexpr, DEPTH: gl.constexpr):
    lefts = gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, ROWS, STEP], left.layout)
    rights = gl.allocate_shared_memory(gl.bfloat16, [STAGES, STEP, 2 * COLUMNS], right.layout)
    pieces = gl.allocate_shared_memory(gl.bfloat16, [4, ROWS, COLUMNS], left.layout)
    operands, products = _ring(STAGES, 2), _ring(2, 1)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_finish, (pieces, products, gate_up, tokens, WIDTH)),
            (_multiply, (lefts, rights, operands, pieces, products, tokens, UPPER, WIDTH, DEPTH)),
            (_multiply, (lefts, rights, operands, pieces, products, tokens, LOWER, WIDTH, DEPTH)),
            (_load, (left, right, lefts, rights, operands, tokens, WIDTH, DEPTH)),
        ],
        worker_num_warps=[4, 4, 1],
        worker_num_regs=[160, 160, 40],
    )
