"""JSON Lines and JSON arrays, a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from broadloom.data.readers.decoding import TextReader
from broadloom.data.readers.record import LARGEST_RECORD, TOO_DEEP, TOO_LARGE, Record
from broadloom.errors import BroadloomError

BLOCK = 2**20
NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff]")  # files that were joined end to end keep their byte-order marks
LONGEST_ATOM = 16  # a number, word or escape that the buffer's end cuts fails no further back than this


def read_json(reader: TextReader, lines: bool) -> Iterator[Record]:
    """Arrays, or values one after another. People mix up .json and .jsonl, so `lines` only words the message."""
    scanner = _Scanner(reader, " Each line must hold one whole JSON object." if lines else "")
    while first := scanner.peek():
        if first == "[":
            yield from scanner.array()
        else:
            yield scanner.value()


class _Scanner:
    """Hands the standard decoder one value at a time, from a buffer that holds little more than that value."""

    def __init__(self, reader: TextReader, advice: str) -> None:
        self._reader = reader
        self._advice = advice
        self._decode = json.JSONDecoder().raw_decode
        self._buffer = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """Skips white space and returns the next character, or nothing at the end of the file."""
        while not (found := NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._refill():
                return ""
        self._advance(found.start())
        return found.group()

    def array(self) -> Iterator[Record]:
        self._at += 1
        while self.peek() != "]":
            yield self.value()
            following = self.peek()
            if following == ",":
                self._at += 1
            elif following != "]":
                problem = "a comma or ] should come next" if following else "the file is cut off before the closing ]"
                raise BroadloomError(f"{self._reader.place(self._line)} isn't valid JSON: {problem}.")
        self._at += 1

    def value(self) -> Record:
        place = self._reader.place(self._line)
        value, end = self._parse(place)
        if end - self._at > LARGEST_RECORD:
            raise BroadloomError(f"{place}: the record {TOO_LARGE}")
        self._advance(end)
        return Record(value, place)

    def _parse(self, place: str) -> tuple[Any, int]:
        while True:
            try:
                return self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - LONGEST_ATOM
                if may_go_on and len(self._buffer) - self._at > LARGEST_RECORD:
                    raise BroadloomError(f"{place}: the record {TOO_LARGE}") from None
                if not (may_go_on and self._refill()):
                    raise self._invalid(place, error) from None
            except RecursionError:
                raise BroadloomError(f"{place}: the record {TOO_DEEP}") from None
            except ValueError:
                raise BroadloomError(f"{place}: a number has thousands of digits. Put it in quotes.") from None

    def _invalid(self, place: str, error: json.JSONDecodeError) -> BroadloomError:
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        near = self._buffer[max(self._at, error.pos - 20) : error.pos + 20]
        later = f" on line {line}" if line > self._line and not self._advice else ""
        return BroadloomError(f"{place} isn't valid JSON: {problem}{later}, near {near!r}.{self._advice}")

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        """Doubles what is unread, so that a long value is parsed a few times only."""
        more = self._reader.read(max(BLOCK, len(self._buffer) - self._at))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
