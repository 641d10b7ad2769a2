"""How the loading warp hands tiles and steps to the workers, and the layouts of their registers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from broadloom.attention.kernels.tiles import Rows, View, Work, row_pointers

WORKERS = gl.constexpr(2)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)
WORKER_ROWS = gl.constexpr(64)
# For each thread. A program starts with three warpgroups of 168, which is all that a multiprocessor has.
WORKER_REGISTERS, LOADER_REGISTERS, STARTING_REGISTERS = gl.constexpr(240), gl.constexpr(24), 168


class Pipeline(NamedTuple):
    """A ring of slots in shared memory for the steps, and one more, the last, for the tile's own operands.

    The loader waits until a slot is `empty` and fills it. Each worker waits until it is `full`, and then releases it.
    """

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    turns: gl.shared_memory_descriptor
    item: gl.shared_memory_descriptor  # which item of the job the last slot holds
    own: gl.shared_memory_descriptor  # [operands * workers, worker rows, width]
    streamed: gl.shared_memory_descriptor  # [stages * 2, step, width]


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """Of the left operand of a product with this many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(columns), k_width=2)


@gluon.constexpr_function
def store_layout(width: int) -> gl.BlockedLayout:
    """16 bytes a thread, and each warp keeps the rows that it has in a product."""
    return gl.BlockedLayout([width // 16, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _scalar_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def make_pipeline(dtype: gl.constexpr, OPERANDS: gl.constexpr, S: gl.constexpr) -> Pipeline:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    full = gl.allocate_shared_memory(gl.int64, [S.stages + 1, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [S.stages + 1, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(S.stages + 1):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=WORKERS)
    turns = gl.allocate_shared_memory(gl.int64, [WORKERS, 1], mbarrier.MBarrierLayout())
    for worker in gl.static_range(WORKERS):
        mbarrier.init(turns.index(worker), count=1)
    fence_async_shared()
    return Pipeline(
        full,
        empty,
        turns,
        gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(dtype, [OPERANDS * WORKERS, WORKER_ROWS, S.width], SWIZZLED),
        gl.allocate_shared_memory(dtype, [S.stages * 2, S.step, S.width], SWIZZLED),
    )


class Cursor(NamedTuple):
    """A place in the ring. The phase flips with each lap."""

    slot: gl.tensor
    phase: gl.tensor


@gluon.jit
def first_cursor() -> Cursor:
    return Cursor(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(cursor: Cursor, S: gl.constexpr) -> Cursor:
    wraps = cursor.slot == S.stages - 1
    return Cursor(gl.where(wraps, 0, cursor.slot + 1), gl.where(wraps, cursor.phase ^ 1, cursor.phase))


@gluon.jit
def next_item(counter: gl.tensor) -> gl.tensor:
    """Each program starts on the item of its own number."""
    return gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")


@gluon.jit
def offer_item(pipeline: Pipeline, item: gl.tensor, phase: gl.tensor, BYTES: gl.constexpr, S: gl.constexpr) -> None:
    """The workers see the item once `BYTES` of its operands have arrived. An item past the job's end stops them."""
    mbarrier.wait(pipeline.empty.index(S.stages), phase ^ 1)
    pipeline.item.store(gl.full([1], item, gl.int32, _scalar_layout(1)))
    if BYTES == 0:
        mbarrier.arrive(pipeline.full.index(S.stages))
    else:
        mbarrier.expect(pipeline.full.index(S.stages), BYTES)


@gluon.jit
def take_item(pipeline: Pipeline, phase: gl.tensor, S: gl.constexpr) -> gl.tensor:
    mbarrier.wait(pipeline.full.index(S.stages), phase)
    return gl.max(pipeline.item.load(_scalar_layout(4)), 0)


@gluon.jit
def load_own(
    pipeline: Pipeline,
    source: View,
    index: gl.tensor,
    work: Work,
    head: gl.tensor,
    position: gl.tensor,
    S: gl.constexpr,
) -> None:
    origin = [work.batch, head, work.start + position, 0]
    tma.async_copy_global_to_shared(source, origin, pipeline.full.index(S.stages), pipeline.own.index(index))


@gluon.jit
def load_pair(
    pipeline: Pipeline,
    cursor: Cursor,
    First: View,
    Second: View,
    work: Work,
    head: gl.tensor,
    position: gl.tensor,
    EXTRA_BYTES: gl.constexpr,
    S: gl.constexpr,
) -> None:
    full, origin = pipeline.full.index(cursor.slot), [work.batch, head, work.start + position, 0]
    mbarrier.wait(pipeline.empty.index(cursor.slot), cursor.phase ^ 1)
    mbarrier.expect(full, 4 * S.step * S.width + EXTRA_BYTES)
    tma.async_copy_global_to_shared(First, origin, full, pipeline.streamed.index(2 * cursor.slot))
    tma.async_copy_global_to_shared(Second, origin, full, pipeline.streamed.index(2 * cursor.slot + 1))


@gluon.jit
def take_pair(pipeline: Pipeline, cursor: Cursor) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    mbarrier.wait(pipeline.full.index(cursor.slot), cursor.phase)
    return pipeline.streamed.index(2 * cursor.slot), pipeline.streamed.index(2 * cursor.slot + 1)


@gluon.jit
def take_turn(pipeline: Pipeline, worker: gl.constexpr, cursor: Cursor, S: gl.constexpr) -> None:
    """Once a step. Left alone, the workers can fall into step, and wait for the tensor cores at the same time."""
    if S.ordered:
        steps_taken = cursor.phase * S.stages + cursor.slot
        mbarrier.wait(pipeline.turns.index(worker), (steps_taken + 1 - worker) & 1)


@gluon.jit
def pass_turn(pipeline: Pipeline, worker: gl.constexpr, S: gl.constexpr) -> None:
    if S.ordered:
        mbarrier.arrive(pipeline.turns.index(1 - worker))


@gluon.jit
def release(pipeline: Pipeline, slot: gl.tensor) -> None:
    mbarrier.arrive(pipeline.empty.index(slot))


@gluon.jit
def own_operand(pipeline: Pipeline, index: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    """In registers it spares shared memory's bandwidth, and its slot can take the next tile at once."""
    return pipeline.own.index(index).load(operand_layout(S.step)) if S.resident else pipeline.own.index(index)


@gluon.jit
def start_scores(own: gl.tensor, streamed: gl.shared_memory_descriptor, S: gl.constexpr) -> gl.tensor:
    """Starts `own @ streamed.T`."""
    unused = gl.full([WORKER_ROWS, S.step], 0.0, gl.float32, product_layout(S.step))
    return warpgroup_mma(own, streamed.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def as_operand(values: gl.tensor, dtype: gl.constexpr, S: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values.to(dtype), operand_layout(S.width))


@gluon.jit
def row_range(worker: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return worker * WORKER_ROWS + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, layout))


@gluon.jit
def store_product(view: View, rows: Rows, values: gl.tensor, S: gl.constexpr) -> None:
    """The rows must be in `store_layout`."""
    pointers, mask = row_pointers(view, rows, gl.arange(0, S.width, gl.SliceLayout(0, store_layout(S.width))), S)
    gl.store(pointers, gl.convert_layout(values.to(view.pointer.dtype.element_ty), store_layout(S.width)), mask=mask)
