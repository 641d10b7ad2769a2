"""The format of a tokenised shard in the cache. docs/data.md describes it."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from broadloom.data.cache import Manifest, digest
from broadloom.data.findings import Findings
from broadloom.data.tokens.shards import DiskArray, Shard

TOKENS, TARGETS, BORDERS = "tokens.bin", "targets.bin", "borders.bin"


@dataclass(eq=False, kw_only=True)
class CachedShard(Shard):
    offsets: DiskArray
    flags: DiskArray  # for each token, whether it is a target
    formats: list[str]
    forms: list[str]  # "plain" and "chat"
    is_plain: bool  # every record was kept, and had only the commonest fields and keys
    modified: float  # when its files last were

    @classmethod
    def open(cls, folder: Path, manifest: Manifest, modified: float) -> Self:
        count = manifest["tokens"]
        return cls(
            tokens=DiskArray(folder / TOKENS, manifest["token_type"], count),
            masked=manifest["masked"],
            paired="preference" in manifest["formats"],
            flags=DiskArray(folder / TARGETS, "?", count),
            offsets=DiskArray(folder / BORDERS, "<i8", manifest["documents"] + 1),
            documents=manifest["documents"],
            largest_token=manifest["largest_token"],
            fingerprint=manifest["fingerprint"],
            formats=manifest["formats"],
            forms=manifest["forms"],
            is_plain=manifest["is_plain"],
            modified=modified,
            findings=Findings.load(manifest["findings"]),
        )

    def targets(self, start: int, stop: int) -> NDArray[np.bool_]:
        return self.flags[start:stop] if self.masked else super().targets(start, stop)

    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.offsets[documents]

    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        offsets = self.offsets[:]
        first, last = offsets.searchsorted((start + 1, stop))
        return offsets[first:last]


class ShardWriter(ExitStack):
    """Appends documents to a shard's files. Either every document comes with its targets, or none does."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        super().__init__()
        self._vocab_size = vocab_size
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in (TOKENS, TARGETS, BORDERS)}
        self._hashes = {name: hashlib.sha256() for name in self._files}
        self._ids: list[NDArray[np.uint32]] = []
        self._targets: list[NDArray[np.bool_]] = []
        self._borders = [0]
        self._tokens = self._documents = self._largest = self._trained = 0
        self._token_type = "<u4"

    def add(self, ids: NDArray[np.uint32], targets: NDArray[np.bool_] | None = None, ends: bool = True) -> None:
        self._ids.append(ids)
        self._tokens += len(ids)
        if targets is not None:
            self._targets.append(targets)
        if ends:
            self._borders.append(self._tokens)
            self._documents += 1

    def flush(self, is_text: bool) -> None:
        # Only plain text is narrowed: other formats may share a shard with given ids, which needn't be the tokenizer's.
        if is_text and self._vocab_size <= 2**16:
            self._token_type = "<u2"
        if self._ids:
            ids = np.concatenate(self._ids)
            self._largest = int(ids.max(initial=self._largest))
            self._write(TOKENS, ids.astype(self._token_type))
        if self._targets:
            targets = np.concatenate(self._targets)
            self._trained += int(np.count_nonzero(targets))
            self._write(TARGETS, targets)
        self._write(BORDERS, np.array(self._borders, "<i8"))
        self._ids, self._targets, self._borders = [], [], []

    def _write(self, name: str, array: NDArray[Any]) -> None:
        self._files[name].write(array.data)
        self._hashes[name].update(array.data)

    def manifest(self) -> Manifest:
        return {
            "tokens": self._tokens,
            "token_type": self._token_type,
            "documents": self._documents,
            "masked": 0 < self._trained < self._tokens - self._documents,
            "largest_token": self._largest,
            "fingerprint": digest([content.hexdigest() for content in self._hashes.values()]),
        }
