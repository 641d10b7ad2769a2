"""Tokenises samples in parallel, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from broadloom.chat.sandbox import stop_workers
from broadloom.data.readers.record import Record
from broadloom.data.records.reading import SampleReader
from broadloom.data.records.samples import Document, Exchange, Pair
from broadloom.data.records.tokenised import NO_TARGET
from broadloom.data.tokens.long_text import Piece, TextCutter
from broadloom.data.tokens.store import ShardWriter
from broadloom.text import Example, Refusal, Tokenizer, encode_examples, encode_preferences

BATCH_ITEMS = 4096
# The tokenizer spreads a batch over all cores and releases the interpreter. With a few batches in flight, it stays
# busy while this thread parses and writes. A template renders a batch on one core, so chats take one for each.
TEXT_BATCH, TEXT_BATCHES_IN_FLIGHT = 2**20, 3  # characters
CHAT_BATCH = 2**18

Item = Piece | Exchange | Pair | Example | Refusal


class Tokenising:
    """One pass over some of a source's files."""

    def __init__(self, reader: SampleReader, tokenizer: Tokenizer, writer: ShardWriter) -> None:
        self._reader = reader
        self._tokenizer = tokenizer
        self._writer = writer
        self._cutter = TextCutter(tokenizer)
        self._cores = _cores()
        self._pool = ThreadPoolExecutor(max(TEXT_BATCHES_IN_FLIGHT, self._cores))
        self._in_flight: deque[tuple[list[Item], list[str], Future[Sequence[Any]]]] = deque()
        self._items: list[Item] = []
        self._places: list[str] = []
        self._size = 0

    def run(self, inputs: Iterable[tuple[str, Iterator[Record]]], advance: Callable[[], None]) -> None:
        """Each input is a name with its records. `advance` is called after each batch."""
        with self._pool:
            for item, place, size in self._read(inputs):
                self._items.append(item)
                self._places.append(place)
                self._size += size
                has_chats = "chat" in self._reader.forms
                if self._size >= (CHAT_BATCH if has_chats else TEXT_BATCH) or len(self._items) >= BATCH_ITEMS:
                    self._submit(leave=self._cores if has_chats else TEXT_BATCHES_IN_FLIGHT)
                    advance()
            self._submit(leave=0)
        stop_workers(keep=1)
        advance()

    def _read(self, inputs: Iterable[tuple[str, Iterator[Record]]]) -> Iterator[tuple[Item, str, int]]:
        for name, records in inputs:
            for sample, place, size in self._reader.read(name, records):
                if isinstance(sample, Document):
                    yield from ((piece, place, len(piece.text)) for piece in self._cutter.pieces(sample.blocks))
                else:
                    yield sample, place, size
            if self._reader.is_done:
                return

    def _submit(self, leave: int) -> None:
        """Starts on the gathered items, and writes finished batches until only `leave` are in flight."""
        if "chat" in self._reader.forms:
            _ = self._tokenizer.chat  # set up once, before the threads ask for it together
        self._in_flight.append((self._items, self._places, self._pool.submit(self._encode, self._items)))
        self._items, self._places, self._size = [], [], 0
        while len(self._in_flight) > leave:
            items, places, results = self._in_flight.popleft()
            for item, place, result in zip(items, places, results.result(), strict=True):
                self._write(item, place, result)
            self._writer.flush(is_text="text" in self._reader.formats)

    def _encode(self, items: list[Item]) -> Sequence[Any]:
        results: list[Any] = list(items)  # tokenised rows and refusals are their own results

        def fill(kind: Any, encode: Callable[[list[Any]], Sequence[Any]]) -> None:
            if indices := [index for index, item in enumerate(items) if isinstance(item, kind)]:
                for index, result in zip(indices, encode([items[index] for index in indices]), strict=True):
                    results[index] = result

        fill(Piece, lambda pieces: self._tokenizer.encode_documents([piece.text for piece in pieces]))
        fill(Exchange, lambda exchanges: encode_examples(self._tokenizer, exchanges))
        fill(tuple, lambda pairs: encode_preferences(self._tokenizer, pairs))
        return results

    def _write(self, item: Item, place: str, result: Any) -> None:
        if isinstance(result, Refusal):
            self._reader.findings.drop(result.reason, place)
        elif not isinstance(item, Piece):
            examples = [result] if isinstance(result, Example) else list(result)
            self._reader.note_encoded(examples, place)
            for example in examples:
                self._writer.add(example.ids, example.targets)
        elif len(result) < 2 and not item.skip and not item.trim:
            self._reader.findings.drop(NO_TARGET.reason, place)
        else:
            self._writer.add(result[item.skip : len(result) - item.trim], ends=not item.trim)


def _cores() -> int:
    """As many as the tokenizer takes."""
    given = os.environ.get("RAYON_NUM_THREADS", "")
    if given.isdecimal() and int(given):
        return int(given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
