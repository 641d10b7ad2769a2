"""A source's tokens: its token files as they are, and its other files and rows through the cache."""

import datetime
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from broadloom.config.schema import Objective, Source
from broadloom.data.cache import Cache, Manifest, file_states
from broadloom.data.readers.containers import read_records
from broadloom.data.readers.files import container_of, find_files
from broadloom.data.readers.memory import MemoryRows
from broadloom.data.readers.record import Record
from broadloom.data.records.fields import check_mapping, column_names
from broadloom.data.records.reading import Reading, SampleReader
from broadloom.data.tokens.in_place import open_in_place
from broadloom.data.tokens.shards import Shard
from broadloom.data.tokens.store import CachedShard, ShardWriter
from broadloom.data.tokens.tokenising import Tokenising
from broadloom.errors import BroadloomError
from broadloom.spec.objectives import OBJECTIVES
from broadloom.text import Tokenizer

# Files are tokenised in groups of about this many bytes. A killed preparation loses one group, or one larger file.
SHARD_BYTES = 2**28
# An example that may be this short is always tokenised, so that the cache seldom depends on the sequence length.
ALWAYS_TOKENISED = 1024

Progress = Callable[[str, int, int], None]  # a source's path, the bytes done, and the bytes in all


class FileGroup:
    """The files that make one shard."""

    def __init__(self, source: Source, files: list[Path], advance: Callable[[int], None]) -> None:
        self._source, self._files, self._advance = source, files, advance
        self._states: list[tuple[str, int, int, int]] = []
        self.modified = max(file.stat().st_mtime for file in files)
        self._finished = 0  # bytes
        self._file: IO[bytes] | None = None

    def key(self, cache: Cache) -> object:
        self._states = file_states(self._files)
        # A few records of a huge file are read sooner than the file is hashed.
        is_sampled = self._source.limit and sum(size for _, size, *_ in self._states) > SHARD_BYTES
        return [[*map(container_of, self._files)], self._states if is_sampled else cache.content_digest(self._files)]

    def inputs(self) -> Iterator[tuple[str, Iterator[Record]]]:
        self._finished = 0
        for path in self._files:
            with path.open("rb") as self._file:
                yield str(path), read_records(self._file, path, self._source, column_names(self._source))
            self._finished += path.stat().st_size

    def report(self) -> None:
        self._advance(self._finished + (self._file.tell() if self._file and not self._file.closed else 0))

    def check_unchanged(self) -> None:
        if file_states(self._files) != self._states:
            raise BroadloomError(f"{self._source.path} changed while it was being read. Run again once it is complete.")


@dataclass(frozen=True)
class RowGroup:
    """Rows in memory, which make one shard."""

    rows: MemoryRows
    modified = math.inf

    def key(self, cache: Cache) -> object:
        return self.rows.digest()

    def inputs(self) -> Iterator[tuple[str, Iterator[Record]]]:
        yield self.rows.name, self.rows.records()

    def report(self) -> None:
        pass

    def check_unchanged(self) -> None:
        pass


Group = FileGroup | RowGroup


@dataclass(frozen=True)
class CorpusLoader:
    tokenizer: Tokenizer
    objective: Objective
    cache: Cache
    vocab_size: int
    progress: Progress | None = None
    in_memory: Mapping[str, MemoryRows] = field(default_factory=dict)  # by the path that stands for them
    date: datetime.date = field(default_factory=datetime.date.today)  # for a chat template that writes it

    def shards(self, source: Source, longest: float = math.inf) -> list[Shard]:
        """An example that is sure to have more than `longest` tokens may be dropped already."""
        check_mapping(source)
        try:
            if source.path in self.in_memory:
                return self._cached(source, [RowGroup(self.in_memory[source.path])], longest)
            files = find_files(source)
            shards = open_in_place(source, files, self.objective, self.vocab_size, self.tokenizer.end_token)
            return self._cached(source, list(self._groups(source, files)), longest) if shards is None else shards
        except OSError as error:
            raise BroadloomError(f"{error.filename or source.path} can't be read: {error.strerror}.") from None

    def _groups(self, source: Source, files: list[Path]) -> Iterator[FileGroup]:
        sizes = [file.stat().st_size for file in files]
        total = sum(sizes)

        def advance(before: int, done: int) -> None:
            if self.progress:
                self.progress(source.path, before + done, total)

        start = before = gathered = 0
        for stop, size in enumerate(sizes, 1):
            gathered += size
            if gathered >= SHARD_BYTES or stop == len(sizes):
                yield FileGroup(source, files[start:stop], partial(advance, before))
                start, before, gathered = stop, before + gathered, 0

    def _cached(self, source: Source, groups: list[Group], longest: float, templated: bool = False) -> list[Shard]:
        date = self.date if OBJECTIVES[self.objective].rows != "text" and self.tokenizer.writes_date else None
        reading = Reading(self.objective, templated, source.limit or math.inf, max(longest, ALWAYS_TOKENISED), date)
        shards: list[Shard] = []
        forms: set[str] = set()
        unseen = set(source.fields)
        for group in groups:
            folder, manifest = self._entry(source, group, reading)
            if len(forms := forms.union(manifest["forms"])) > 1:
                return self._cached(source, groups, longest, templated=True)
            shards.append(CachedShard.open(folder, manifest, group.modified))
            unseen.intersection_update(manifest["unseen"])
            reading = replace(reading, limit=reading.limit - manifest["records"])
            if not reading.limit:
                break
        if unseen and any(shard.documents for shard in shards):
            name = min(unseen)
            raise BroadloomError(
                f"{source.path}: `fields` maps `{name}` to `{source.fields[name]}`, which no record has."
            )
        return shards

    def _entry(self, source: Source, group: Group, reading: Reading) -> tuple[Path, Manifest]:
        settings = source.model_dump(include={"format", "fields", "ignore", "encoding", "quoted"})
        settings |= vars(reading) | {
            "reasoning": source.reasoning or "template",
            "date": str(reading.date),
            "longest": 0,
        }
        key = [self.tokenizer.fingerprint, settings, group.key(self.cache)]
        build = partial(self._tokenise, source, group, reading)
        folder, manifest = self.cache.entry("tokens", key, build)
        # An entry that was made for another length serves only if this one would skip the same examples.
        if manifest["longest_kept"] <= reading.longest and all(
            reading.longest < n for n in manifest["shortest_skipped"]
        ):
            return folder, manifest
        return self.cache.entry("tokens", [key, reading.longest], build)

    def _tokenise(self, source: Source, group: Group, reading: Reading, folder: Path) -> Manifest:
        reader = SampleReader(source, reading, self.tokenizer.longest_token)
        with ShardWriter(folder, self.tokenizer.vocab_size) as writer:
            Tokenising(reader, self.tokenizer, writer).run(group.inputs(), group.report)
            group.check_unchanged()
            return {"source": source.path} | writer.manifest() | reader.manifest()
