"""The two ways that a source's tokens become rows: one stream that is cut up, or whole examples that are packed."""

import bisect
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from broadloom.data.cache import Cache, Manifest, digest
from broadloom.data.findings import TOO_LONG, Findings
from broadloom.data.rows import IGNORED, Rows
from broadloom.data.spans import Chain
from broadloom.data.tokens.shards import DiskArray

WINDOW = 2**18  # examples that are packed together, which bounds the packer's memory
MEMBERS, ROW_BORDERS = "members.bin", "rows.bin"
MEMBER_COLUMNS = 4  # the span, the first token, the first of a rejected sequence (else the end), the end


class Layout(Protocol):
    length: int  # rows
    tokens: int
    pairs: int
    fingerprint: str
    findings: Findings

    def fill(self, index: int, rows: Rows, row: int, first_pair: int) -> int:
        """Writes its row `index` into a blank row of `rows`, and returns the number of slots that it used."""


class Stream:
    """Documents end to end, cut wherever a row ends. The chain counts tokens."""

    def __init__(self, chain: Chain, sequence_length: int) -> None:
        self._chain = chain
        self._sequence_length = sequence_length
        self.tokens = chain.length
        self.length = max(0, -(-(chain.length - 1) // sequence_length))  # the very last token predicts nothing
        self.pairs = 0
        self.fingerprint = digest(["stream", chain.fingerprint, sequence_length])
        self.findings = Findings()

    def fill(self, index: int, rows: Rows, row: int, first_pair: int) -> int:
        first, slot = index * self._sequence_length, 0
        for shard, start, stop in self._chain.between(first, first + self._sequence_length):
            shard.copy(start, stop, rows, row, slot)
            slot += stop - start
        return slot


@dataclass(frozen=True)
class PackingRule:
    sequence_length: int
    paired: bool
    truncate: bool

    @property
    def too_long(self) -> str:
        if self.paired:
            return f"the two sequences together exceed {self.sequence_length} tokens. Raise the sequence length"
        if self.truncate:
            return f"the prompt alone fills {self.sequence_length} tokens. Raise the sequence length"
        return f"longer than {self.sequence_length} tokens. Raise the sequence length, or set `data.too_long: truncate`"


class Packed:
    """Whole examples or pairs, which the chain counts. Which share a row is worked out once and cached."""

    def __init__(self, chain: Chain, rule: PackingRule, cache: Cache, name: str) -> None:
        self._chain = chain
        self._name = name
        self._rule = rule
        self.fingerprint = digest(["packed", chain.fingerprint, asdict(rule)])
        folder, manifest = cache.entry("packing", self.fingerprint, self._plan)
        self._members = DiskArray(folder / MEMBERS, "<i8", manifest["examples"] * MEMBER_COLUMNS)
        self._row_borders = DiskArray(folder / ROW_BORDERS, "<i8", manifest["rows"] + 1)
        self.length: int = manifest["rows"]
        self.tokens: int = manifest["tokens"]
        self.truncated: int = manifest["truncated"]
        self.pairs: int = manifest["examples"] if rule.paired else 0
        self.findings = Findings.load(manifest["findings"])

    def fill(self, index: int, rows: Rows, row: int, first_pair: int) -> int:
        first, last = self._row_borders[index : index + 2].tolist()
        members = self._members[first * MEMBER_COLUMNS : last * MEMBER_COLUMNS].reshape(-1, MEMBER_COLUMNS).tolist()
        slot = 0
        for pair, (span, start, middle, stop) in enumerate(members, first_pair + first):
            self._chain.spans[span].shard.copy(start, stop, rows, row, slot)
            if rows.sequences is not None:
                rows.sequences[row, slot : slot + stop - start] = 2 * pair + (np.arange(start, stop) >= middle)
            slot += stop - start
            rows.labels[row, slot - 1] = IGNORED  # where an example was truncated, it has a next token
        return slot

    def _plan(self, folder: Path) -> Manifest:
        counts = dict.fromkeys(("examples", "rows", "tokens", "truncated"), 0)
        findings = Findings()
        with (folder / MEMBERS).open("wb") as members_file, (folder / ROW_BORDERS).open("wb") as borders_file:
            borders_file.write(bytes(8))
            for members in self._windows():
                lengths = members[:, 3] - members[:, 1]
                usable = self._fit(members)
                if not usable.all():
                    findings.drop(TOO_LONG, f"one of {lengths[~usable][0]:,} tokens", int((~usable).sum()))
                counts["truncated"] += int((lengths[usable] > self._rule.sequence_length).sum())
                members, lengths = members[usable], lengths[usable].clip(max=self._rule.sequence_length)
                rows = pack(lengths, self._rule.sequence_length)
                members_file.write(members[[member for row in rows for member in row]].astype("<i8").tobytes())
                borders_file.write((np.cumsum([len(row) for row in rows]) + counts["examples"]).astype("<i8").tobytes())
                counts["examples"] += len(members)
                counts["rows"] += len(rows)
                counts["tokens"] += int(lengths.sum())
        return counts | {"source": self._name, "findings": findings.save()}

    def _windows(self) -> Iterator[NDArray[np.int64]]:
        step = 2 if self._rule.paired else 1
        window: list[NDArray[np.int64]] = []
        gathered = 0
        for number, (shard, first, last) in enumerate(self._chain.spans):
            for start in range(first, last, WINDOW):
                documents = np.arange(start, min(start + WINDOW, last)) * step
                borders = [shard.borders(documents + shift) for shift in (0, 1, step)]
                window.append(np.stack([np.full(len(documents), number), *borders], axis=1))
                gathered += len(documents)
                if gathered >= WINDOW:
                    yield np.concatenate(window)
                    window, gathered = [], 0
        if window:
            yield np.concatenate(window)

    def _fit(self, members: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which members fit a row, once those that may be are shortened in place."""
        limit = self._rule.sequence_length
        usable = members[:, 3] - members[:, 1] <= limit
        if self._rule.truncate:
            for index in np.flatnonzero(~usable):
                span, start = members[index, :2]
                usable[index] = self._chain.spans[span].shard.targets(start + 1, start + limit).any()
                members[index, 2:] = start + limit
        return usable


def pack(lengths: NDArray[np.int64], capacity: int) -> list[list[int]]:
    """Rows of indices into `lengths`, none of which may exceed `capacity`. Rows are sorted by their first example.

    While any example would fit, a row takes the next of a fixed shuffle, and after that the longest that fits. This
    fills rows about as well as best-fit-decreasing, without its rows of examples that are all alike.
    """
    sizes = lengths.tolist()
    shuffled = np.random.RandomState(0).permutation(len(sizes)).tolist()  # numpy never changes this generator
    waiting: defaultdict[int, deque[int]] = defaultdict(deque)  # by size, in shuffled order
    for index in shuffled:
        waiting[sizes[index]].append(index)
    sizes_left = sorted(waiting)
    taken = [False] * len(sizes)
    upcoming = (index for index in shuffled if not taken[index])

    rows = []
    while sizes_left:
        row, room = [], capacity
        while sizes_left and sizes_left[0] <= room:
            fitting = bisect.bisect_right(sizes_left, room)
            size = sizes[next(upcoming)] if room > sizes_left[-1] else sizes_left[fitting - 1]
            row.append(waiting[size].popleft())
            taken[row[-1]] = True
            room -= size
            if not waiting[size]:
                del sizes_left[bisect.bisect_left(sizes_left, size)]
        rows.append(sorted(row))
    return sorted(rows)
