"""Kernels of `ops.mixture.ranks`."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv, next_power_of_2
from broadloom.ops.mixture.ranks import Destinations

_TOKENS_AT_ONCE = tl.constexpr(1024)


def place_tokens(chosen: Tensor, experts: int, places: Tensor, counts: Tensor) -> None:
    (tokens, top_k), ranks, chosen = chosen.shape, len(counts), chosen.contiguous()
    sizes = tokens, experts, top_k, next_power_of_2(top_k)
    _count_tokens[(ranks,)](chosen, counts, *sizes, num_warps=8)
    _place_tokens[(ranks,)](chosen, counts, places, *sizes, next_power_of_2(ranks), num_warps=8)


def copy_to_rows(x: Tensor, to: Destinations, rows: Tensor, noted: tuple[Tensor, ...] = ()) -> None:
    (tokens, ranks), width, top_k = to.places.shape, x.shape[1], noted[0].shape[1] if noted else 1
    columns, three = min(next_power_of_2(width), 2048), tuple(each.contiguous() for each in noted) or (None,) * 3
    _copy_to_rows[(tokens, cdiv(width, columns))](
        x.contiguous(), to.places, rows, *three, ranks, to.experts, top_k, next_power_of_2(top_k), width, columns
    )


@triton.jit
def _hits(chosen, token, tokens, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr):
    """How many of each token's choices are of this program's rank."""
    column = tl.arange(0, PADDED_K)[None, :]
    choice = tl.load(chosen + token[:, None] * TOP_K + column, (token[:, None] < tokens) & (column < TOP_K), -1)
    local = choice - tl.program_id(0) * EXPERTS
    return tl.sum(((local >= 0) & (local < EXPERTS)).to(tl.int32), 1)


@triton.jit(do_not_specialize=["tokens"])
def _count_tokens(chosen, counts, tokens, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr):
    going, choices = tl.zeros((_TOKENS_AT_ONCE,), tl.int32), tl.zeros((_TOKENS_AT_ONCE,), tl.int32)
    for first in range(0, tokens, _TOKENS_AT_ONCE):
        hits = _hits(chosen, first + tl.arange(0, _TOKENS_AT_ONCE), tokens, EXPERTS, TOP_K, PADDED_K)
        going, choices = going + tl.minimum(hits, 1), choices + hits
    tl.store(counts + 2 * tl.program_id(0), tl.sum(going))
    tl.store(counts + 2 * tl.program_id(0) + 1, tl.sum(choices))


@triton.jit(do_not_specialize=["tokens"])
def _place_tokens(
    chosen, counts, places, tokens, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, PADDED_K: tl.constexpr,
    PADDED_RANKS: tl.constexpr,
):  # fmt: skip
    rank, other = tl.program_id(0), tl.arange(0, PADDED_RANKS)
    row = tl.sum(tl.load(counts + 2 * other, other < rank, 0))
    for first in range(0, tokens, _TOKENS_AT_ONCE):
        token = first + tl.arange(0, _TOKENS_AT_ONCE)
        goes = tl.minimum(_hits(chosen, token, tokens, EXPERTS, TOP_K, PADDED_K), 1)
        tl.store(places + token * tl.num_programs(0) + rank, (row + tl.cumsum(goes, 0)) * goes - 1, token < tokens)
        row += tl.sum(goes)


@triton.jit
def _copy_to_rows(
    x, places, rows, chosen, weights, notes, RANKS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values, slot = tl.load(x + token * WIDTH + column, column < WIDTH), tl.arange(0, PADDED_K)
    if notes is not None:
        choice = tl.load(chosen + token * TOP_K + slot, slot < TOP_K)
        weight = tl.load(weights + token * TOP_K + slot, slot < TOP_K)
    for rank in tl.static_range(RANKS):
        place = tl.load(places + token * RANKS + rank).to(tl.int64)
        tl.store(rows + place * WIDTH + column, values, (place >= 0) & (column < WIDTH))
        if notes is not None:
            note, inside = notes + place * 2 * TOP_K + slot, (place >= 0) & (slot < TOP_K) & (tl.program_id(1) == 0)
            tl.store(note, (choice - rank * EXPERTS).to(tl.float32), inside)
            tl.store(note + TOP_K, weight, inside)
