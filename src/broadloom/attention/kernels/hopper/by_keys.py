"""The gradients of k and v. Each worker's keys lie in one block of the pattern."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from broadloom.attention.kernels.hopper import pipeline as pipe
from broadloom.attention.kernels.hopper import products
from broadloom.attention.kernels.hopper.pipeline import WORKER_ROWS, WORKERS, Cursor, Pipeline
from broadloom.attention.kernels.hopper.products import product_layout, store_layout
from broadloom.attention.kernels.tiles import LOG2_E, Job, View, Work, document_rows, partial_sums
from broadloom.attention.kernels.walks import Span, first_query, hide_queries, key_position, query_walk, readers


@gluon.jit
def has_steps(job: Job, work: Work, S: gl.constexpr) -> gl.tensor:
    return query_walk(job, work, S).turns > 0


@gluon.jit
def load_tile(pipeline: Pipeline, cursor: Cursor, job: Job, work: Work, inputs: gl.tuple, S: gl.constexpr) -> Cursor:
    Q, K, V, GradOut, statistics, ring = inputs
    walk = query_walk(job, work, S)
    for worker in gl.static_range(WORKERS):
        keys = pipe.origin(work, work.head, key_position(work, walk.stripes, worker * WORKER_ROWS, S))
        pipe.load_own(pipeline, K, keys, worker, S)
        pipe.load_own(pipeline, V, keys, WORKERS + worker, S)
    for turn in range(walk.turns):
        query, head = first_query(job, work, walk, turn, S)
        pipe.load_pair(pipeline, cursor, (Q, GradOut), pipe.origin(work, head, query), 8 * S.step, S)
        for row in gl.static_range(2):
            at, slot = [2 * head + row, work.aligned_start + query], ring.index(2 * cursor.slot + row)
            tma.async_copy_global_to_shared(statistics, at, pipeline.full.index(cursor.slot), slot)
        cursor = pipe.advance(cursor, S)
    return cursor


@gluon.jit
def make_ring(S: gl.constexpr) -> gl.shared_memory_descriptor:
    """For the steps' statistics, which share the pipeline's barriers."""
    return gl.allocate_shared_memory(gl.float32, [S.stages * 2, S.step], gl.NVMMASharedLayout(0, 32, rank=1))


@gluon.jit
def store_gradients(
    gradients: gl.tuple,
    grad_k: gl.tensor,
    grad_v: gl.tensor,
    job: Job,
    work: Work,
    worker: gl.constexpr,
    LAYOUT: gl.constexpr,
    S: gl.constexpr,
) -> None:
    GradK, GradV, partials = gradients
    if S.remote:
        row = products.row_range(worker, product_layout(S.width))[:, None]
        sums = partial_sums(partials, job, work.sums, work.head, S) + row * S.width
        sums += products.column_range(S.width)[None, :]
        gl.store(sums, grad_k * job.scale)
        gl.store(sums + S.rows * S.width, grad_v)
    else:
        rows = document_rows(work, work.first + products.row_range(worker, LAYOUT), work.head)
        products.store_product(GradK, rows, grad_k * job.scale, S)
        products.store_product(GradV, rows, grad_v, S)


@gluon.jit
def _work_tile(
    pipeline: Pipeline, cursor: Cursor, job: Job, work: Work, outputs: gl.tuple, worker: gl.constexpr, S: gl.constexpr
) -> Cursor:
    gradients, ring = outputs
    k, v = pipeline.own.index(worker), pipeline.own.index(WORKERS + worker)
    walk, columns = query_walk(job, work, S), products.column_range(S.step)
    by_row = readers(job, work, walk.stripes, products.row_range(worker, product_layout(S.step)), S)
    first = readers(job, work, walk.stripes, worker * WORKER_ROWS, S)
    last = readers(job, work, walk.stripes, (worker + 1) * WORKER_ROWS - 1, S)
    grad_k, grad_v = products.zeros(S.width), products.zeros(S.width)
    for turn in range(walk.turns):
        query = first_query(job, work, walk, turn, S)[0]
        q, grad_out = pipe.take_pair(pipeline, cursor)
        # Some turns are only for the other worker's keys.
        if (query + S.step > first.start) & (query < last.stop):
            pending, pending_grad = products.start_scores(k, q), products.start_scores(v, grad_out)
            log_total = ring.index(2 * cursor.slot).load(columns.type.layout)
            scores = warpgroup_mma_wait(1, deps=[pending])
            scores = hide_queries(scores, columns, query, by_row, Span(last.start, first.stop), S)
            weights = gl.exp2(scores * (job.scale * LOG2_E) - log_total[None, :])
            delta = ring.index(2 * cursor.slot + 1).load(columns.type.layout)
            grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grad, weights])
            for_k = products.as_operand(weights * (grad_weights - delta[None, :]), q.dtype, S)
            for_v = products.as_operand(weights, q.dtype, S)
            pending_v = warpgroup_mma(for_v, grad_out, grad_v, is_async=True)
            pending_k = warpgroup_mma(for_k, q, grad_k, is_async=True)
            grad_v, grad_k, for_v, for_k = warpgroup_mma_wait(0, deps=[pending_v, pending_k, for_v, for_k])
        pipe.release(pipeline, cursor.slot)
        cursor = pipe.advance(cursor, S)
    pipe.release_own(pipeline, S)
    store_gradients(gradients, grad_k, grad_v, job, work, worker, store_layout(S.width), S)
    return cursor


@gluon.jit
def hopper_key_gradients(
    Q: tma.tensor_descriptor,
    K: tma.tensor_descriptor,
    V: tma.tensor_descriptor,
    GradOut: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    GradK: View,
    GradV: View,
    partials: gl.tensor,
    counter: gl.tensor,
    job: Job,
    S: gl.constexpr,
) -> None:
    pipeline, ring = pipe.make_pipeline(Q.dtype, 2, S), make_ring(S)
    inputs, outputs = (Q, K, V, GradOut, statistics, ring), ((GradK, GradV, partials), ring)
    pipe.run(pipeline, job, counter, has_steps, load_tile, inputs, _work_tile, outputs, S)
