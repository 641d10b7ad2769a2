"""The kernels in which a program owns a tile of queries and walks their keys: the output, and the gradient of q.

A tile stacks the same tokens of several query heads that share a KV head, so that each key is loaded once for all.
The scores' gradient is worked out again here. Storing it saves 0.5% of a step on an H100, but takes 1 GiB, and is 6 to
8% slower on short documents.
"""

import triton
import triton.language as tl

from broadloom.attention.kernels.tiles import (
    LOG2_E,
    Job,
    Rows,
    Statistics,
    View,
    Work,
    capped,
    load_rows,
    load_step,
    open_job,
    statistics_row,
    store_rows,
    work_item,
)
from broadloom.attention.kernels.walks import first_key, hide_keys, key_walk

LOWEST_PEAK = tl.constexpr(-1e30)  # finite, so that a step which hides a whole row gives no NaN


@triton.jit
def query_rows(job: Job, work: Work, row: tl.tensor, S: tl.constexpr) -> tuple[Rows, tl.tensor]:
    """These rows of the tile in q, and their positions in the document."""
    positions = work.first + row % (S.rows // S.stack)
    heads = work.head * S.stack + row // (S.rows // S.stack)
    valid = (positions >= job.cached) & (positions < work.length)
    return Rows(work.batch, work.start + positions - job.cached, heads, valid), positions


@triton.jit
def _lse_pointers(lse: tl.tensor, job: Job, rows: Rows, S: tl.constexpr) -> tl.tensor:
    return lse + (rows.batch * job.heads * S.stack + rows.heads).to(tl.int64) * job.tokens + rows.tokens


@triton.jit
def store_lse(lse: tl.tensor, job: Job, rows: Rows, peak: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the factor that normalises each row. One that reads no key gets -inf, and stays zero."""
    divisor = tl.where(total == 0, 1.0, total)
    row_lse = tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) * (1 / LOG2_E))
    tl.store(_lse_pointers(lse, job, rows, S), row_lse, mask=rows.valid)
    return 1 / divisor


@triton.jit
def load_log_total(lse: tl.tensor, job: Job, rows: Rows, S: tl.constexpr) -> tl.tensor:
    row_lse = tl.load(_lse_pointers(lse, job, rows, S), mask=rows.valid, other=0.0)
    return tl.where(row_lse == -float("inf"), 0.0, row_lse * LOG2_E)


@triton.jit
def store_statistics(statistics: Statistics, work: Work, rows: Rows, log_total: tl.tensor, delta: tl.tensor) -> None:
    pointers = statistics_row(statistics, rows.heads) + (work.aligned_start + rows.tokens - work.start)
    tl.store(pointers, log_total, mask=rows.valid)
    tl.store(pointers + statistics.columns, delta, mask=rows.valid)


@triton.jit
def attention_forward(Q: View, K: View, V: View, Out: View, lse: tl.tensor, job: Job, S: tl.constexpr) -> None:
    job = open_job(job)
    work = work_item(job, tl.program_id(0), S)
    if work.length == 0:
        return
    rows, positions = query_rows(job, work, tl.arange(0, S.rows), S)
    q = load_rows(Q, rows, S)
    walk = key_walk(job, work, S)
    scale = job.scale * LOG2_E
    peak = tl.full([S.rows], LOWEST_PEAK, tl.float32)
    total = tl.full([S.rows], 0.0, tl.float32)
    out = tl.full([S.rows, S.width], 0.0, tl.float32)
    for step in range(walk.steps):
        key = first_key(job, walk, step, S)
        k = load_step(K, work, key, walk.kv_head, S)
        v = load_step(V, work, key, walk.kv_head, S)
        scores = tl.dot(q, k.T)
        if S.cap > 0:
            scores = capped(scores, S.cap / job.scale)[0]
        scores = hide_keys(scores, positions, tl.arange(0, S.step), job, work, walk, step, S)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
        peak = new_peak
    store_rows(Out, rows, out * store_lse(lse, job, rows, peak, total, S)[:, None], S)


@triton.jit
def attention_statistics(
    Out: View, GradOut: View, lse: tl.tensor, statistics: Statistics, job: Job, S: tl.constexpr
) -> None:
    job = open_job(job)
    work = work_item(job, tl.program_id(0), S)
    rows = query_rows(job, work, tl.arange(0, S.rows), S)[0]
    delta = tl.sum(load_rows(Out, rows, S).to(tl.float32) * load_rows(GradOut, rows, S).to(tl.float32), 1)
    store_statistics(statistics, work, rows, load_log_total(lse, job, rows, S), delta)


@triton.jit
def attention_query_gradient(
    Q: View,
    K: View,
    V: View,
    Out: View,
    GradOut: View,
    GradQ: View,
    lse: tl.tensor,
    statistics: Statistics,
    job: Job,
    S: tl.constexpr,
) -> None:
    """Also writes the statistics."""
    job = open_job(job)
    work = work_item(job, tl.program_id(0), S)
    if work.length == 0:
        return
    rows, positions = query_rows(job, work, tl.arange(0, S.rows), S)
    q, grad_out, out = load_rows(Q, rows, S), load_rows(GradOut, rows, S), load_rows(Out, rows, S)
    log_total = load_log_total(lse, job, rows, S)
    walk = key_walk(job, work, S)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    store_statistics(statistics, work, rows, log_total, delta)
    grad_q = tl.full([S.rows, S.width], 0.0, tl.float32)
    for step in range(walk.steps):
        key = first_key(job, walk, step, S)
        k = load_step(K, work, key, walk.kv_head, S)
        v = load_step(V, work, key, walk.kv_head, S)
        scores = tl.dot(q, k.T)
        if S.cap > 0:
            scores, slope = capped(scores, S.cap / job.scale)
        scores = hide_keys(scores, positions, tl.arange(0, S.step), job, work, walk, step, S)
        weights = tl.exp2(scores * (job.scale * LOG2_E) - log_total[:, None])
        grad_scores = weights * (tl.dot(grad_out, v.T) - delta[:, None])
        if S.cap > 0:
            grad_scores *= slope
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)
    store_rows(GradQ, rows, grad_q * job.scale, S)
