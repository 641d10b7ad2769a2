"""Tokens on disk, behind one interface whether they lie in the cache or in a user's own token files."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.data.cache import digest
from broadloom.data.findings import Findings
from broadloom.data.rows import IGNORED, Rows

OPEN_MAPS = 256  # each holds a file descriptor, and a large corpus has thousands of files


@dataclass(frozen=True, eq=False)
class DiskArray:
    """An array in a file, mapped when it is first read."""

    path: Path
    dtype: str
    length: int
    offset: int = 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return _mapped(self)[index]

    def part(self, start: int, stop: int) -> "DiskArray":
        return replace(self, length=stop - start, offset=self.offset + start * np.dtype(self.dtype).itemsize)

    @property
    def end(self) -> int:
        return self.offset + self.length * np.dtype(self.dtype).itemsize


@lru_cache(maxsize=OPEN_MAPS)
def _mapped(array: DiskArray) -> NDArray[Any]:
    if not array.length:
        return np.empty(0, array.dtype)
    return np.memmap(array.path, array.dtype, "r", array.offset, (array.length,)).view(np.ndarray)


@dataclass(eq=False, kw_only=True)
class Shard(ABC):
    """Documents end to end. An example is one document, and a preference pair is two."""

    tokens: DiskArray
    masked: bool = False  # whether `targets` says more than that each document's first token isn't one
    documents: int  # 0 where only reading every token would tell
    paired: bool = False
    weight: float = 0.0  # its share of a blend, where its source is one
    largest_token: int
    fingerprint: str
    findings: Findings = field(default_factory=Findings)

    @property
    def records(self) -> int:
        return self.documents // (2 if self.paired else 1)

    @abstractmethod
    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        """The token at which each of these documents starts. The one after the last starts at the shard's end."""

    @abstractmethod
    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        """The tokens after `start` and before `stop` at which a document starts."""

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        return self.tokens[start:stop]

    def targets(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of these tokens may be trained."""
        return np.ones(stop - start, np.bool_)

    def part(self, first: int, last: int) -> "Shard":
        """Only the records from `first` up to `last`."""
        first, last = (2 * first, 2 * last) if self.paired else (first, last)
        if (first, last) == (0, self.documents):
            return self
        start, stop = self.borders(np.array([first, last])).tolist()
        return _Part(
            whole=self,
            first=first,
            start=start,
            tokens=self.tokens.part(start, stop),
            masked=self.masked,
            paired=self.paired,
            weight=self.weight,
            documents=last - first,
            largest_token=self.largest_token,
            fingerprint=digest([self.fingerprint, first, last]),
        )

    def copy(self, start: int, stop: int, rows: Rows, row: int, slot: int) -> None:
        """Puts tokens into a blank row from `slot` on. The last one's label is the token after `stop`."""
        ids = self.ids(start, stop + 1)
        size = stop - start
        labels = rows.labels[row, slot : slot + len(ids) - 1]
        rows.tokens[row, slot : slot + size] = ids[:size]
        labels[:] = ids[1:]
        if self.masked:
            labels[~self.targets(start + 1, start + len(ids))] = IGNORED
        starts = self.starts_between(start, start + len(ids)) - start
        labels[starts - 1] = IGNORED
        document_start = np.zeros(size + 1, np.int64)
        document_start[starts] = starts
        rows.positions[row, slot : slot + size] = np.arange(size) - np.maximum.accumulate(document_start[:size])


@dataclass(eq=False, kw_only=True)
class _Part(Shard):
    whole: Shard
    first: int  # document
    start: int  # token

    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.whole.borders(documents + self.first) - self.start

    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        return self.whole.starts_between(self.start + start, self.start + stop) - self.start

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        return self.whole.ids(self.start + start, self.start + min(stop, len(self.tokens)))

    def targets(self, start: int, stop: int) -> NDArray[np.bool_]:
        return self.whole.targets(self.start + start, self.start + stop)


def between(shards: list[Shard], first: int, last: int) -> list[Shard]:
    """The records from `first` up to `last`, counted through all the shards."""
    counts = itertools.accumulate((shard.records for shard in shards), initial=0)
    ranges = [(max(first - before, 0), min(last, after) - before) for before, after in itertools.pairwise(counts)]
    return [shard.part(start, stop) for shard, (start, stop) in zip(shards, ranges, strict=True) if start < stop]
