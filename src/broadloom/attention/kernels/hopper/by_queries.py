"""The output, and the gradient of q. The two workers take two query heads, or two runs of one head's tokens.

They keep their own operands in registers. That spares shared memory's bandwidth, and frees the slot for the next tile.
Where a step is as wide as a head, ptxas 12.8 overwrites those registers in the gradient's loop, so no table has that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from broadloom.attention.kernels.by_queries import LOWEST_PEAK, load_log_total, query_rows, store_lse, store_statistics
from broadloom.attention.kernels.hopper import instructions, products
from broadloom.attention.kernels.hopper import pipeline as pipe
from broadloom.attention.kernels.hopper.pipeline import WORKER_ROWS, WORKERS, Cursor, Pipeline
from broadloom.attention.kernels.hopper.products import operand_layout, product_layout, shuffled_layout, store_layout
from broadloom.attention.kernels.tiles import LOG2_E, Job, Statistics, View, Work
from broadloom.attention.kernels.walks import first_key, hide_keys, key_walk


@gluon.jit
def _has_steps(job: Job, work: Work, S: gl.constexpr) -> gl.tensor:
    return work.length > 0


@gluon.jit
def _load_tile(pipeline: Pipeline, cursor: Cursor, job: Job, work: Work, inputs: gl.tuple, S: gl.constexpr) -> Cursor:
    owned, keys_and_values = inputs
    walk = key_walk(job, work, S)
    for worker in gl.static_range(WORKERS):
        rows, position = query_rows(job, work, worker * WORKER_ROWS, S)
        at = pipe.origin(work, rows.heads, position - job.cached)
        for operand in gl.static_range(len(owned)):
            pipe.load_own(pipeline, owned[operand], at, operand * WORKERS + worker, S)
    for step in range(walk.steps):
        pipe.load_pair(
            pipeline, cursor, keys_and_values, pipe.origin(work, walk.kv_head, first_key(job, walk, step, S)), 0, S
        )
        cursor = pipe.advance(cursor, S)
    return cursor


@gluon.jit
def _store(view: View, values: gl.tensor, job: Job, work: Work, worker: gl.constexpr, S: gl.constexpr) -> None:
    HAS_ROOM: gl.constexpr = S.step * S.width < 128 * 128
    LAYOUT: gl.constexpr = store_layout(S.width) if HAS_ROOM else shuffled_layout(S.width)
    products.store_product(view, query_rows(job, work, products.row_range(worker, LAYOUT), S)[0], values, S)


@gluon.jit
def _softmax(scores: gl.tensor, peak: gl.tensor, total: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, ...]:
    """The weights, the new peak and total, and the factor by which earlier steps decay.

    As in FlashAttention-4, the peak stays until a weight would pass 2**8, so that the factor is nearly always 1.
    """
    highest = gl.max(scores, 1) * scale
    new_peak = gl.where(highest > peak + 8, highest, peak)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, new_peak, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def _forward_tile(
    pipeline: Pipeline, cursor: Cursor, job: Job, work: Work, outputs: gl.tuple, worker: gl.constexpr, S: gl.constexpr
) -> Cursor:
    """A step's scores start together with the step before's product with its values, so a worker waits once a step."""
    Out, lse = outputs
    q = pipeline.own.index(worker).load(operand_layout(S.step))
    pipe.release_own(pipeline, S)
    pending = products.start_scores(q, pipe.take_pair(pipeline, cursor)[0])
    walk, scale, columns = key_walk(job, work, S), job.scale * LOG2_E, products.column_range(S.step)
    rows, positions = query_rows(job, work, products.row_range(worker, product_layout(S.step)), S)
    scores = hide_keys(warpgroup_mma_wait(0, deps=[pending]), positions, columns, job, work, walk, 0, S)
    peak = gl.full([WORKER_ROWS], LOWEST_PEAK, gl.float32, positions.type.layout)
    weights, peak, total, decay = _softmax(scores, peak, gl.zeros_like(peak), scale)
    operand, out = products.as_operand(weights, q.dtype, S), products.zeros(S.width)
    pipe.await_next(pipeline, cursor, walk.steps > 1, S)
    for step in range(1, walk.steps):
        previous, cursor = cursor.slot, pipe.advance(cursor, S)
        k, v = pipeline.streamed.index(2 * cursor.slot), pipeline.streamed.index(2 * previous + 1)
        pending = products.start_scores(q, k)
        pending_out = warpgroup_mma(operand, v, instructions.scale_unless_ones(out, decay), is_async=True)
        scores = hide_keys(warpgroup_mma_wait(1, deps=[pending]), positions, columns, job, work, walk, step, S)
        weights, peak, total, decay = _softmax(scores, peak, total, scale)
        # Without a branch here, ptxas moves the wait for the product ahead of the softmax.
        pipe.await_next(pipeline, cursor, step + 1 < walk.steps, S)
        out, operand, weights = warpgroup_mma_wait(0, deps=[pending_out, operand, weights])
        pipe.release(pipeline, previous)
        operand = products.as_operand(weights, q.dtype, S)
    v = pipeline.streamed.index(2 * cursor.slot + 1)
    pending_out = warpgroup_mma(operand, v, products.scale_rows(out, decay), is_async=True)
    factors = store_lse(lse, job, rows, peak, total, S)
    out, operand = warpgroup_mma_wait(0, deps=[pending_out, operand])
    pipe.release(pipeline, cursor.slot)
    _store(Out, products.scale_rows(out, factors), job, work, worker, S)
    return pipe.advance(cursor, S)


@gluon.jit
def hopper_forward(
    Q: tensor_descriptor,
    K: tensor_descriptor,
    V: tensor_descriptor,
    Out: View,
    lse: gl.tensor,
    counter: gl.tensor,
    job: Job,
    S: gl.constexpr,
) -> None:
    pipeline = pipe.make_pipeline(Q.dtype, 1, S)
    pipe.run(pipeline, job, counter, _has_steps, _load_tile, ((Q,), (K, V)), _forward_tile, (Out, lse), S)


@gluon.jit
def _gradient_tile(
    pipeline: Pipeline, cursor: Cursor, job: Job, work: Work, outputs: gl.tuple, worker: gl.constexpr, S: gl.constexpr
) -> Cursor:
    GradQ, lse, statistics = outputs
    walk, columns = key_walk(job, work, S), products.column_range(S.step)
    rows, positions = query_rows(job, work, products.row_range(worker, product_layout(S.step)), S)
    log_total = load_log_total(lse, job, rows, S)
    out = pipeline.own.index(2 * WORKERS + worker).load(operand_layout(S.step))
    grad_out = pipeline.own.index(WORKERS + worker).load(operand_layout(S.step))
    delta = gl.convert_layout(gl.sum(out.to(gl.float32) * grad_out.to(gl.float32), 1), positions.type.layout)
    q = pipeline.own.index(worker).load(operand_layout(S.step))
    pipe.release_own(pipeline, S)
    store_statistics(statistics, work, rows, log_total, delta)
    grad_q = products.zeros(S.width)
    for step in range(walk.steps):
        k, v = pipe.take_pair(pipeline, cursor)
        pending, pending_grad = products.start_scores(q, k), products.start_scores(grad_out, v)
        scores = hide_keys(warpgroup_mma_wait(1, deps=[pending]), positions, columns, job, work, walk, step, S)
        weights = gl.exp2(scores * (job.scale * LOG2_E) - log_total[:, None])
        grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grad, weights])
        operand = products.as_operand(weights * (grad_weights - delta[:, None]), q.dtype, S)
        grad_q, operand = warpgroup_mma_wait(0, deps=[warpgroup_mma(operand, k, grad_q, is_async=True), operand])
        pipe.release(pipeline, cursor.slot)
        cursor = pipe.advance(cursor, S)
    _store(GradQ, grad_q * job.scale, job, work, worker, S)
    return cursor


@gluon.jit
def hopper_query_gradient(
    Q: tensor_descriptor,
    K: tensor_descriptor,
    V: tensor_descriptor,
    Out: tensor_descriptor,
    GradOut: tensor_descriptor,
    GradQ: View,
    lse: gl.tensor,
    statistics: Statistics,
    counter: gl.tensor,
    job: Job,
    S: gl.constexpr,
) -> None:
    pipeline, inputs = pipe.make_pipeline(Q.dtype, 3, S), ((Q, GradOut, Out), (K, V))
    pipe.run(pipeline, job, counter, _has_steps, _load_tile, inputs, _gradient_tile, (GradQ, lse, statistics), S)
