"""The kernels in which a program owns a tile of keys and walks the queries that read them: the gradients of k and v.

Under `LocalStride` a few keys are read to the end of the document and the others only briefly, so the mask is split.
`attention_key_gradients` takes the local windows, as it does for a dense mask. `attention_remote_gradients` takes the
remote keys, with their readers cut into segments that spread the load evenly and share the L2 cache. Then
`attention_add_remote` adds the segments' sums in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from broadloom.attention.kernels.tiles import (
    FAR,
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
    store_rows,
    table_span,
    work_row,
)


class Readers(NamedTuple):
    """The positions of the queries that read a key. Both ends rise with the key."""

    start: tl.tensor
    stop: tl.tensor


@triton.jit
def _local_readers(key: tl.tensor, work: Work, local_blocks: tl.tensor, window: int, S: tl.constexpr) -> Readers:
    return Readers(key, tl.minimum(tl.minimum(key + window, work.length), (key // S.block + local_blocks) * S.block))


@triton.jit
def _remote_readers(key: tl.tensor, work: Work, stripes: Stripes, window: int, S: tl.constexpr) -> Readers:
    return Readers((key // S.block + stripes.local_blocks) * S.block, tl.minimum(key + window, work.length))


@triton.jit
def _first_entry_from(table: tl.tensor, start: tl.tensor, stop: tl.tensor, block: tl.tensor) -> tl.tensor:
    while start < stop:
        middle = start + (stop - start) // 2
        before = tl.load(table + middle) < block
        start = tl.where(before, middle + 1, start)
        stop = tl.where(before, stop, middle)
    return start


@triton.jit
def _gradients(
    Q: View,
    K: View,
    V: View,
    GradOut: View,
    statistics: Statistics,
    work: Work,
    keys: tl.tensor,
    readers: Readers,
    common: Readers,
    origin: tl.tensor,
    steps: tl.tensor,
    scale: float,
    S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Walks `steps` of queries from `origin`, a position or a table's entries. The `common` ones read every key."""
    k = load_rows(K, work.batch, work.start + keys, work.head, keys < work.length, S)
    v = load_rows(V, work.batch, work.start + keys, work.head, keys < work.length, S)
    k, v = as_operand(k, S), as_operand(v, S)
    grad_k = tl.full([S.rows, S.width], 0.0, tl.float32)
    grad_v = tl.full([S.rows, S.width], 0.0, tl.float32)
    for turn in range(steps * S.group):
        step, head = turn // S.group, work.head * S.group + turn % S.group
        query = listed_position(origin, step, S) if S.kind == "table" else origin + step * S.step
        q = load_step(Q, work, query, head, S)
        grad_out = load_step(GradOut, work, query, head, S)
        row = statistics.pointer + (2 * head).to(tl.int64) * statistics.columns
        row += tl.multiple_of(work.aligned_start + query, 16)
        log_total = tl.load(row + tl.arange(0, S.step))[None, :]
        if S.variant & 1 == 0:
            delta = tl.load(row + statistics.columns + tl.arange(0, S.step))[None, :]
        scores = tl.dot(k, q.T)
        if (query < common.start) | (query + S.step > common.stop):
            scores = hide_outside(scores, readers.start - query, readers.stop - query, S)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_total)
        if S.variant & 4:
            grad_v = tl.dot(weights.to(q.dtype), grad_out, grad_v)
        if S.variant & 1:
            delta = tl.load(row + statistics.columns + tl.arange(0, S.step))[None, :]
        grad_scores = weights * (tl.dot(v, grad_out.T) - delta)
        if S.variant & 4 == 0:
            grad_v = tl.dot(weights.to(q.dtype), grad_out, grad_v)
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)
    return grad_k * scale, grad_v


@triton.jit(do_not_specialize=["together", "window"])
def attention_key_gradients(
    Q: View,
    K: View,
    V: View,
    GradOut: View,
    GradK: View,
    GradV: View,
    statistics: Statistics,
    work_list: tl.tensor,
    pattern: tl.tensor,
    together: int,
    window: int,
    scale: float,
    S: tl.constexpr,
) -> None:
    work, _ = work_row(work_list, together, 5)
    if work.length == 0:
        return
    local_blocks = head_stripes(pattern, work.head).local_blocks if S.kind == "stripes" else FAR // S.block
    keys = work.first + tl.arange(0, S.rows)
    first = _local_readers(work.first, work, local_blocks, window, S)
    last = _local_readers(work.first + S.rows - 1, work, local_blocks, window, S)
    if S.kind == "table":
        start, stop = table_span(pattern, work.head, work.first // S.block)
        stop = _first_entry_from(pattern, start, stop, tl.cdiv(last.stop, S.block))
        origin, steps = pattern + start, (stop - start) * (S.block // S.step)
    else:
        origin, steps = first.start, tl.cdiv(last.stop - first.start, S.step)
    readers, common = _local_readers(keys, work, local_blocks, window, S), Readers(last.start, first.stop)
    grad_k, grad_v = _gradients(Q, K, V, GradOut, statistics, work, keys, readers, common, origin, steps, scale, S)
    store_rows(GradK, work.batch, work.start + keys, work.head, keys < work.length, grad_k, S)
    store_rows(GradV, work.batch, work.start + keys, work.head, keys < work.length, grad_v, S)


@triton.jit
def _partial_sums(partials: tl.tensor, work: Work, index: tl.tensor, together: int, S: tl.constexpr) -> tl.tensor:
    """The first of this tile's two [rows, width] sums, in a buffer of [work items, kv heads, 2, rows, width]."""
    return partials + (index * tl.num_programs(1) * together + work.head).to(tl.int64) * (2 * S.rows * S.width)


@triton.jit(do_not_specialize=["together", "window", "segment"])
def attention_remote_gradients(
    Q: View,
    K: View,
    V: View,
    GradOut: View,
    partials: tl.tensor,
    statistics: Statistics,
    work_list: tl.tensor,
    pattern: tl.tensor,
    together: int,
    window: int,
    segment: int,
    scale: float,
    S: tl.constexpr,
) -> None:
    """Here `work.first` counts remote tokens. The list's further columns: the segment, and the sums' place."""
    work, more = work_row(work_list, together, 7)
    stripes = head_stripes(pattern, work.head)
    keys = remote_position(stripes, work.first + tl.arange(0, S.rows), S)
    first = _remote_readers(remote_position(stripes, work.first, S), work, stripes, window, S)
    last = _remote_readers(remote_position(stripes, work.first + S.rows - 1, S), work, stripes, window, S)
    segment_start = tl.load(more) * segment
    # Steps start at multiples of their size, so that none crosses into the next segment.
    origin = tl.maximum(first.start // S.step * S.step, segment_start)
    stop = tl.minimum(last.stop, segment_start + segment)
    if origin >= stop:
        return
    readers, common = _remote_readers(keys, work, stripes, window, S), Readers(last.start, first.stop)
    steps = tl.cdiv(stop - origin, S.step)
    grad_k, grad_v = _gradients(Q, K, V, GradOut, statistics, work, keys, readers, common, origin, steps, scale, S)
    sums = _partial_sums(partials, work, tl.load(more + 1), together, S)
    sums += tl.arange(0, S.rows)[:, None] * S.width + tl.arange(0, S.width)[None, :]
    tl.store(sums, grad_k)
    tl.store(sums + S.rows * S.width, grad_v)


@triton.jit(do_not_specialize=["together", "window", "segment"])
def attention_add_remote(
    GradK: View,
    GradV: View,
    partials: tl.tensor,
    work_list: tl.tensor,
    pattern: tl.tensor,
    together: int,
    window: int,
    segment: int,
    S: tl.constexpr,
) -> None:
    """The list has a row for each tile, and then the place of its sums. The grid's third axis cuts it into steps."""
    work, more = work_row(work_list, together, 6)
    stripes = head_stripes(pattern, work.head)
    offset = tl.program_id(2) * S.step
    rows = offset + tl.arange(0, S.step)
    keys = remote_position(stripes, work.first + rows, S)
    # A step lies in one block, so all its keys have the same first reader.
    last = _remote_readers(remote_position(stripes, work.first + offset + S.step - 1, S), work, stripes, window, S)
    if last.start >= last.stop:
        return
    tokens, valid, index = work.start + keys, keys < work.length, tl.load(more)
    grad_k = load_rows(GradK, work.batch, tokens, work.head, valid, S).to(tl.float32)
    grad_v = load_rows(GradV, work.batch, tokens, work.head, valid, S).to(tl.float32)
    for part in range(last.start // segment, tl.cdiv(last.stop, segment)):
        sums = _partial_sums(partials, work, index + part, together, S)
        sums += rows[:, None] * S.width + tl.arange(0, S.width)[None, :]
        grad_k += tl.load(sums)
        grad_v += tl.load(sums + S.rows * S.width)
    store_rows(GradK, work.batch, tokens, work.head, valid, grad_k, S)
    store_rows(GradV, work.batch, tokens, work.head, valid, grad_v, S)
