"""The kernels in which a program owns a tile of queries and walks their keys: the output, and the gradient of q.

A tile stacks the same tokens of several query heads that share a KV head, so that each key is loaded once for all.
The walk takes the head's remote blocks and then the local window, and masks only the steps that need it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from broadloom.attention.kernels.tiles import (
    LOG2_E,
    Statistics,
    Stripes,
    View,
    Work,
    as_operand,
    head_stripes,
    hide_outside,
    listed_position,
    load_rows,
    load_step,
    remote_position,
    slots_before,
    store_rows,
    table_span,
    work_row,
)


class Queries(NamedTuple):
    """Each is a vector over the tile's rows."""

    positions: tl.tensor  # in the document
    tokens: tl.tensor  # in q
    heads: tl.tensor
    valid: tl.tensor


class Walk(NamedTuple):
    kv_head: tl.tensor
    last: tl.tensor  # the position of the tile's last query
    steps: tl.tensor
    remote_steps: tl.tensor
    remote_start: tl.tensor  # an index among the remote tokens, or into the table
    local_start: tl.tensor
    stripes: Stripes


@triton.jit
def _queries(work: Work, cached: int, S: tl.constexpr) -> Queries:
    rows = tl.arange(0, S.rows)
    positions = work.first + rows % (S.rows // S.stack)
    heads = work.head * S.stack + rows // (S.rows // S.stack)
    return Queries(positions, work.start + positions - cached, heads, (positions >= cached) & (positions < work.length))


@triton.jit
def _local_start(stripes: Stripes, query: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.maximum(query // S.block - stripes.local_blocks + 1, 0) * S.block


@triton.jit
def _walk(work: Work, pattern: tl.tensor, window: int, S: tl.constexpr) -> Walk:
    kv_head = work.head * S.stack // S.group
    last = tl.minimum(work.first + S.rows // S.stack, work.length) - 1
    oldest = tl.maximum(work.first - window + 1, 0)
    local_start = oldest // S.step * S.step
    remote_start, remote_steps, stripes = 0, 0, Stripes(0, 0, 0, 0)
    if S.kind == "table":
        remote_start, stop = table_span(pattern, kv_head, work.first // S.block)
        steps = (stop - remote_start) * (S.block // S.step)
    else:
        if S.kind == "stripes":
            stripes = head_stripes(pattern, kv_head)
            local_start = tl.maximum(_local_start(stripes, work.first, S), local_start)
            remote_start = slots_before(stripes, oldest // S.block) * S.block
            remote_steps = (slots_before(stripes, local_start // S.block) * S.block - remote_start) // S.step
        steps = remote_steps + (last - local_start) // S.step + 1
    return Walk(kv_head, last, steps, remote_steps, remote_start, local_start, stripes)


@triton.jit
def _first_key(walk: Walk, pattern: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.kind == "table":
        key = listed_position(pattern + walk.remote_start, step, S)
    else:
        key = walk.local_start + (step - walk.remote_steps) * S.step
        if S.kind == "stripes":
            remote = remote_position(walk.stripes, walk.remote_start + step * S.step, S)
            key = tl.where(step < walk.remote_steps, remote, key)
    return key


@triton.jit
def _masked(
    scores: tl.tensor,
    work: Work,
    positions: tl.tensor,
    walk: Walk,
    step: tl.tensor,
    key: tl.tensor,
    window: int,
    S: tl.constexpr,
) -> tl.tensor:
    on_edge = (key + S.step - 1 > work.first) | (key <= walk.last - window)
    # Only a tile that spans several blocks has rows whose local windows start at different keys.
    UNEVEN: tl.constexpr = S.kind == "stripes" and S.rows // S.stack > S.block
    if UNEVEN:
        on_edge |= (step >= walk.remote_steps) & (key < _local_start(walk.stripes, walk.last, S))
    if on_edge:
        oldest = positions - window + 1
        if UNEVEN:
            block = key // S.block
            local_only = slots_before(walk.stripes, block + 1) == slots_before(walk.stripes, block)
            oldest = tl.where(local_only, tl.maximum(oldest, _local_start(walk.stripes, positions, S)), oldest)
        scores = hide_outside(scores, oldest - key, positions + 1 - key, S)
    return scores


@triton.jit
def _lse_index(work: Work, queries: Queries, together: int, tokens: int, S: tl.constexpr) -> tl.tensor:
    """The rows' places in a [batch, heads, tokens] tensor."""
    heads = tl.num_programs(1) * together * S.stack
    return (work.batch * heads + queries.heads).to(tl.int64) * tokens + queries.tokens


@triton.jit(do_not_specialize=["together", "window", "tokens", "cached"])
def attention_forward(
    Q: View,
    K: View,
    V: View,
    Out: View,
    lse: tl.tensor,
    work_list: tl.tensor,
    pattern: tl.tensor,
    together: int,
    window: int,
    tokens: int,
    cached: int,
    scale: float,
    S: tl.constexpr,
) -> None:
    work, _ = work_row(work_list, together, 5)
    if work.length == 0:
        return
    queries = _queries(work, cached, S)
    q = load_rows(Q, work.batch, queries.tokens, queries.heads, queries.valid, S)
    walk = _walk(work, pattern, window, S)
    q = as_operand(q, S)

    scale *= LOG2_E
    peak = tl.full([S.rows], -1e30, tl.float32)  # finite, so that a step which hides a whole row gives no NaN
    total = tl.full([S.rows], 0.0, tl.float32)
    out = tl.full([S.rows, S.width], 0.0, tl.float32)
    for step in range(walk.steps):
        key = _first_key(walk, pattern, step, S)
        k = load_step(K, work, key, walk.kv_head, S)
        v = load_step(V, work, key, walk.kv_head, S)
        scores = _masked(tl.dot(q, k.T), work, queries.positions, walk, step, key, window, S)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
        peak = new_peak

    reads = total > 0
    total = tl.where(total == 0, 1.0, total)
    store_rows(Out, work.batch, queries.tokens, queries.heads, queries.valid, out * (1 / total)[:, None], S)
    row_lse = tl.where(reads, (peak + tl.log2(total)) / LOG2_E, -float("inf"))
    tl.store(lse + _lse_index(work, queries, together, tokens, S), row_lse, mask=queries.valid)


@triton.jit(do_not_specialize=["together", "window", "tokens"])
def attention_query_gradient(
    Q: View,
    K: View,
    V: View,
    Out: View,
    GradOut: View,
    GradQ: View,
    lse: tl.tensor,
    statistics: Statistics,
    work_list: tl.tensor,
    pattern: tl.tensor,
    together: int,
    window: int,
    tokens: int,
    scale: float,
    S: tl.constexpr,
) -> None:
    """Also writes the statistics."""
    work, _ = work_row(work_list, together, 5)
    if work.length == 0:
        return
    queries = _queries(work, 0, S)
    q = load_rows(Q, work.batch, queries.tokens, queries.heads, queries.valid, S)
    grad_out = load_rows(GradOut, work.batch, queries.tokens, queries.heads, queries.valid, S)
    out = load_rows(Out, work.batch, queries.tokens, queries.heads, queries.valid, S)
    log_total = tl.load(lse + _lse_index(work, queries, together, tokens, S), mask=queries.valid, other=0.0) * LOG2_E
    walk = _walk(work, pattern, window, S)
    log_total = tl.where(log_total == -float("inf"), 0.0, log_total)
    delta = tl.sum(out.to(tl.float32) * grad_out.to(tl.float32), 1)
    column = statistics.pointer + (2 * queries.heads).to(tl.int64) * statistics.columns
    column += work.aligned_start + queries.positions
    tl.store(column, log_total, mask=queries.valid)
    tl.store(column + statistics.columns, delta, mask=queries.valid)
    q, grad_out = as_operand(q, S), as_operand(grad_out, S)

    grad_q = tl.full([S.rows, S.width], 0.0, tl.float32)
    for step in range(walk.steps):
        key = _first_key(walk, pattern, step, S)
        k = load_step(K, work, key, walk.kv_head, S)
        v = load_step(V, work, key, walk.kv_head, S)
        scores = _masked(tl.dot(q, k.T), work, queries.positions, walk, step, key, window, S)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_total[:, None])
        grad_scores = weights * (tl.dot(grad_out, v.T) - delta[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)
    store_rows(GradQ, work.batch, queries.tokens, queries.heads, queries.valid, grad_q * scale, S)
