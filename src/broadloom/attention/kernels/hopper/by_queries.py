"""The output, and the gradient of q. The two workers take two query heads, or two runs of one head's tokens."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from broadloom.attention.kernels.by_queries import LOWEST_PEAK, load_log_total, query_rows, store_lse, store_statistics
from broadloom.attention.kernels.hopper import pipeline as pipe
from broadloom.attention.kernels.hopper.pipeline import (
    FIRST,
    SECOND,
    WORKER_ROWS,
    WORKERS,
    product_layout,
    store_layout,
)
from broadloom.attention.kernels.tiles import LOG2_E, Job, Statistics, View, Work, open_job, work_item
from broadloom.attention.kernels.walks import KeyWalk, first_key, hide_keys, key_walk


@gluon.jit
def _load(arguments: gl.tuple, S: gl.constexpr) -> None:
    pipeline, job, counter, K, V, owned = arguments
    item, phase, cursor = gl.program_id(0), 0, pipe.first_cursor()
    while item < job.tiles * job.heads:
        work = work_item(job, item, S)
        if work.length > 0:
            walk = key_walk(job, work, S)
            pipe.offer_item(pipeline, item, phase, len(owned) * S.rows * S.width * 2, S)
            for worker in gl.static_range(WORKERS):
                rows, position = query_rows(job, work, worker * WORKER_ROWS, S)
                for operand in gl.static_range(len(owned)):
                    index = operand * WORKERS + worker
                    pipe.load_own(pipeline, owned[operand], index, work, rows.heads, position - job.cached, S)
            for step in range(walk.steps):
                pipe.load_pair(pipeline, cursor, K, V, work, walk.kv_head, first_key(job, walk, step, S), 0, S)
                cursor = pipe.advance(cursor, S)
            phase ^= 1
        item = pipe.next_item(counter)
    pipe.offer_item(pipeline, item, phase, 0, S)


@gluon.jit
def _hide(
    scores: gl.tensor, positions: gl.tensor, job: Job, work: Work, walk: KeyWalk, step: gl.tensor, S: gl.constexpr
) -> gl.tensor:
    columns = gl.arange(0, S.step, gl.SliceLayout(0, product_layout(S.step)))
    return hide_keys(scores, positions, columns, job, work, walk, step, S)


@gluon.jit
def _softmax(scores: gl.tensor, peak: gl.tensor, total: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, ...]:
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights = gl.exp2(scores * scale - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, new_peak, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def _scale_rows(values: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return values * gl.convert_layout(factors, gl.SliceLayout(1, values.type.layout))[:, None]


@gluon.jit
def _forward_worker(arguments: gl.tuple, worker: gl.constexpr, S: gl.constexpr) -> None:
    """Each step's softmax runs while the tensor cores multiply the step before it with its values."""
    pipeline, job, Out, lse = arguments
    DTYPE: gl.constexpr = pipeline.own.dtype
    phase, cursor, scale = 0, pipe.first_cursor(), job.scale * LOG2_E
    item = pipe.take_item(pipeline, phase, S)
    while item < job.tiles * job.heads:
        q = pipe.own_operand(pipeline, worker, S)
        if S.resident:
            pipe.release(pipeline, S.stages)
        pipe.take_turn(pipeline, worker, cursor, S)
        pending = pipe.start_scores(q, pipe.take_pair(pipeline, cursor)[0], S)
        pipe.pass_turn(pipeline, worker, S)
        work = work_item(job, item, S)
        walk = key_walk(job, work, S)
        rows, positions = query_rows(job, work, pipe.row_range(worker, product_layout(S.step)), S)
        scores = _hide(warpgroup_mma_wait(0, deps=[pending]), positions, job, work, walk, 0, S)
        peak = gl.full([WORKER_ROWS], LOWEST_PEAK, gl.float32, positions.type.layout)
        weights, peak, total, decay = _softmax(scores, peak, gl.zeros_like(peak), scale)
        operand = pipe.as_operand(weights, DTYPE, S)
        out = gl.full([WORKER_ROWS, S.width], 0.0, gl.float32, product_layout(S.width))
        for step in range(1, walk.steps):
            previous, cursor = cursor.slot, pipe.advance(cursor, S)
            k = pipe.take_pair(pipeline, cursor)[0]
            pipe.take_turn(pipeline, worker, cursor, S)
            pending = pipe.start_scores(q, k, S)
            product = warpgroup_mma(
                operand, pipeline.streamed.index(2 * previous + 1), _scale_rows(out, decay), is_async=True
            )
            pipe.pass_turn(pipeline, worker, S)
            scores = _hide(warpgroup_mma_wait(1, deps=[pending]), positions, job, work, walk, step, S)
            weights, peak, total, decay = _softmax(scores, peak, total, scale)
            out, operand, weights = warpgroup_mma_wait(0, deps=[product, operand, weights])
            pipe.release(pipeline, previous)
            operand = pipe.as_operand(weights, DTYPE, S)
        if not S.resident:
            pipe.release(pipeline, S.stages)
        product = warpgroup_mma(
            operand, pipeline.streamed.index(2 * cursor.slot + 1), _scale_rows(out, decay), is_async=True
        )
        factors = store_lse(lse, job, rows, peak, total, S)
        out, operand = warpgroup_mma_wait(0, deps=[product, operand])
        pipe.release(pipeline, cursor.slot)
        stored, _positions = query_rows(job, work, pipe.row_range(worker, store_layout(S.width)), S)
        pipe.store_product(Out, stored, _scale_rows(out, factors), S)
        phase, cursor = phase ^ 1, pipe.advance(cursor, S)
        item = pipe.take_item(pipeline, phase, S)


@gluon.jit
def hopper_forward(
    Q: View, K: View, V: View, Out: View, lse: gl.tensor, counter: gl.tensor, job: Job, S: gl.constexpr
) -> None:
    job, pipeline = open_job(job), pipe.make_pipeline(Q.dtype, 1, S)
    shared, loaded = (pipeline, job, Out, lse), (pipeline, job, counter, K, V, (Q,))
    gl.warp_specialize(
        [(_forward_worker, (shared, FIRST, S)), (_forward_worker, (shared, SECOND, S)), (_load, (loaded, S))],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipe.WORKER_REGISTERS, pipe.LOADER_REGISTERS],
    )


@gluon.jit
def _gradient_worker(arguments: gl.tuple, worker: gl.constexpr, S: gl.constexpr) -> None:
    pipeline, job, GradQ, lse, statistics = arguments
    DTYPE: gl.constexpr = pipeline.own.dtype
    OPERAND: gl.constexpr = pipe.operand_layout(S.step)
    phase, cursor = 0, pipe.first_cursor()
    item = pipe.take_item(pipeline, phase, S)
    while item < job.tiles * job.heads:
        work = work_item(job, item, S)
        walk = key_walk(job, work, S)
        rows, positions = query_rows(job, work, pipe.row_range(worker, product_layout(S.step)), S)
        log_total = load_log_total(lse, job, rows, S)
        out = pipeline.own.index(2 * WORKERS + worker).load(OPERAND)
        grad_out = pipe.own_operand(pipeline, WORKERS + worker, S)
        products = out.to(gl.float32) * (grad_out if S.resident else grad_out.load(OPERAND)).to(gl.float32)
        delta = gl.convert_layout(gl.sum(products, 1), positions.type.layout)
        q = pipe.own_operand(pipeline, worker, S)
        if S.resident:
            pipe.release(pipeline, S.stages)
        store_statistics(statistics, work, rows, log_total, delta)
        grad_q = gl.full([WORKER_ROWS, S.width], 0.0, gl.float32, product_layout(S.width))
        for step in range(walk.steps):
            k, v = pipe.take_pair(pipeline, cursor)
            pending, pending_grad = pipe.start_scores(q, k, S), pipe.start_scores(grad_out, v, S)
            scores = _hide(warpgroup_mma_wait(1, deps=[pending]), positions, job, work, walk, step, S)
            weights = gl.exp2(scores * (job.scale * LOG2_E) - log_total[:, None])
            grad_weights, weights = warpgroup_mma_wait(0, deps=[pending_grad, weights])
            operand = pipe.as_operand(weights * (grad_weights - delta[:, None]), DTYPE, S)
            grad_q, operand = warpgroup_mma_wait(0, deps=[warpgroup_mma(operand, k, grad_q, is_async=True), operand])
            pipe.release(pipeline, cursor.slot)
            cursor = pipe.advance(cursor, S)
        if not S.resident:
            pipe.release(pipeline, S.stages)
        stored, _positions = query_rows(job, work, pipe.row_range(worker, store_layout(S.width)), S)
        pipe.store_product(GradQ, stored, grad_q * job.scale, S)
        phase ^= 1
        item = pipe.take_item(pipeline, phase, S)


@gluon.jit
def hopper_query_gradient(
    Q: View,
    K: View,
    V: View,
    Out: View,
    GradOut: View,
    GradQ: View,
    lse: gl.tensor,
    statistics: Statistics,
    counter: gl.tensor,
    job: Job,
    S: gl.constexpr,
) -> None:
    job, pipeline = open_job(job), pipe.make_pipeline(Q.dtype, 3, S)
    shared, loaded = (pipeline, job, GradQ, lse, statistics), (pipeline, job, counter, K, V, (Q, GradOut, Out))
    gl.warp_specialize(
        [(_gradient_worker, (shared, FIRST, S)), (_gradient_worker, (shared, SECOND, S)), (_load, (loaded, S))],
        worker_num_warps=[4, 1],
        worker_num_regs=[pipe.WORKER_REGISTERS, pipe.LOADER_REGISTERS],
    )
