"""Sampling kernels. A draw reads the logits once, and top-k and top-p search for a bound with no sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv, next_power_of_2
from broadloom.ops.logits import sampling
from broadloom.ops.logits.sampling import Choice, Progress

CHUNK, COLDEST, IDLE = map(tl.constexpr, (sampling.CHUNK, sampling.COLDEST, sampling.IDLE))
STRIDE, FIRST_MIXER, SECOND_MIXER = (tl.constexpr(number + 2**64) for number in (sampling.STRIDE, *sampling.MIXERS))
LOWEST = tl.constexpr(-3e38)
SUMMED_TOGETHER = 4  # chunks
SEARCH_TILE, SEARCH_WARPS = 4096, 16
UNALIGNED = ["keys", "positions", "temperatures", "top_ks", "top_ps"]  # rows of one table, of any width


def lowest_kept(logits: Tensor, choice: Choice) -> Tensor:
    lowest = logits.new_empty(len(logits), dtype=torch.float32)
    _lowest_kept[(len(logits),)](
        logits, logits.stride(0), choice.temperature, choice.top_k, choice.top_p, lowest, logits.shape[1],
        BITS=16 if logits.dtype == torch.bfloat16 else 32, TILE=SEARCH_TILE, num_warps=SEARCH_WARPS,
    )  # fmt: skip
    return lowest


def draw(logits: Tensor, choice: Choice, lowest: Tensor | None) -> tuple[Tensor, Tensor]:
    (rows, size), chunks = logits.shape, cdiv(logits.shape[1], sampling.CHUNK)
    sums = logits.new_empty((rows, 3, chunks), dtype=torch.float32)
    tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=torch.float32)
    shared = (logits, logits.stride(0), choice.temperature, lowest, sums)
    _sum_chunks[(rows, cdiv(chunks, SUMMED_TOGETHER))](*shared, size, chunks, SUMMED_TOGETHER)
    _draw[(rows,)](
        *shared, choice.key, choice.position, tokens, logprobs, size, chunks, next_power_of_2(chunks), num_warps=8
    )
    return tokens, logprobs


def move_on(tokens: Tensor, logprobs: Tensor, rows: Progress, drawn: Tensor) -> None:
    stops = rows.stops if len(rows.stops) else None
    sizes = len(tokens), len(rows.stops), rows.stops.stride(0), drawn.stride(0)
    _move_on[(cdiv(len(tokens), 128),)](tokens, logprobs, *rows[:3], stops, drawn, *sizes)


@triton.jit(
    do_not_specialize=["count", "stop_count", "stop_stride", "drawn_stride"],
    do_not_specialize_on_alignment=["fed", "positions", "lasts", "stops"],
)
def _move_on(tokens, logprobs, fed, positions, lasts, stops, drawn, count, stop_count, stop_stride, drawn_stride):
    row = tl.program_id(0) * 128 + tl.arange(0, 128)
    inside = row < count
    token, position = tl.load(tokens + row, inside), tl.load(positions + row, inside)
    ended = (position == tl.load(lasts + row, inside)) | (position == IDLE)
    if stops is not None:
        for stop in range(stop_count):
            ended |= tl.load(stops + stop * stop_stride + row, inside) == token
    tl.store(fed + row, token, inside)
    tl.store(positions + row, tl.where(ended, IDLE, position + 1), inside)
    tl.store(drawn + row, token.to(tl.float64), inside)
    tl.store(drawn + drawn_stride + row, tl.load(logprobs + row, inside).to(tl.float64), inside)


@triton.jit
def _coldness(temperature):
    return 1 / tl.where(temperature > 0, tl.maximum(temperature.to(tl.float32), COLDEST), 1.0)


@triton.jit
def _gumbel(key, position, index):
    x = key.to(tl.uint64) + ((position << 24) + index).to(tl.uint64) * STRIDE
    x = (x ^ (x >> 30)) * FIRST_MIXER
    x = (x ^ (x >> 27)) * SECOND_MIXER
    uniform = (((x ^ (x >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log((-tl.log(uniform)).to(tl.float32))


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def _sum_chunks(
    logits, stride, temperatures, lowest, sums, SIZE: tl.constexpr, CHUNKS: tl.constexpr, TOGETHER: tl.constexpr
):
    """Each chunk's largest logit and, relative to that, the weight of all its tokens and of those that are kept."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row * stride + token, token < SIZE, float("-inf")).to(tl.float32)
    highest = tl.maximum(tl.max(x, 1), LOWEST)
    weights = tl.exp((x - highest[:, None]) * _coldness(tl.load(temperatures + row)))
    total = tl.sum(weights, 1)
    kept = total if lowest is None else tl.sum(tl.where(x >= tl.load(lowest + row), weights, 0.0), 1)
    sums += row * 3 * CHUNKS + chunk
    tl.store(sums, highest, chunk < CHUNKS)
    tl.store(sums + CHUNKS, total, chunk < CHUNKS)
    tl.store(sums + 2 * CHUNKS, kept, chunk < CHUNKS)


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def _draw(
    logits, stride, temperatures, lowest, sums, keys, positions, tokens, logprobs,
    SIZE: tl.constexpr, CHUNKS: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row, chunks, within = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED), tl.arange(0, CHUNK)
    key, position, temperature = tl.load(keys + row), tl.load(positions + row), tl.load(temperatures + row)
    coldness = _coldness(temperature)
    sums += row * 3 * CHUNKS + chunks
    highests = tl.load(sums, chunks < CHUNKS, LOWEST)
    highest = tl.max(highests, 0)
    levels = (highests - highest) * coldness
    total = tl.sum(tl.load(sums + CHUNKS, chunks < CHUNKS, 0.0) * tl.exp(levels), 0)
    noisy = levels + tl.log(tl.load(sums + 2 * CHUNKS, chunks < CHUNKS, 0.0)) + _gumbel(key, position, CHUNK + chunks)
    first = tl.minimum(tl.argmax(tl.where(temperature > 0, noisy, highests), 0), CHUNKS - 1) * CHUNK

    logits += row * stride
    x = tl.load(logits + first + within, first + within < SIZE, float("-inf")).to(tl.float32)
    noisy = (x - highest) * coldness + _gumbel(key, position, within)
    if lowest is not None:
        noisy = tl.where(x >= tl.load(lowest + row), noisy, float("-inf"))
    token = tl.minimum(first + tl.argmax(tl.where(temperature > 0, noisy, x), 0), SIZE - 1)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token).to(tl.float32) - highest) * coldness - tl.log(total))


@triton.jit
def _number(rank):
    """The fp32 number with this rank among all of them, from the most negative one up."""
    return tl.where(rank >= 2**31, rank - 2**31, 2**32 - 1 - rank).to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _bound(
    logits,
    lowest,
    highest,
    coldness,
    wanted,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
):
    """The largest bound at or above which `wanted` tokens lie, or with SHARE that share of the weight.

    Each pass over the row tries three bounds, and so finds two more bits.
    """
    rank = tl.zeros([], tl.int64)
    for found in range(0, BITS, 2):
        step = tl.full([], 1, tl.int64) << (30 - found)
        first, second, third = _number(rank + step), _number(rank + 2 * step), _number(rank + 3 * step)
        total = tl.zeros([TILE], tl.float32)
        low, middle, high = total, total, total
        for start in tl.range(0, SIZE, TILE, num_stages=4):
            token = start + tl.arange(0, TILE)
            x = tl.load(logits + token, token < SIZE, float("-inf")).to(tl.float32)
            weight = tl.full([TILE], 1.0, tl.float32)
            if SHARE:
                weight = tl.where(x >= lowest, tl.exp((x - highest) * coldness), 0.0)
                total += weight
            low += tl.where(x >= first, weight, 0.0)
            middle += tl.where(x >= second, weight, 0.0)
            high += tl.where(x >= third, weight, 0.0)
        enough = wanted * tl.sum(total, 0) if SHARE else wanted
        passed = (tl.sum(low, 0) >= enough).to(tl.int64) + (tl.sum(middle, 0) >= enough) + (tl.sum(high, 0) >= enough)
        rank += step * passed
    return tl.where(rank >= 2**23, _number(rank), float("-inf"))  # the ranks below are -inf and NaNs


@triton.jit(do_not_specialize_on_alignment=UNALIGNED)
def _lowest_kept(
    logits, stride, temperatures, top_ks, top_ps, out, SIZE: tl.constexpr, BITS: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    lowest = tl.full([], float("-inf"), tl.float32)
    if (top_k > 0) & (top_k < SIZE):
        lowest = _bound(logits, lowest, 0.0, 0.0, top_k.to(tl.float32), False, SIZE, BITS, TILE)
    if top_p < 1:
        highests = tl.full([TILE], LOWEST, tl.float32)
        for start in tl.range(0, SIZE, TILE, num_stages=4):
            token = start + tl.arange(0, TILE)
            highests = tl.maximum(highests, tl.load(logits + token, token < SIZE, float("-inf")).to(tl.float32))
        coldness, share = _coldness(tl.load(temperatures + row)), tl.maximum(top_p.to(tl.float32), COLDEST)
        lowest = tl.maximum(
            lowest, _bound(logits, lowest, tl.max(highests, 0), coldness, share, True, SIZE, BITS, TILE)
        )
    tl.store(out + row, lowest)
