"""The training model, with paged KV caches in place of its attention, and a state for each row in its DeltaNets."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from broadloom.attention.cache_pages import PagedCache
from broadloom.attention.cache_slots import shared_slots
from broadloom.attention.decode import Tokens
from broadloom.generation.decoder import Prefill
from broadloom.generation.states import RecurrentStates
from broadloom.model.batch import Documents, Heads
from broadloom.model.standalone import Transformer
from broadloom.ops.dispatch import upload
from broadloom.spec.layers import DeltaNet

PREFILL_CHUNK = {"cuda": 16384, "cpu": 1024}  # tokens; activations grow with this, not with the prompts
WATCHED_TOGETHER = 256  # tokens whose logits exist at once
GROWTH = 1.25  # of a cache that is too small. Each move costs a new CUDA graph


class _Piece(NamedTuple):
    prompt: Prefill
    start: int
    stop: int


class NativeDecoder:
    """A `Decoder` with `rows` of up to `max_tokens`. It only reads the model's weights, so they may be a trainer's.

    The cache grows with what the rows hold, up to `cache_limit` bytes: by default, most of the free memory.
    """

    def __init__(self, model: Transformer, rows: int, max_tokens: int, cache_limit: int | None = None) -> None:
        self._model, self._size, self.device = model, (rows, max_tokens), model.device
        self._limit = cache_limit or _spare_bytes(model.device)
        self._promised: dict[int, int] = {}  # tokens, by row
        self._promised_pages: np.ndarray  # by cache
        self._owed: set[int] = set()  # rows that don't have all their pages yet
        self._moves = 0
        layers = {n: each for n, block in enumerate(model.architecture.blocks) for each in block.find(DeltaNet)}
        self._states = RecurrentStates(layers, self.device, model.dtype)
        self._reach = torch.zeros(rows, dtype=torch.int64, device=self.device)
        self._make_caches()

    @property
    def cache_bytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches) + self._states.nbytes()

    def reserve(self, row: int, tokens: int) -> bool:
        wanted = self._promised_pages + self._pages(tokens) - self._pages(self._promised.get(row, 0))
        limit = self._limit - self._states.nbytes(1 + max([row, *self._promised]))
        if self._bytes(wanted) > limit:
            return False
        if self._bytes(np.maximum(wanted, [cache.capacity for cache in self.caches])) > limit:
            if self._promised:
                return False
            self._make_caches()  # earlier rows left too much to one kind of layer
        self._promised[row], self._promised_pages = tokens, wanted
        self._owed.add(row)
        return True

    def free(self, row: int) -> None:
        self._promised_pages -= self._pages(self._promised.pop(row))
        self._owed.discard(row)
        for cache in self.caches:
            cache.free(row)

    def prefill(self, prompts: Sequence[Prefill]) -> Tensor:
        for cache in self.caches:
            for prompt in prompts:
                source, *others = prompt.rows
                cache.extend(source, self._promised[source])
                for row in others:
                    cache.fork(source, row, len(prompt.tokens))
        self._commit()
        reaches = np.array([(row, max(p.reach, len(p.tokens))) for p in prompts for row in p.rows])
        self._reach.index_copy_(0, *upload(reaches, self.device).T)
        features = torch.cat([self._prefill_pack(pack) for pack in _packs(prompts, PREFILL_CHUNK[self.device.type])])
        for cache in self.caches:
            cache.copy_forks()
        for prompt in prompts:
            self._states.fork(prompt.rows[0], prompt.rows[1:])
        return self._model.logits(features)

    def prepare(self) -> Hashable | None:
        self._commit()
        self._splits = [cache.splits() for cache in self.caches]
        if all(cache.capturable for cache in self.caches):
            return self._moves, *self._splits
        return None

    def step(self, rows: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        steps = {cache: cache.step(rows, positions, n) for cache, n in zip(self.caches, self._splits, strict=True)}

        def attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache, layer = self._homes[heads.layer]
            return steps[cache](cache.pools[layer], q, k, v, heads.scale or q.shape[2] ** -0.5, heads.cap, heads.sinks)

        recur = partial(self._states.step, rows)
        features = self._model.features(tokens, positions, attend, recur=recur, lengths=lambda: self._reach[rows])
        return self._model.logits(features)

    def _prefill_pack(self, pack: list[_Piece]) -> Tensor:
        """Returns the features of the prompts' last tokens."""
        lengths = [piece.stop - piece.start for piece in pack]
        columns = [
            np.concatenate([prompt.tokens[start:stop] for prompt, start, stop in pack]),
            np.repeat([piece.prompt.rows[0] for piece in pack], lengths),
            np.concatenate([np.arange(start, stop) for _, start, stop in pack]),
            np.repeat([piece.stop - 1 for piece in pack], lengths),
        ]
        tokens, *places = upload(np.stack(columns), self.device)
        borders = np.cumsum([0, *lengths])
        bounds, where, first = upload(borders.astype(np.int32), self.device), Tokens(*places), pack[0]

        def attend(heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            (cache, layer), scale = self._homes[heads.layer], heads.scale or q.shape[2] ** -0.5
            if first.start:
                output = cache.attend_after(
                    layer, first.prompt.rows[0], first.start, q, k, v, scale, heads.cap, heads.sinks
                )
            else:
                output = Documents(tuple(lengths), bounds)(heads, q, k, v)
            cache.store(layer, k, v, where)
            return output

        recur, lengths_of = partial(self._states.prefill, where.rows, bounds), lambda: self._reach[where.rows]
        features = self._model.features(tokens, where.positions, attend, recur=recur, lengths=lengths_of)
        for piece, start, stop in zip(pack, borders, borders[1:], strict=False):
            start += max(0, piece.prompt.watch_from - piece.start)
            if piece.prompt.watch and start < stop:
                for some in features[start:stop].split(WATCHED_TOGETHER):
                    piece.prompt.watch(self._model.logits(some))
        return features[bounds[1:] - 1] if pack[-1].stop == len(pack[-1].prompt.tokens) else features[:0].clone()

    def _make_caches(self) -> None:
        """Layers that keep the same tokens in the same shape share a cache, and so a page table."""
        model, (rows, max_tokens) = self._model, self._size
        alike = defaultdict(list)
        for heads in model.heads:
            alike[heads.pattern, heads.window, heads.kv_heads, heads.head_dim].append(heads.layer)
        self.caches: list[PagedCache] = []
        self._homes: dict[int, tuple[PagedCache, int]] = {}
        for (pattern, window, kv_heads, head_dim), layers in alike.items():
            slots = shared_slots(pattern, window, kv_heads, max_tokens, self.device)
            self.caches.append(PagedCache(slots, layers=len(layers), rows=rows, head_dim=head_dim, dtype=model.dtype))
            self._homes |= {layer: (self.caches[-1], index) for index, layer in enumerate(layers)}
        self._promised_pages = self._pages(0)
        self._moves += 1

    def _commit(self) -> None:
        for cache in self.caches:
            for row in sorted(self._owed):
                cache.extend(row, self._promised[row])
        self._moves += self._states.grow(1 + max(self._owed, default=-1))
        self._owed.clear()
        before = [cache.capacity for cache in self.caches]
        needed = self._bytes([max(cache.pages_needed, cache.capacity) for cache in self.caches])
        for cache in self.caches:
            cache.commit(min(GROWTH, (self._limit - self._states.nbytes()) / max(1, needed)))
        self._moves += before != [cache.capacity for cache in self.caches]

    def _pages(self, tokens: int) -> np.ndarray:
        return np.array([sum(cache.slots.filled(tokens)) for cache in self.caches], np.int64)

    def _bytes(self, pages: Sequence[int] | np.ndarray) -> int:
        return sum(int(count) * cache.page_bytes for count, cache in zip(pages, self.caches, strict=True))


def _packs(prompts: Sequence[Prefill], size: int) -> Iterator[list[_Piece]]:
    """Whole prompts together, in order, up to `size` tokens. A longer one goes alone, a piece at a time."""
    pack: list[_Piece] = []
    room = size
    for prompt in prompts:
        length = len(prompt.tokens)
        if pack and length > room:
            yield pack
            pack, room = [], size
        if length > size:
            yield from ([_Piece(prompt, start, min(start + size, length))] for start in range(0, length, size))
        else:
            pack.append(_Piece(prompt, 0, length))
            room -= length
    if pack:
        yield pack


def _spare_bytes(device: torch.device) -> int:
    """What a cache may take. The rest is for activations and logits, and on a CPU for other programs."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.85 * (torch.cuda.mem_get_info(device)[0] + unused))
