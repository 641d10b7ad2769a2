"""Where in a KV cache each block of keys lives.

A block is needed from its first token until the last query that reads it. It takes the lowest free slot of its head,
and gives it back after that query. So a head has exactly as many slots as it ever needs at once, and nothing is moved:
a window's blocks go round in a ring, and a stripe's blocks stay where they were written.
"""

import heapq
from collections import defaultdict
from itertools import accumulate
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from broadloom.attention.patterns import BlockPattern, LocalStride, Pattern

PLAIN_BLOCK = 16  # tokens in a slot when there is no pattern


class Slots:
    """Constant tables of shape [kv heads, blocks]. The heads' slots lie end to end, in unequal numbers."""

    def __init__(
        self, pattern: Pattern | None, window: int | None, kv_heads: int, max_tokens: int, device: torch.device
    ) -> None:
        self.block = PLAIN_BLOCK if pattern is None else pattern.block
        self.window = window
        blocks = -(-max_tokens // self.block)
        last_reader = _last_readers(pattern, window, kv_heads, blocks, self.block)
        own = _assign_all(last_reader)
        used = own.cummax(dim=1).values + 1
        self.counts: list[int] = used[:, -1].tolist()
        first = torch.tensor([0, *accumulate(self.counts)][:-1])

        self.host_slot = torch.where(own >= 0, own + first[:, None], -1)  # -1: no query reads this block
        self.host_last_reader = last_reader  # the last block of queries that reads this block
        self.slot, self.last_reader = self.host_slot.to(device, torch.int32), last_reader.to(device, torch.int32)
        self.used = used.to(device, torch.int32)  # how many of its slots a head has filled by this block
        self.first = first.to(device, torch.int32)  # [kv heads]
        self.mask = None  # a BlockPattern's, as [kv heads, blocks, blocks]
        if isinstance(pattern, BlockPattern):
            self.mask = pattern.mask[:, :blocks, :blocks].contiguous().to(device).expand(kv_heads, -1, -1)

    @property
    def all_read(self) -> bool:
        """Whether a query reads every filled slot. It does if each freed slot goes straight to the newest block."""
        return self.window is None and self.mask is None


_shared: WeakValueDictionary[tuple[object, ...], Slots] = WeakValueDictionary()


def shared_slots(
    pattern: Pattern | None, window: int | None, kv_heads: int, max_tokens: int, device: torch.device
) -> Slots:
    """The layers of a model use the same tables."""
    key = (pattern, window, kv_heads, max_tokens, device)
    slots = _shared.get(key) or Slots(*key)
    _shared[key] = slots
    return slots


def _last_readers(pattern: Pattern | None, window: int | None, kv_heads: int, blocks: int, block: int) -> Tensor:
    index = torch.arange(blocks)
    reach = blocks if window is None else (block + window - 2) // block
    last = (index + reach).clamp(max=blocks - 1).expand(kv_heads, -1)
    if isinstance(pattern, LocalStride):
        forever = pattern.keeps_forever(torch.arange(kv_heads)[:, None], index, kv_heads)
        return torch.where(forever, last, last.minimum(index + pattern.local_blocks - 1))
    if isinstance(pattern, BlockPattern):
        readers = (torch.where(mask[:blocks, :blocks].triu(-reach), index[:, None], -1) for mask in pattern.mask)
        return torch.stack([reader.amax(dim=0) for reader in readers]).expand(kv_heads, -1).contiguous()
    return last.contiguous()


def _assign_all(last_reader: Tensor) -> Tensor:
    heads = [tuple(head) for head in last_reader.tolist()]
    assigned = {head: _assign(head) for head in set(heads)}
    return torch.tensor([assigned[head] for head in heads])


def _assign(last_readers: tuple[int, ...]) -> list[int]:
    slots, count = [], 0
    free: list[int] = []
    freed_at: dict[int, list[int]] = defaultdict(list)
    for block, last in enumerate(last_readers):
        for slot in freed_at.pop(block, []):
            heapq.heappush(free, slot)
        if last < block:
            slots.append(-1)
            continue
        slots.append(heapq.heappop(free) if free else count)
        count = max(count, slots[-1] + 1)
        freed_at[last + 1].append(slots[-1])
    return slots
