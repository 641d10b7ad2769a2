"""One step of attention over a KV cache, split along the keys as in Flash-Decoding (Dao and others, 2023).

The step is bound by memory. A head's slots are contiguous and the order of keys doesn't matter, so each program streams
one stretch of them, once for all the query heads of its group. Lengths are read on the device and no grid depends on
them, so a CUDA graph can replay the step.
"""
# mypy: allow-untyped-defs

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.attention.decode import Store

MAX_SPLITS = 64
LOWEST = tl.constexpr(-1e30)  # a finite start for running maxima, so that a stretch with no keys gives zeros, not NaN


@dataclass(frozen=True)
class Tuning:
    tile_bytes: int = 16384  # of keys
    programs_per_processor: int = 2
    warps: int = 4
    stages: int = 3


def decode(store: Store, q: Tensor, k: Tensor, v: Tensor, scale: float, tuning: Tuning = Tuning()) -> Tensor:
    slots, (batch, heads, dim), kv_heads = store.slots, q.shape, k.shape[1]
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    padded = max(16, triton.next_power_of_2(dim))
    tile = max(16, min(128, tuning.tile_bytes // (padded * q.element_size())))
    splits = _splits(store, tile, tuning.programs_per_processor * _processors(q.device))
    parts = q.new_empty(batch, heads, splits, dim, dtype=torch.float32)
    sums = q.new_empty(batch, heads, splits, dtype=torch.float32)
    out = q.new_empty(batch, heads, dim)
    stored = (store.keys, store.values, store.owners, store.lengths, slots.slot)
    sizes = (store.keys.shape[1], slots.slot.shape[1], store.max_tokens)
    shape = {"BLOCK": slots.block, "DIM": dim, "PADDED": padded}
    mask = None if slots.mask is None else slots.mask.view(torch.uint8)

    with torch.cuda.device(q.device.index if q.is_cuda else -1):
        _store[(batch, kv_heads)](k, v, *k.stride()[:2], *v.stride()[:2], *stored, *sizes, **shape, num_warps=1)
        _attend[(batch * kv_heads, splits)](
            *(q, q.stride(0), q.stride(1), parts, sums, *stored, slots.first, slots.used, slots.last_reader),
            *(mask, 0 if mask is None else mask.stride(0), *sizes, slots.window or store.max_tokens),
            scale * math.log2(math.e),
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            ROWS=max(16, triton.next_power_of_2(heads // kv_heads)),
            TILE=tile,
            ALL_READ=slots.all_read,
            **shape,
            num_warps=tuning.warps,
            num_stages=tuning.stages,
        )
        _combine[(batch, heads)](parts, sums, out, store.lengths, splits, SPLITS=MAX_SPLITS, DIM=dim, PADDED=padded)
    return out


def _splits(store: Store, tile: int, programs: int) -> int:
    """So many that the largest head's stretches are each one program's fair share of the whole cache."""
    batch, total, block, _ = store.keys.shape
    largest = max(store.slots.counts)
    return max(1, min(programs * largest // (batch * total), largest * block // (2 * tile), MAX_SPLITS))


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16


@triton.jit(do_not_specialize=["slot_count", "blocks", "max_tokens"])
def _store(
    k, v, k_row, k_head, v_row, v_head, keys, values, owners, lengths, slot_table, slot_count, blocks, max_tokens,
    BLOCK: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.minimum(tl.load(lengths + row), max_tokens - 1)
    slot = tl.load(slot_table + head * blocks + position // BLOCK)
    if slot >= 0:
        home = row * slot_count + slot
        dims = tl.arange(0, PADDED)
        place = (home * BLOCK + position % BLOCK) * DIM + dims
        tl.store(keys + place, tl.load(k + row * k_row + head * k_head + dims, dims < DIM), dims < DIM)
        tl.store(values + place, tl.load(v + row * v_row + head * v_head + dims, dims < DIM), dims < DIM)
        tl.store(owners + home, position // BLOCK)


@triton.jit(do_not_specialize=["mask_head", "slot_count", "blocks", "max_tokens", "window"])
def _attend(
    q, q_row, q_head, parts, sums, keys, values, owners, lengths, slot_table, first_table, used_table, last_readers,
    mask, mask_head, slot_count, blocks, max_tokens, window, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, ALL_READ: tl.constexpr,
    BLOCK: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """One stretch of one head's slots: its normalised output, and the base-2 log of its sum of weights."""
    row, head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    position = tl.minimum(tl.load(lengths + row), max_tokens - 1)
    block = position // BLOCK
    first = tl.load(first_table + head)
    filled = tl.load(used_table + head * blocks + block) * BLOCK
    stretch = tl.cdiv(tl.cdiv(filled, TILE), splits) * TILE
    start, stop = split * stretch, tl.minimum(split * stretch + stretch, filled)
    newest = (tl.load(slot_table + head * blocks + block) - first) * BLOCK
    home = row * slot_count + first

    group, dims = tl.arange(0, ROWS), tl.arange(0, PADDED)
    in_group = (group < GROUP)[:, None] & (dims < DIM)
    queries = tl.load(q + row * q_row + (head * GROUP + group)[:, None] * q_head + dims, in_group, 0.0)
    highest = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, PADDED], tl.float32)
    for offset in range(start, stop, TILE):
        tokens = offset + tl.arange(0, TILE)
        wanted = tokens < stop
        if ALL_READ:  # all but the unwritten end of the newest block
            visible = wanted & ((tokens <= newest + position % BLOCK) | (tokens >= newest + BLOCK))
        else:
            owner = tl.load(owners + home + tokens // BLOCK, wanted, -1)
            age = position - (owner * BLOCK + tokens % BLOCK)
            visible = (owner >= 0) & (age >= 0) & (age < window)
            visible &= tl.load(last_readers + head * blocks + owner, owner >= 0, -1) >= block
            if mask is not None:
                visible &= tl.load(mask + head.to(tl.int64) * mask_head + block * blocks + owner, visible, 0) != 0
                wanted = visible  # blocks kept for a later query cost no traffic now
        places = (home * BLOCK + offset) * DIM + (tl.arange(0, TILE)[:, None] * DIM + dims)
        loaded = wanted[:, None] & (dims < DIM)
        scores = tl.dot(queries, tl.trans(tl.load(keys + places, loaded, 0.0)), input_precision="ieee") * scale
        scores = tl.where(visible[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        tile = tl.load(values + places, loaded, 0.0)
        output = tl.dot(weights.to(tile.dtype), tile, output * decay[:, None], input_precision="ieee")
        highest, total = higher, total * decay + tl.sum(weights, 1)

    total = tl.where(total > 0, total, 1.0)
    part = (tl.program_id(0).to(tl.int64) * GROUP + group) * splits + split
    tl.store(parts + part[:, None] * DIM + dims, output / total[:, None], in_group)
    tl.store(sums + part, highest + tl.log2(total), group < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _combine(parts, sums, out, lengths, splits, SPLITS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr):
    row, head = tl.program_id(0), tl.program_id(1)
    query = row.to(tl.int64) * tl.num_programs(1) + head
    split, dims = tl.arange(0, SPLITS), tl.arange(0, PADDED)
    logs = tl.load(sums + query * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    outputs = tl.load(
        parts + (query * splits + split)[:, None] * DIM + dims, (split < splits)[:, None] & (dims < DIM), 0.0
    )
    tl.store(out + query * DIM + dims, tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0), dims < DIM)
    if head == 0:
        tl.store(lengths + row, tl.load(lengths + row) + 1)
