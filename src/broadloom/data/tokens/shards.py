"""Tokens on disk, behind one interface whether they lie in the cache or in a user's own token files."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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

    @property
    def end(self) -> int:
        return self.offset + self.length * np.dtype(self.dtype).itemsize


@lru_cache(maxsize=OPEN_MAPS)
def _mapped(array: DiskArray) -> NDArray[Any]:
    if not array.length:
        return np.empty(0, array.dtype)
    return np.memmap(array.path, array.dtype, "r", array.offset, (array.length,)).view(np.ndarray)


@dataclass(frozen=True)
class Dropped:
    count: int
    first: str  # where the first one is

    def describe(self, reason: str) -> str:
        return f"dropped {self.count:,} (first: {self.first}): {reason.rstrip('.')}."


def add_dropped(total: dict[str, Dropped], reason: str, more: Dropped) -> None:
    before = total.get(reason, Dropped(0, more.first))
    total[reason] = Dropped(before.count + more.count, before.first)


@dataclass(eq=False, kw_only=True)
class Shard(ABC):
    """Documents end to end. An example is one document, and a preference pair is two."""

    tokens: DiskArray
    targets: DiskArray | None = None  # which tokens are trained, if not all but each document's first
    documents: int  # 0 where only reading every token would tell
    largest_token: int
    fingerprint: str
    dropped: dict[str, Dropped] = field(default_factory=dict)

    @abstractmethod
    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        """The token at which each of these documents starts. The one after the last starts at the shard's end."""

    @abstractmethod
    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        """The tokens after `start` and before `stop` at which a document starts."""

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        return self.tokens[start:stop]

    def copy(self, start: int, stop: int, rows: Rows, row: int, slot: int) -> None:
        """Puts tokens into a blank row from `slot` on. The last one's label is the token after `stop`."""
        ids = self.ids(start, stop + 1)
        size = stop - start
        labels = rows.labels[row, slot : slot + len(ids) - 1]
        rows.tokens[row, slot : slot + size] = ids[:size]
        labels[:] = ids[1:]
        if self.targets is not None:
            labels[~self.targets[start + 1 : stop + 1]] = IGNORED
        starts = self.starts_between(start, start + len(ids)) - start
        labels[starts - 1] = IGNORED
        document_start = np.zeros(size + 1, np.int64)
        document_start[starts] = starts
        rows.positions[row, slot : slot + size] = np.arange(size) - np.maximum.accumulate(document_start[:size])
