"""All three gradients from one walk by keys, in five products where two passes take seven. For dense heads of 64.

The workers pool their gradients of the scores in shared memory, and each multiplies half of the step's by the whole
tile's keys. That gives it a piece of the gradient of q, for `sums`.

With heads of 128 this gains 2% on rows of 4096 and loses up to 10% on short documents. Under stripes, the remote keys
would have to leave out their local readers, and adding the two results rounds twice.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from broadloom.attention.kernels.hopper import pipeline as pipe
from broadloom.attention.kernels.hopper import products
from broadloom.attention.kernels.hopper.by_keys import has_steps, load_tile, make_ring, store_gradients
from broadloom.attention.kernels.hopper.pipeline import FIRST, SECOND, WORKER_ROWS, WORKERS, Cursor, Pipeline
from broadloom.attention.kernels.hopper.products import operand_layout, product_layout, shuffled_layout
from broadloom.attention.kernels.hopper.sums import SIDE, add_tile, hand_on, make_sums
from broadloom.attention.kernels.tiles import LOG2_E, Job, Statistics, View, Work, open_job
from broadloom.attention.kernels.walks import Span, first_query, hide_queries, query_walk, readers


class Pool(NamedTuple):
    """The gradients of the scores. Even and odd turns each have a barrier, and a buffer for each worker."""

    buffers: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor


@gluon.jit
def _start_piece(pipeline: Pipeline, cursor: Cursor, pool: Pool, worker: gl.constexpr) -> gl.tensor:
    """The worker's own keys go first, while the other may still be filling its buffer."""
    piece, parity = products.zeros(SIDE), cursor.turns & 1
    for other in gl.static_range(WORKERS):
        if other:
            mbarrier.wait(pool.filled.index(parity), (cursor.turns >> 1) & 1)
        grad_scores = pool.buffers.index(parity * WORKERS + (worker ^ other))
        # The shift adds a zero that the compiler can't see. It would hold the parts of a fixed address in registers.
        k = pipeline.own.index((worker ^ other) + (cursor.turns >> 31))
        grad_scores = grad_scores.slice(worker * SIDE, SIDE, dim=1)
        piece = warpgroup_mma(grad_scores.permute((1, 0)), k, piece, use_acc=other > 0, is_async=True)
    return piece


@gluon.jit
def _work_tile(
    pipeline: Pipeline, cursor: Cursor, job: Job, work: Work, outputs: gl.tuple, worker: gl.constexpr, S: gl.constexpr
) -> Cursor:
    """A step goes in two halves. That leaves registers for k and v, and to start each product as early as it can."""
    gradients, ring, pool, sums = outputs
    walk = query_walk(job, work, S)
    first = readers(job, work, walk.stripes, worker * WORKER_ROWS, S)
    last = readers(job, work, walk.stripes, (worker + 1) * WORKER_ROWS - 1, S)
    grad_k, grad_v = products.zeros(S.width), products.zeros(S.width)
    by_row = readers(job, work, walk.stripes, products.row_range(worker, product_layout(SIDE)), S)
    columns = products.column_range(SIDE)
    k = pipeline.own.index(worker).load(operand_layout(SIDE))
    v = pipeline.own.index(WORKERS + worker).load(operand_layout(SIDE))
    for turn in range(walk.turns):
        query, head = first_query(job, work, walk, turn, S)
        queries, grad_outs = pipe.take_pair(pipeline, cursor)
        for half in gl.static_range(2):
            q, grad_out = queries.slice(half * SIDE, SIDE), grad_outs.slice(half * SIDE, SIDE)
            pending, pending_grad = products.start_scores(k, q), products.start_scores(v, grad_out)
            log_total = ring.index(2 * cursor.slot).slice(half * SIDE, SIDE).load(columns.type.layout)
            if half == 0:
                scores = warpgroup_mma_wait(1, deps=[pending])
            else:
                earlier = [pending, pending_v, pending_k, for_v, for_k]  # type: ignore[has-type]  # noqa: F821
                scores, grad_v, grad_k, for_v, for_k = warpgroup_mma_wait(1, deps=earlier)
            scores = hide_queries(scores, columns, query + half * SIDE, by_row, Span(last.start, first.stop), S)
            weights = gl.exp2(scores * (job.scale * LOG2_E) - log_total[None, :])
            for_v = products.as_operand(weights, q.dtype, S)
            pending_v = warpgroup_mma(for_v, grad_out, grad_v, is_async=True)
            delta = ring.index(2 * cursor.slot + 1).slice(half * SIDE, SIDE).load(columns.type.layout)
            grad_weights, weights = warpgroup_mma_wait(1, deps=[pending_grad, weights])
            grad_scores = (weights * (grad_weights - delta[None, :])).to(q.dtype)
            for_k = products.as_operand(grad_scores, q.dtype, S)
            if half == 0:
                pending_k = warpgroup_mma(for_k, q, grad_k, is_async=True)
            pool.buffers.index((cursor.turns & 1) * WORKERS + worker).slice(half * SIDE, SIDE, dim=1).store(grad_scores)
        fence_async_shared()
        pipe.arrive(pool.filled.index(cursor.turns & 1))
        # The last product goes after the piece, and runs while that is handed on.
        pending_piece = _start_piece(pipeline, cursor, pool, worker)
        pending_k = warpgroup_mma(for_k, q, grad_k, is_async=True)
        piece, grad_v, for_v = warpgroup_mma_wait(1, deps=[pending_piece, pending_v, for_v])
        hand_on(sums, piece, query, head, cursor, job, work, worker, S)
        grad_k, for_k = warpgroup_mma_wait(0, deps=[pending_k, for_k])
        pipe.release(pipeline, cursor.slot)
        cursor = pipe.advance(cursor, S)
    pipe.release_own(pipeline, S)
    store_gradients(gradients, grad_k, grad_v, job, work, worker, shuffled_layout(S.width), S)
    return cursor


@gluon.jit
def hopper_backward(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    GradOut: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    GradK: View,
    GradV: View,
    partials: gl.tensor,
    GradQ: View,
    query_sums: tma.tensor_descriptor,
    flags: Statistics,
    counter: gl.tensor,
    job: Job,
    S: gl.constexpr,
) -> None:
    gl.static_assert(S.width == SIDE and S.step == WORKERS * SIDE and not S.remote)
    sums, filled = make_sums(GradQ, query_sums, flags), pipe.barriers(2, WORKERS)
    pipeline, ring, job = pipe.make_pipeline(Q.dtype, 2, S, ADDERS=WORKERS), make_ring(S), open_job(job)
    pool = Pool(gl.allocate_shared_memory(Q.dtype, [2 * WORKERS, WORKER_ROWS, S.step], pipe.SWIZZLED), filled)
    inputs, outputs = (Q, K, V, GradOut, statistics, ring), ((GradK, GradV, partials), ring, pool, sums)
    gl.warp_specialize(
        [
            (pipe.follower, (pipeline, job, gl.constexpr(_work_tile), outputs, FIRST, S)),
            (pipe.follower, (pipeline, job, gl.constexpr(_work_tile), outputs, SECOND, S)),
            (pipe.loader, (pipeline, job, counter, gl.constexpr(has_steps), gl.constexpr(load_tile), inputs, S)),
            (pipe.follower, (pipeline, job, gl.constexpr(add_tile), sums, FIRST, S)),
            (pipe.follower, (pipeline, job, gl.constexpr(add_tile), sums, SECOND, S)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[pipe.WORKER_REGISTERS, pipe.LOADER_REGISTERS, pipe.LOADER_REGISTERS, pipe.LOADER_REGISTERS],
    )
    pipe.retire((pipeline.full, pipeline.empty, filled, sums.offered, sums.returned))
