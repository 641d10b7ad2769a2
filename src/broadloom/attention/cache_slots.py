"""Where in a KV cache each block of keys lives.

A block is needed from its first token until the last query that reads it. It takes the lowest free slot of its head,
and gives it back after that query. So a head has exactly as many slots as it ever needs at once, and nothing is moved:
a window's blocks go round in a ring, and a stripe's blocks stay where they were written.
"""

import heapq
from collections import defaultdict
from itertools import accumulate
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broadloom.attention.patterns import BlockPattern, LocalStride, Pattern

# Tokens in a slot when there is no pattern. Short rows waste little in small slots, and long rows need few large ones.
SHORT_BLOCK, LONG_BLOCK, LONG_ROW = 16, 64, 4096


class Slots:
    """Constant tables of shape [kv heads, blocks]. The heads' slots lie end to end, in unequal numbers."""

    def __init__(
        self, pattern: Pattern | None, window: int | None, kv_heads: int, max_tokens: int, device: torch.device
    ) -> None:
        self.block = pattern.block if pattern else SHORT_BLOCK if max_tokens <= LONG_ROW else LONG_BLOCK
        self.pattern, self.window = pattern, window
        blocks = -(-max_tokens // self.block)
        last_reader = _last_readers(pattern, window, kv_heads, blocks, self.block)
        own = _assign_all(last_reader)
        used = own.cummax(dim=1).values + 1
        self.counts: list[int] = used[:, -1].tolist()
        first = torch.tensor([0, *accumulate(self.counts)][:-1])

        self.slot = torch.where(own >= 0, own + first[:, None], -1).to(device, torch.int32)  # -1: no query reads it
        self.last_reader = last_reader.to(device, torch.int32)  # the last block of queries that reads this block
        self.used = used.to(device, torch.int32)  # how many of its slots a head has filled by this block
        self.first = first.to(device, torch.int32)  # [kv heads]
        self._host_used, self._host_first = used.T.tolist(), first.tolist()
        self.mask = None  # a BlockPattern's, as [kv heads, blocks, blocks]
        if isinstance(pattern, BlockPattern):
            self.mask = pattern.mask[:, :blocks, :blocks].contiguous().to(device).expand(kv_heads, -1, -1)

    @property
    def all_read(self) -> bool:
        """Whether a query reads every filled slot. It does if each freed slot goes straight to the newest block."""
        return self.window is None and self.mask is None

    @property
    def all_kept(self) -> bool:
        """Whether every block keeps its slot for good."""
        return self.window is None and self.pattern is None

    def filled(self, tokens: int) -> list[int]:
        """How many slots each head has filled in a row of this length."""
        return self._host_used[(tokens - 1) // self.block] if tokens else [0] * len(self.counts)

    def between(self, shorter: int, longer: int) -> NDArray[np.int64]:
        """The slots that a row fills for the first time as it grows from one length to the other."""
        heads = zip(self._host_first, self.filled(shorter), self.filled(longer), strict=True)
        return np.concatenate([np.arange(first + start, first + stop) for first, start, stop in heads])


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
