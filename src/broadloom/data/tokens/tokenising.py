"""Reads files and tokenises them in parallel, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from broadloom.config.schema import Objective, RowFormat, Source
from broadloom.data.readers.record import Record
from broadloom.data.records.formats import Fields, detect_shape
from broadloom.data.records.samples import EMPTY, NO_TARGET, Document, Exchange, Pair, to_sample
from broadloom.data.records.turns import RecordError
from broadloom.data.tokens.long_text import Piece, TextCutter
from broadloom.data.tokens.store import ShardWriter
from broadloom.errors import BroadloomError
from broadloom.text import Example, Refusal, Tokenizer, encode_examples, encode_preferences

BATCH_SIZE = 2**20  # characters
BATCH_ITEMS = 4096
# The tokenizer spreads a batch over all cores and releases the interpreter. With a few batches in flight, it stays
# busy while this thread parses and writes.
BATCHES_IN_FLIGHT = 3

Item = Piece | Exchange | Pair | Example | Refusal


class Tokenising:
    """One pass over some of a source's files."""

    def __init__(self, source: Source, objective: Objective, tokenizer: Tokenizer, writer: ShardWriter) -> None:
        self._source = source
        self._objective = objective
        self._tokenizer = tokenizer
        self._writer = writer
        self._cutter = TextCutter(tokenizer)
        self._pool = ThreadPoolExecutor(BATCHES_IN_FLIGHT)
        self._in_flight: deque[tuple[list[Item], list[str], Future[Sequence[Any]]]] = deque()
        self._items: list[Item] = []
        self._places: list[str] = []
        self._size = 0

    def run(self, inputs: Iterable[tuple[str, Iterator[Record]]], advance: Callable[[], None]) -> None:
        """Each input is a name with its records. `advance` is called after each batch."""
        with self._pool:
            for name, records in inputs:
                for item, place, size in self._read(name, records):
                    self._items.append(item)
                    self._places.append(place)
                    self._size += size
                    if self._size >= BATCH_SIZE or len(self._items) >= BATCH_ITEMS:
                        self._submit(leave=BATCHES_IN_FLIGHT)
                        advance()
            self._submit(leave=0)
        advance()

    def _read(self, name: str, records: Iterator[Record]) -> Iterator[tuple[Item, str, int]]:
        """The input's items, each with its place and its size."""
        shape = None
        for record, place in records:
            try:
                views = Fields(record, self._source.fields).each()
                for fields in views:
                    shape = shape or self._start(detect_shape(fields, self._source, self._objective))
                    yield from ((item, place, size) for item, size in self._items_of(fields, shape))
            except RecordError as error:
                raise BroadloomError(f"{place}: {error}") from None
            if not views:
                yield EMPTY, place, 0
        if shape is None:
            yield Refusal("the file is empty"), name, 0

    def _items_of(self, fields: Fields, shape: RowFormat) -> Iterator[tuple[Item, int]]:
        sample, size = to_sample(fields, shape)
        if isinstance(sample, Document):
            yield from ((piece, len(piece.text)) for piece in self._cutter.pieces(sample.blocks))
        else:
            yield sample, size

    def _start(self, shape: RowFormat) -> RowFormat:
        if self._writer.shapes and (shape == "text") != ("text" in self._writer.shapes):
            raise RecordError("plain text and other records can't share a source. List them as separate sources.")
        self._writer.shapes.add(shape)
        return shape

    def _submit(self, leave: int) -> None:
        """Starts on the gathered items, and writes finished batches until only `leave` are in flight."""
        self._in_flight.append((self._items, self._places, self._pool.submit(self._encode, self._items)))
        self._items, self._places, self._size = [], [], 0
        while len(self._in_flight) > leave:
            items, places, results = self._in_flight.popleft()
            for item, place, result in zip(items, places, results.result(), strict=True):
                self._write(item, place, result)
            self._writer.flush()

    def _encode(self, items: list[Item]) -> Sequence[Any]:
        results: list[Any] = list(items)  # tokenised rows and refusals are their own results

        def fill(kind: Any, encode: Callable[[list[Any]], Sequence[Any]]) -> None:
            if indices := [index for index, item in enumerate(items) if isinstance(item, kind)]:
                for index, result in zip(indices, encode([items[index] for index in indices]), strict=True):
                    results[index] = result

        if self._objective == "dpo":
            fill(tuple, lambda pairs: encode_preferences(self._tokenizer, pairs))
        else:
            fill(Piece, lambda pieces: self._tokenizer.encode_documents([piece.text for piece in pieces]))
            fill(Exchange, lambda exchanges: encode_examples(self._tokenizer, exchanges))
        return results

    def _write(self, item: Item, place: str, result: Any) -> None:
        if isinstance(result, Refusal):
            self._writer.drop(result.reason, place)
        elif not isinstance(item, Piece):
            for example in [result] if isinstance(result, Example) else result:
                self._writer.add(example.ids, example.targets)
        elif len(result) < 2 and not item.skip and not item.trim:
            self._writer.drop(NO_TARGET.reason, place)
        else:
            self._writer.add(result[item.skip : len(result) - item.trim], ends=not item.trim)
