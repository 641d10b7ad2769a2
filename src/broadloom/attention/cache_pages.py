"""A paged KV cache, as in PagedAttention (Kwon and others, arXiv 2309.06180), for layers of one shape and pattern.

A page holds one slot of one head. Rows take pages from one pool as they grow, and a table on the device says which
page stands for each slot of each row. The layers share that table. Nothing here waits for the device.
"""

from collections.abc import Callable
from importlib import import_module

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broadloom.attention import decode
from broadloom.attention.cache_slots import Slots
from broadloom.attention.interface import prefill_attention
from broadloom.attention.operators import with_sinks
from broadloom.ops import uses_kernels
from broadloom.ops.dispatch import upload


class PagedCache:
    def __init__(self, slots: Slots, *, layers: int, rows: int, head_dim: int, dtype: torch.dtype) -> None:
        self.slots, self.device = slots, slots.slot.device
        self.capturable = uses_kernels(self.device) and dtype != torch.float64 and head_dim <= 256
        self.implementation = import_module("broadloom.attention.decode_kernels") if self.capturable else decode
        pages = torch.zeros(rows, max(1, sum(slots.counts)), dtype=torch.int32, device=self.device)
        self.table = decode.Table(slots, pages, None if slots.all_read else torch.full_like(pages, -1))
        # Keys, then values. No token is read before it is written, so a page needs no clearing.
        self.pools = [pages.new_empty((2, 1, slots.block, head_dim), dtype=dtype) for _ in range(layers)]
        self.page_bytes = sum(pool.nbytes for pool in self.pools)

        self._host_pages = np.zeros(pages.shape, np.int32)
        self._room: dict[int, int] = {}  # the tokens that each row's pages can take
        self._users = np.zeros(0, np.int32)  # for each page, the rows that hold it
        self._free: list[int] = []
        self._changed: list[NDArray[np.int64]] = []  # places in the table that the device hasn't been told of
        self._forks: list[tuple[int, int, NDArray[np.int64]]] = []

    @property
    def capacity(self) -> int:
        """In pages."""
        return self.pools[0].shape[1]

    @property
    def pages_needed(self) -> int:
        """The most that rows have held at once."""
        return len(self._users)

    @property
    def nbytes(self) -> int:
        tables = self.table.pages.nbytes * (1 if self.table.owners is None else 2)
        return self.capacity * self.page_bytes + tables

    def extend(self, row: int, tokens: int) -> None:
        """Give a row pages for this many tokens in all. They can be used after the next `commit`."""
        slots = self.slots.between(self._room.get(row, 0), tokens)
        if (lacking := len(slots) - len(self._free)) > 0:
            self._free[:0] = range(self.pages_needed + lacking - 1, self.pages_needed - 1, -1)
            self._users = np.concatenate([self._users, np.zeros(lacking, np.int32)])
        kept = len(self._free) - len(slots)
        self._assign(row, slots, np.array(self._free[kept:][::-1], np.int32))
        del self._free[kept:]
        self._room[row] = tokens

    def fork(self, source: int, row: int, tokens: int) -> None:
        """Start an empty row on the first tokens of another. It shares the pages that will never change again.

        `copy_forks` fills in the rest, once the source has them and the row has been extended.
        """
        shared = tokens - tokens % self.slots.block if self.slots.all_kept else 0
        slots = self.slots.between(0, shared)
        self._assign(row, slots, self._host_pages[source, slots])
        self._room[row] = shared
        self._forks.append((source, row, self.slots.between(shared, tokens)))

    def copy_forks(self) -> None:
        forks, self._forks = self._forks, []
        if not forks:
            return
        pairs = np.concatenate([self._host_pages[[[source], [row]], slots] for source, row, slots in forks], axis=1)
        sources, copies = upload(pairs.astype(np.int64), self.device)
        for pool in self.pools:
            pool[:, copies] = pool[:, sources]
        if self.table.owners is not None:
            sources, copies = upload(np.array([fork[:2] for fork in forks]), self.device).T
            self.table.owners[copies] = self.table.owners[sources]

    def free(self, row: int) -> None:
        pages = self._host_pages[row, self.slots.between(0, self._room.pop(row, 0))]
        self._users[pages] -= 1
        self._free += pages[self._users[pages] == 0][::-1].tolist()

    def commit(self, headroom: float = 1.0) -> None:
        """Bring the device up to date. If the pools are too small they move, and grow by `headroom` at least."""
        if self.pages_needed > self.capacity:
            capacity = max(self.pages_needed, min(int(self.capacity * headroom), self.table.pages.numel()))
            for layer, old in enumerate(self.pools):
                self.pools[layer] = old.new_empty((2, capacity, *old.shape[2:]))
                self.pools[layer][:, : old.shape[1]] = old
        if self._changed:
            changed, self._changed = np.concatenate(self._changed), []
            places, pages = upload(np.stack([changed, self._host_pages.ravel()[changed]]), self.device)
            self.table.pages.view(-1)[places] = pages.int()
            if self.table.owners is not None:
                self.table.owners.view(-1).index_fill_(0, places, -1)

    def store(self, layer: int, k: Tensor, v: Tensor, tokens: decode.Tokens) -> None:
        """Keep those of a prefill's keys and values, [tokens, kv heads, dim], that a later query will read."""
        self.implementation.store(self.table, self.pools[layer], k, v, tokens)

    def attend_after(
        self,
        layer: int,
        row: int,
        start: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention for the tokens of one row from `start` on. Call it before they are stored."""
        slots, stop = self.slots, start + len(q)
        # The row is laid out in order for the training kernels. What stands in a dropped block's place isn't read.
        pages = self.table.pages[row][slots.slot[:, : -(-stop // slots.block)]]
        keys, values = self.pools[layer][:, pages].flatten(2, 3).transpose(1, 2)[:, None, :stop]
        for sequence, new in ((keys, k), (values, v)):
            if not slots.all_kept:
                sequence[0, :start].nan_to_num_()  # but it is multiplied by zero
            sequence[0, start:] = new
        results = prefill_attention(q[None], keys, values, slots.pattern, window=slots.window, scale=scale, cap=cap)
        return (results if sinks is None else with_sinks(*results, sinks))[0][0]

    def splits(self) -> int:
        """Among how many programs a step should divide each head of each row. A CUDA graph is good for one value."""
        heads = [count for tokens in self._room.values() for count in self.slots.filled(tokens)]
        return self.implementation.splits(self.pools[0], max(heads, default=0), sum(heads))

    def step(self, rows: Tensor, positions: Tensor, splits: int) -> Callable[..., Tensor]:
        """One new token for each of these rows: a function of a layer's pool, q, k, v, scale, cap and sinks."""
        return self.implementation.Step(self.table, rows, positions, splits)

    def _assign(self, row: int, slots: NDArray[np.int64], pages: NDArray[np.int32]) -> None:
        self._host_pages[row, slots] = pages
        self._users[pages] += 1
        self._changed.append(row * self._host_pages.shape[1] + slots)
