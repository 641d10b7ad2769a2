"""A source's tokens: its token files as they are, and its other files through the cache."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from broadloom.config.schema import Objective, Source
from broadloom.data.cache import Cache, Manifest, file_states
from broadloom.data.readers.containers import read_records
from broadloom.data.readers.files import container_of, find_files
from broadloom.data.readers.memory import MemoryRows
from broadloom.data.readers.record import Record
from broadloom.data.records.formats import check_mapping, column_names
from broadloom.data.tokens.files import open_token_file
from broadloom.data.tokens.shards import Shard
from broadloom.data.tokens.store import CachedShard, ShardWriter
from broadloom.data.tokens.tokenising import Tokenising
from broadloom.errors import BroadloomError
from broadloom.text import Tokenizer

# Files are tokenised in groups of about this many bytes. A killed preparation loses one group, or one larger file.
SHARD_BYTES = 2**28

Progress = Callable[[str, int, int], None]  # a source's path, the bytes done, and the bytes in all


@dataclass(frozen=True)
class CorpusLoader:
    tokenizer: Tokenizer
    objective: Objective
    cache: Cache
    vocab_size: int
    progress: Progress | None = None
    in_memory: Mapping[str, MemoryRows] = field(default_factory=dict)  # by the path that stands for them

    def shards(self, source: Source) -> list[Shard]:
        check_mapping(source)
        if source.path in self.in_memory:
            return [self._from_memory(source, self.in_memory[source.path])]
        try:
            files = find_files(source)
            if any(container_of(file) == "tokens" for file in files):
                return self._token_files(source, files)
            return list(self._cached(source, files))
        except OSError as error:
            raise BroadloomError(f"{error.filename or source.path} can't be read: {error.strerror}.") from None

    def _token_files(self, source: Source, files: list[Path]) -> list[Shard]:
        if other := next((file for file in files if container_of(file) != "tokens"), None):
            raise BroadloomError(f"{source.path} mixes token files with {other.name}. Narrow it, as in `folder/*.bin`.")
        if self.objective in ("sft", "dpo"):
            raise BroadloomError(f"{source.path}: token files don't mark answers. Use the objective pretrain.")
        if source.fields or source.format not in (None, "tokenised"):
            raise BroadloomError(f"{source.path}: token files have no records. Remove `fields` and `format`.")
        return [open_token_file(file, self.vocab_size, self.tokenizer.end_token) for file in files]

    def _settings(self, source: Source) -> list[object]:
        return [self.tokenizer.fingerprint, self.objective, source.format, source.fields, source.encoding]

    def _from_memory(self, source: Source, rows: MemoryRows) -> Shard:
        def build(folder: Path) -> Manifest:
            with ShardWriter(folder, self.tokenizer.vocab_size) as writer:
                Tokenising(source, self.objective, self.tokenizer, writer).run(
                    [(rows.name, rows.records())], lambda: None
                )
                return writer.manifest()

        return CachedShard.open(*self.cache.entry("tokens", [self._settings(source), rows.digest()], build))

    def _cached(self, source: Source, files: list[Path]) -> Iterator[Shard]:
        settings = self._settings(source)
        sizes = [file.stat().st_size for file in files]
        total = sum(sizes)

        def advance(before: int, done: int) -> None:
            if self.progress:
                self.progress(source.path, before + done, total)

        before = 0
        for start, stop in _groups(sizes):
            group = files[start:stop]
            states = file_states(group)
            key = [settings, [container_of(file) for file in group], self.cache.content_digest(group)]
            build = partial(self._tokenise, source, group, states, partial(advance, before))
            yield CachedShard.open(*self.cache.entry("tokens", key, build))
            before += sum(sizes[start:stop])

    def _tokenise(
        self, source: Source, files: list[Path], states: object, advance: Callable[[int], None], folder: Path
    ) -> Manifest:
        finished, file = 0, None

        def inputs() -> Iterator[tuple[str, Iterator[Record]]]:
            nonlocal finished, file
            for path in files:
                with path.open("rb") as file:
                    yield str(path), read_records(file, path, source.encoding, column_names(source))
                finished += path.stat().st_size

        def report() -> None:
            advance(finished + (file.tell() if file and not file.closed else 0))

        with ShardWriter(folder, self.tokenizer.vocab_size) as writer:
            Tokenising(source, self.objective, self.tokenizer, writer).run(inputs(), report)
            if file_states(files) != states:
                raise BroadloomError(f"{source.path} changed while it was being read. Run again once it is complete.")
            return writer.manifest()


def _groups(sizes: list[int]) -> Iterator[tuple[int, int]]:
    start = gathered = 0
    for stop, size in enumerate(sizes, 1):
        gathered += size
        if gathered >= SHARD_BYTES or stop == len(sizes):
            yield start, stop
            start, gathered = stop, 0
