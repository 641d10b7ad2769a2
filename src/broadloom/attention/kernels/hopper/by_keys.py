"""The gradients of k and v. Each worker's keys lie in one block of the pattern."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from broadloom.attention.kernels.hopper import pipeline as pipe
from broadloom.attention.kernels.hopper.pipeline import (
    FIRST,
    SECOND,
    WORKER_ROWS,
    WORKERS,
    product_layout,
    store_layout,
)
from broadloom.attention.kernels.tiles import (
    LOG2_E,
    Job,
    Statistics,
    View,
    document_rows,
    open_job,
    partial_sums,
    work_item,
)
from broadloom.attention.kernels.walks import Span, first_query, hide_queries, key_position, query_walk, readers


@gluon.jit
def _load(arguments: gl.tuple, S: gl.constexpr) -> None:
    pipeline, ring, job, counter, Q, K, V, GradOut, statistics = arguments
    item, phase, cursor = gl.program_id(0), 0, pipe.first_cursor()
    while item < job.tiles * job.heads:
        work = work_item(job, item, S)
        walk = query_walk(job, work, S)
        if walk.turns > 0:
            pipe.offer_item(pipeline, item, phase, 4 * S.rows * S.width, S)
            for worker in gl.static_range(WORKERS):
                key = key_position(work, walk.stripes, worker * WORKER_ROWS, S)
                pipe.load_own(pipeline, K, worker, work, work.head, key, S)
                pipe.load_own(pipeline, V, WORKERS + worker, work, work.head, key, S)
            for turn in range(walk.turns):
                query, head = first_query(job, work, walk, turn, S)
                pipe.load_pair(pipeline, cursor, Q, GradOut, work, head, query, 8 * S.step, S)
                for row in gl.static_range(2):
                    origin, slot = [2 * head + row, work.aligned_start + query], ring.index(2 * cursor.slot + row)
                    tma.async_copy_global_to_shared(statistics, origin, pipeline.full.index(cursor.slot), slot)
                cursor = pipe.advance(cursor, S)
            phase ^= 1
        item = pipe.next_item(counter)
    pipe.offer_item(pipeline, item, phase, 0, S)


@gluon.jit
def _worker(arguments: gl.tuple, worker: gl.constexpr, S: gl.constexpr) -> None:
    pipeline, ring, job, GradK, GradV, partials = arguments
    DTYPE: gl.constexpr = pipeline.own.dtype
    COLUMNS: gl.constexpr = gl.SliceLayout(0, product_layout(S.step))
    phase, cursor = 0, pipe.first_cursor()
    item = pipe.take_item(pipeline, phase, S)
    while item < job.tiles * job.heads:
        k, v = pipe.own_operand(pipeline, worker, S), pipe.own_operand(pipeline, WORKERS + worker, S)
        if S.resident:
            pipe.release(pipeline, S.stages)
        work = work_item(job, item, S)
        walk = query_walk(job, work, S)
        by_row = readers(job, work, walk.stripes, pipe.row_range(worker, product_layout(S.step)), S)
        first = readers(job, work, walk.stripes, worker * WORKER_ROWS, S)
        last = readers(job, work, walk.stripes, (worker + 1) * WORKER_ROWS - 1, S)
        grad_k = gl.full([WORKER_ROWS, S.width], 0.0, gl.float32, product_layout(S.width))
        grad_v = gl.full([WORKER_ROWS, S.width], 0.0, gl.float32, product_layout(S.width))
        for turn in range(walk.turns):
            query, _head = first_query(job, work, walk, turn, S)
            q, grad_out = pipe.take_pair(pipeline, cursor)
            # Some turns are only for the other worker's keys.
            if (query + S.step > first.start) & (query < last.stop):
                pending, pending_grad = pipe.start_scores(k, q, S), pipe.start_scores(v, grad_out, S)
                log_total = ring.index(2 * cursor.slot).load(COLUMNS)
                scores = warpgroup_mma_wait(1, deps=[pending])
                scores = hide_queries(
                    scores, gl.arange(0, S.step, COLUMNS), query, by_row, Span(last.start, first.stop), S
                )
                weights = gl.exp2(scores * (job.scale * LOG2_E) - log_total[None, :])
                delta = ring.index(2 * cursor.slot + 1).load(COLUMNS)
                grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grad, weights])
                for_k = pipe.as_operand(weights * (grad_weights - delta[None, :]), DTYPE, S)
                for_v = pipe.as_operand(weights, DTYPE, S)
                pending_v = warpgroup_mma(for_v, grad_out, grad_v, is_async=True)
                pending_k = warpgroup_mma(for_k, q, grad_k, is_async=True)
                grad_v, grad_k, for_v, for_k = warpgroup_mma_wait(0, deps=[pending_v, pending_k, for_v, for_k])
            pipe.release(pipeline, cursor.slot)
            cursor = pipe.advance(cursor, S)
        if not S.resident:
            pipe.release(pipeline, S.stages)
        if S.remote:
            row = pipe.row_range(worker, product_layout(S.width))
            sums = partial_sums(partials, job, work.sums, work.head, S) + row[:, None] * S.width
            sums += gl.arange(0, S.width, gl.SliceLayout(0, product_layout(S.width)))[None, :]
            gl.store(sums, grad_k * job.scale)
            gl.store(sums + S.rows * S.width, grad_v)
        else:
            rows = document_rows(work, work.first + pipe.row_range(worker, store_layout(S.width)), work.head)
            pipe.store_product(GradK, rows, grad_k * job.scale, S)
            pipe.store_product(GradV, rows, grad_v, S)
        phase ^= 1
        item = pipe.take_item(pipeline, phase, S)


@gluon.jit
def hopper_key_gradients(
    Q: View,
    K: View,
    V: View,
    GradOut: View,
    statistics: Statistics,
    GradK: View,
    GradV: View,
    partials: gl.tensor,
    counter: gl.tensor,
    job: Job,
    S: gl.constexpr,
) -> None:
    job, pipeline = open_job(job), pipe.make_pipeline(Q.dtype, 2, S)
    ring = gl.allocate_shared_memory(gl.float32, [S.stages * 2, S.step], gl.NVMMASharedLayout(0, 32, rank=1))
    shared, loaded = (
        (pipeline, ring, job, GradK, GradV, partials),
        (pipeline, ring, job, counter, Q, K, V, GradOut, statistics),
    )
    gl.warp_specialize(
        [(_worker, (shared, FIRST, S)), (_worker, (shared, SECOND, S)), (_load, (loaded, S))],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipe.WORKER_REGISTERS, pipe.LOADER_REGISTERS],
    )
