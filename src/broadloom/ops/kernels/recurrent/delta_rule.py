"""The delta rule's kernels. Only the two scans take chunks in turn, and each document has a scan of its own.

In a chunk that the state S enters, with `entering`, `leaving` and `between` the decays from its start, to its end and
from token to token:

    A = strength * between * k k', below the diagonal       inverse = (1 + A)^-1
    error = v - entering * k S                              u = inverse (strength * error)
    scores = between * q k'                                 output = entering * q S + scores u
    S = entering[-1] * S + k' (leaving * u)

The names in the code are these. The order of the work follows flash-linear-attention's.
"""

import inspect
import logging
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom import ops
from broadloom.ops.kernels.launch import cdiv, next_power_of_2
from broadloom.spec.layers import delta_net

CHUNK = tl.constexpr(delta_net.CHUNK)
# The rows of a chunk's `factors`. The summed log-decay takes two, so that its differences keep their precision.
STRENGTH, ENTERING, LEAVING, TOTAL, TOTAL_REST = (tl.constexpr(row * delta_net.CHUNK) for row in range(5))
FACTORS = tl.constexpr(5 * delta_net.CHUNK)
SCAN_COLUMNS = 32  # of the state, for each program: narrow ones keep more multiprocessors busy
COLUMNS = 64  # that the other kernels take at once


class _Sizes(NamedTuple):
    HEADS: int
    GROUP: int  # value heads for each key head
    KEY: int
    VALUE: int


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, positions: Tensor, first: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if {k.shape[2], v.shape[2]} <= {16, 32, 64, 128} and (v.dtype == torch.bfloat16 or v.device.type == "cpu"):
        return _DeltaRule.apply(*(x.contiguous() for x in (q, k, v, decay, strength, positions)), first)
    _warn_of_slow_path()
    return inspect.unwrap(ops.delta_rule)(q, k, v, decay, strength, positions, first)


def delta_step(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, states: Tensor, rows: Tensor
) -> Tensor:
    sizes, output = _sizes(k, v), v.new_empty(v.shape)
    _step[len(v), sizes.HEADS, cdiv(sizes.VALUE, SCAN_COLUMNS)](
        *(x.contiguous() for x in (q, k, v, decay, strength, rows)), states, output,
        *sizes, next_power_of_2(sizes.KEY), SCAN_COLUMNS,
    )  # fmt: skip
    return output


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        q, k, v, decay, strength, positions, first = inputs
        sizes, tokens, chunks = _sizes(k, v), len(v), cdiv(len(v), CHUNK.value)
        grid, (heads, _, key, value) = (chunks, sizes.HEADS), sizes
        factors, stops = decay.new_empty((*grid, FACTORS.value)), _scan_stops(positions)
        inverses, scores = v.new_empty((2, *grid, CHUNK.value, CHUNK.value))
        states, output = v.new_empty((*grid, key, value)), v.new_empty(v.shape)
        states[0] = 0 if first is None else first
        narrow, wide = min(value, SCAN_COLUMNS), min(value, COLUMNS)
        _solve[grid](q, k, decay, strength, positions, factors, inverses, scores, tokens, *sizes)
        _scan[chunks, heads, value // narrow](
            k, v, factors, inverses, stops, states, tokens, *sizes, narrow, num_stages=3
        )
        _read[grid](q, k, v, factors, inverses, scores, states, output, tokens, *sizes, wide)
        ctx.save_for_backward(q, k, v, positions, factors, inverses, scores, stops, states)
        ctx.mark_non_differentiable(states)
        ctx.set_materialize_grads(False)
        return output, states

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        q, k, v, positions, factors, inverses, scores, stops, states = ctx.saved_tensors
        sizes, tokens, gradient, (chunks, heads, key, value) = _sizes(k, v), len(v), gradient.contiguous(), states.shape
        d_q, d_k, d_v, u, d_states, d_overlaps, d_scores = map(torch.empty_like, (q, k, v, v, states, scores, scores))
        d_decay, d_strength = factors.new_empty((2, tokens, heads))
        narrow, wide, keys = min(value, SCAN_COLUMNS), min(value, COLUMNS), min(key, COLUMNS)
        _scan_back[chunks, heads, value // narrow](
            q, k, gradient, factors, inverses, scores, stops, d_states, tokens, *sizes, narrow, num_stages=2
        )
        _value_gradients[chunks, heads](
            q, k, v, gradient, positions, factors, inverses, scores, states, d_states,
            u, d_v, d_decay, d_strength, d_overlaps, d_scores, tokens, *sizes, narrow, num_stages=1,
        )  # fmt: skip
        _key_gradients[chunks * (key // keys), k.shape[1]](
            q, k, gradient, u, d_v, factors, states, d_states, d_overlaps, d_scores, d_q, d_k, tokens,
            *sizes, keys, wide, num_stages=1,
        )  # fmt: skip
        return d_q, d_k, d_v, d_decay, d_strength, None, None


@cache
def _warn_of_slow_path() -> None:
    reason = "its kernels take bf16, and heads of 16, 32, 64 or 128"
    logging.getLogger(__name__).warning(f"The delta rule runs in plain torch, which is slow, because {reason}.")


def _sizes(k: Tensor, v: Tensor) -> _Sizes:
    return _Sizes(v.shape[1], v.shape[1] // k.shape[1], k.shape[2], v.shape[2])


def _scan_stops(positions: Tensor) -> Tensor:
    """A chunk's scan takes the chunks whose last token's document starts in it. This is the chunk after those."""
    chunks = torch.arange(cdiv(len(positions), CHUNK.value), device=positions.device)
    lasts = (chunks * CHUNK.value + CHUNK.value - 1).clamp_(max=len(positions) - 1)
    return torch.searchsorted((lasts - positions[lasts]).clamp_(min=0) // CHUNK.value, chunks, right=True)


@triton.jit
def _rows(chunk, head, column, tokens, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Some columns of a chunk's tokens in a [tokens, HEADS, DIM] tensor: their places, and which exist."""
    token = chunk.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)[:, None]
    return (token * HEADS + head) * DIM + column[None, :], token < tokens


@triton.jit
def _load_rows(x, chunk, head, column, tokens, HEADS: tl.constexpr, DIM: tl.constexpr):
    places, inside = _rows(chunk, head, column, tokens, HEADS, DIM)
    return tl.load(x + places, inside, 0.0)


@triton.jit
def _store_rows(x, values, chunk, head, column, tokens, HEADS: tl.constexpr, DIM: tl.constexpr):
    places, inside = _rows(chunk, head, column, tokens, HEADS, DIM)
    tl.store(x + places, values.to(x.dtype.element_ty), inside)


@triton.jit
def _square(item):
    """`item` counts the heads of all chunks."""
    index = tl.arange(0, CHUNK)
    return item * CHUNK * CHUNK + index[:, None] * CHUNK + index[None, :]


@triton.jit
def _state(item, row, column, KEY: tl.constexpr, VALUE: tl.constexpr):
    return item * KEY * VALUE + row[:, None] * VALUE + column[None, :]


@triton.jit
def _factor(factors, item, ROW: tl.constexpr):
    return tl.load(factors + item * FACTORS + ROW + tl.arange(0, CHUNK))[:, None]


@triton.jit
def _between(total, rest, position):
    index = tl.arange(0, CHUNK)
    age, exponent = index[:, None] - index[None, :], total[:, None] - total[None, :] + (rest[:, None] - rest[None, :])
    return tl.exp(tl.where((age >= 0) & (age <= position[:, None]), exponent, -float("inf")))


@triton.jit
def _corrections(k, v, state, inverse, strength, entering):
    return tl.dot(inverse, (strength * (v.to(tl.float32) - entering * tl.dot(k, state))).to(k.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _solve(
    Q, K, decay, strengths, positions, factors, inverses, scores, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    """All that doesn't depend on the state."""
    chunk, head, index = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, CHUNK)
    item, token = chunk * HEADS + head, chunk * CHUNK + index
    position = tl.load(positions + token, token < tokens, 0).to(tl.int32)
    strength = tl.load(strengths + token * HEADS + head, token < tokens, 0.0)
    exact = tl.cumsum(tl.load(decay + token * HEADS + head, token < tokens, 0.0).to(tl.float64), 0)
    total = exact.to(tl.float32)
    rest = (exact - total.to(tl.float64)).to(tl.float32)
    between, row, column = _between(total, rest, position), index[:, None], index[None, :]
    own = factors + item * FACTORS + index
    tl.store(own + STRENGTH, strength)
    tl.store(own + ENTERING, tl.where(position > index, tl.exp(total), 0.0))
    tl.store(own + LEAVING, tl.sum(tl.where(row == CHUNK - 1, between, 0.0), 0))
    tl.store(own + TOTAL, total)
    tl.store(own + TOTAL_REST, rest)

    q = _load_rows(Q, chunk, head // GROUP, tl.arange(0, KEY), tokens, HEADS // GROUP, KEY)
    k = _load_rows(K, chunk, head // GROUP, tl.arange(0, KEY), tokens, HEADS // GROUP, KEY)
    tl.store(scores + _square(item), (between * tl.dot(q, k.T)).to(k.dtype))
    overlaps = tl.where(row > column, strength[:, None] * between * tl.dot(k, k.T), 0.0)
    # The inverses of two blocks on the diagonal, and the corner between them, give that of a block twice the size.
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -overlaps, 0.0))
    for level in tl.static_range(1, 6):
        corners = tl.where((row ^ column) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    tl.store(inverses + _square(item), inverse.to(k.dtype))


@triton.jit
def _scan_span(stops):
    """The first chunk of this program's scan, and the one after its last. They are equal if there is none."""
    start = tl.program_id(0)
    is_first = tl.load(stops + start - 1, start > 0, 0) == start
    return start, tl.where(is_first, tl.load(stops + start).to(tl.int32), start)


@triton.jit(do_not_specialize=["tokens"])
def _scan(
    K, V, factors, inverses, stops, states, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The state that enters each chunk. Where a document starts, the one before leaves no trace in the next."""
    start, stop = _scan_span(stops)
    if start == stop:
        return
    head, row, column = tl.program_id(1), tl.arange(0, KEY), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    state = tl.load(states + _state(head, row, column, KEY, VALUE), start == 0, 0.0).to(tl.float32)
    for turn in range(start, tl.minimum(stop, tl.num_programs(0) - 1)):
        chunk = tl.cast(turn, tl.int64)
        item = chunk * HEADS + head
        k = _load_rows(K, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
        v = _load_rows(V, chunk, head, column, tokens, HEADS, VALUE)
        strength, entering = _factor(factors, item, STRENGTH), _factor(factors, item, ENTERING)
        u = _corrections(k, v, state.to(k.dtype), tl.load(inverses + _square(item)), strength, entering)
        state *= tl.load(factors + item * FACTORS + ENTERING + CHUNK - 1)
        state = tl.dot(k.T, (_factor(factors, item, LEAVING) * u).to(k.dtype), state)
        tl.store(states + _state(item + HEADS, row, column, KEY, VALUE), state.to(k.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _read(
    Q, K, V, factors, inverses, scores, states, output, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    chunk, head, row = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, KEY)
    item = chunk * HEADS + head
    q = _load_rows(Q, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
    k = _load_rows(K, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
    inverse, score = tl.load(inverses + _square(item)), tl.load(scores + _square(item))
    strength, entering = _factor(factors, item, STRENGTH), _factor(factors, item, ENTERING)
    for first in tl.static_range(0, VALUE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        state = tl.load(states + _state(item, row, column, KEY, VALUE))
        v = _load_rows(V, chunk, head, column, tokens, HEADS, VALUE)
        u = _corrections(k, v, state, inverse, strength, entering)
        mixed = tl.dot(score, u.to(k.dtype), entering * tl.dot(q, state))
        _store_rows(output, mixed, chunk, head, column, tokens, HEADS, VALUE)


@triton.jit(do_not_specialize=["tokens"])
def _scan_back(
    Q, K, gradients, factors, inverses, scores, stops, d_states, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradient of the state that leaves each chunk. It starts from the chunk in which the document ends."""
    start, stop = _scan_span(stops)
    if start == stop:
        return
    head, row, column = tl.program_id(1), tl.arange(0, KEY), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    last, d_state = tl.minimum(stop, tl.num_programs(0) - 1), tl.zeros((KEY, COLUMNS), tl.float32)
    if last < stop:
        nothing = tl.zeros((KEY, COLUMNS), d_states.dtype.element_ty)
        tl.store(d_states + _state(last.to(tl.int64) * HEADS + head, row, column, KEY, VALUE), nothing)
    for turn in range(last - start):
        chunk = (last - turn).to(tl.int64)
        item = chunk * HEADS + head
        q = _load_rows(Q, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
        k = _load_rows(K, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
        gradient = _load_rows(gradients, chunk, head, column, tokens, HEADS, VALUE)
        inverse, score = tl.load(inverses + _square(item)), tl.load(scores + _square(item))
        entering = _factor(factors, item, ENTERING)
        d_u = tl.dot(score.T, gradient, _factor(factors, item, LEAVING) * tl.dot(k, d_state.to(k.dtype)))
        d_error = _factor(factors, item, STRENGTH) * tl.dot(inverse.T, d_u.to(k.dtype))
        d_state *= tl.load(factors + item * FACTORS + ENTERING + CHUNK - 1)
        d_state = tl.dot(q.T, (entering * gradient).to(k.dtype), d_state)
        d_state = tl.dot(k.T, (-entering * d_error).to(k.dtype), d_state)
        tl.store(d_states + _state(item - HEADS, row, column, KEY, VALUE), d_state.to(k.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _value_gradients(
    Q, K, V, gradients, positions, factors, inverses, scores, states, d_states,
    U, d_V, d_decay, d_strengths, d_overlaps, d_scores, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradients of v, the decays and the strengths, and for the next kernel u and those of k k' and q k'."""
    chunk, head, row, index = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, KEY), tl.arange(0, CHUNK)
    item, token = chunk * HEADS + head, chunk * CHUNK + index
    q = _load_rows(Q, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
    k = _load_rows(K, chunk, head // GROUP, row, tokens, HEADS // GROUP, KEY)
    inverse, score = tl.load(inverses + _square(item)), tl.load(scores + _square(item))
    strength, entering = _factor(factors, item, STRENGTH), _factor(factors, item, ENTERING)
    leaving = _factor(factors, item, LEAVING)
    d_score, d_overlap = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_strength, d_entering = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)  # the decays' are by logs
    d_leaving, d_passing = tl.zeros((CHUNK,), tl.float32), tl.zeros((KEY,), tl.float32)
    for first in range(0, VALUE, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        places = _state(item, row, column, KEY, VALUE)
        state, d_state = tl.load(states + places), tl.load(d_states + places)
        v = _load_rows(V, chunk, head, column, tokens, HEADS, VALUE)
        gradient = _load_rows(gradients, chunk, head, column, tokens, HEADS, VALUE)
        recalled = entering * tl.dot(k, state)
        error = v.to(tl.float32) - recalled
        u = tl.dot(inverse, (strength * error).to(k.dtype))
        d_u = leaving * tl.dot(k, d_state)
        d_leaving += tl.sum(d_u * u, 1)
        d_written = tl.dot(inverse.T, tl.dot(score.T, gradient, d_u).to(k.dtype))
        d_strength += tl.sum(d_written * error, 1)
        d_entering += tl.sum(entering * tl.dot(q, state) * gradient - strength * d_written * recalled, 1)
        d_passing += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
        d_score = tl.dot(gradient, u.to(k.dtype).T, d_score)
        d_overlap = tl.dot((-d_written).to(k.dtype), u.to(k.dtype).T, d_overlap)
        _store_rows(U, u, chunk, head, column, tokens, HEADS, VALUE)
        _store_rows(d_V, strength * d_written, chunk, head, column, tokens, HEADS, VALUE)

    own, below = factors + item * FACTORS, index[:, None] > index[None, :]
    position = tl.load(positions + token, token < tokens, 0).to(tl.int32)
    between = _between(tl.load(own + TOTAL + index), tl.load(own + TOTAL_REST + index), position)
    d_overlap = tl.where(below, d_overlap * between, 0.0)
    tl.store(d_overlaps + _square(item), (strength * d_overlap).to(k.dtype))
    tl.store(d_scores + _square(item), (d_score * between).to(k.dtype))
    d_overlap *= tl.dot(k, k.T)
    tl.store(d_strengths + token * HEADS + head, d_strength + tl.sum(d_overlap, 1), token < tokens)
    # A token's decay lies between each later token, or itself, and each earlier one.
    d_between = tl.where(below, strength * d_overlap + d_score * tl.load(scores + _square(item)), 0.0)
    d_total = d_entering + tl.sum(d_between, 1) - tl.sum(d_between, 0)
    later, earlier = tl.where(below, 0.0, d_total[None, :]), tl.where(below, d_leaving[None, :], 0.0)
    d_log = tl.sum(later + earlier, 1) + tl.sum(d_passing) * tl.load(own + ENTERING + CHUNK - 1)
    tl.store(d_decay + token * HEADS + head, d_log, token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _key_gradients(
    Q, K, gradients, U, d_V, factors, states, d_states, d_overlaps, d_scores, d_Q, d_K, tokens,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Of some channels of q and k, summed over the value heads that share them."""
    chunk, key_head = (tl.program_id(0) // (KEY // ROWS)).to(tl.int64), tl.program_id(1)
    row = tl.program_id(0) % (KEY // ROWS) * ROWS + tl.arange(0, ROWS)
    q = _load_rows(Q, chunk, key_head, row, tokens, HEADS // GROUP, KEY)
    k = _load_rows(K, chunk, key_head, row, tokens, HEADS // GROUP, KEY)
    d_q, d_k = tl.zeros((CHUNK, ROWS), tl.float32), tl.zeros((CHUNK, ROWS), tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        item = chunk * HEADS + head
        entering, leaving = _factor(factors, item, ENTERING), _factor(factors, item, LEAVING)
        for first in tl.static_range(0, VALUE, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            places = _state(item, row, column, KEY, VALUE)
            state, d_state = tl.load(states + places), tl.load(d_states + places)
            gradient = entering * _load_rows(gradients, chunk, head, column, tokens, HEADS, VALUE)
            d_recalled = -entering * _load_rows(d_V, chunk, head, column, tokens, HEADS, VALUE)
            left = leaving * _load_rows(U, chunk, head, column, tokens, HEADS, VALUE)
            d_q = tl.dot(gradient.to(k.dtype), state.T, d_q)
            d_k = tl.dot(left.to(k.dtype), d_state.T, tl.dot(d_recalled.to(k.dtype), state.T, d_k))
        d_overlap, d_score = tl.load(d_overlaps + _square(item)), tl.load(d_scores + _square(item))
        d_q = tl.dot(d_score, k, d_q)
        d_k = tl.dot(d_score.T, q, tl.dot(d_overlap.T, k, tl.dot(d_overlap, k, d_k)))
    _store_rows(d_Q, d_q, chunk, key_head, row, tokens, HEADS // GROUP, KEY)
    _store_rows(d_K, d_k, chunk, key_head, row, tokens, HEADS // GROUP, KEY)


@triton.jit
def _step(
    Q, K, V, decay, strength, rows, states, output,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    item, row, column = token * HEADS + head, tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    q = tl.load(Q + item // GROUP * KEY + row, row < KEY, 0.0).to(tl.float32)[:, None]
    k = tl.load(K + item // GROUP * KEY + row, row < KEY, 0.0).to(tl.float32)[:, None]
    v = tl.load(V + item * VALUE + column, column < VALUE, 0.0).to(tl.float32)
    places = states + _state(tl.load(rows + token) * HEADS + head, row, column, KEY, VALUE)
    inside = (row < KEY)[:, None] & (column < VALUE)[None, :]
    state = tl.load(places, inside, 0.0) * tl.exp(tl.load(decay + item))
    state += k * (tl.load(strength + item) * (v - tl.sum(k * state, 0)))[None, :]
    tl.store(places, state, inside)
    tl.store(output + item * VALUE + column, tl.sum(q * state, 0), column < VALUE)
