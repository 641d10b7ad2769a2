"""Reads a source's records as samples: in which format, in which form, how many, and with what left over."""

import datetime
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from broadloom.config.schema import Objective, RowFormat, Source
from broadloom.data.findings import IN_TURNS, TOO_LONG, Findings, Kind
from broadloom.data.readers.record import Record
from broadloom.data.records.fields import MARKING_FIELDS, MARKS, TURN_FIELDS, Fields, RecordError
from broadloom.data.records.meanings import kind_of, unused_fields
from broadloom.data.records.offers import offer_for_field, offer_for_source, offer_for_turn_key, written
from broadloom.data.records.samples import EMPTY, Document, Exchange, Sample, checked_size, to_samples
from broadloom.data.records.turns import USUAL_ROLES
from broadloom.errors import BroadloomError
from broadloom.spec.objectives import OBJECTIVES
from broadloom.text import Completion, Conversation, Example, Refusal

EXAMPLES: tuple[RowFormat, ...] = ("chat", "sharegpt", "alpaca", "completion")
FORMATS: dict[str, tuple[RowFormat, ...]] = {
    "text": ("text", "tokenised"),
    "answers": (*EXAMPLES, "tokenised"),
    "pairs": ("preference",),
    "text or answers": (*EXAMPLES, "text", "tokenised"),
}
ACCEPTED = {objective: FORMATS[spec.rows] for objective, spec in OBJECTIVES.items() if spec.rows in FORMATS}
LARGEST_EXAMPLE = 2**22  # characters, about a million tokens. An example is tokenised whole, at 200 bytes a token.
TRIAL_RECORDS = 20
PLAIN_FIELDS = {*MARKING_FIELDS, "system", "input", "labels"}


@dataclass(frozen=True)
class Reading:
    """How to read a source, beyond its own settings."""

    objective: Objective
    templated: bool = False  # plain strings get the chat template too
    limit: float = math.inf  # records
    longest: float = math.inf  # tokens in an example, past which it needn't be tokenised to be dropped
    date: datetime.date | None = None


class SampleReader:
    """One pass over some of a source's files."""

    def __init__(self, source: Source, reading: Reading, longest_token: int) -> None:
        self._source = source
        self._reading = reading
        self._longest_token = longest_token
        self.findings = Findings()
        self.formats: set[RowFormat] = set()
        self.forms: set[str] = set()  # "plain" and "chat"
        self._records = 0
        self._is_plain = not reading.templated and reading.date is None
        self._unseen = source.fields.keys() - TURN_FIELDS  # mapped fields that no record has had yet
        # Of the examples' least possible lengths. The list is empty until one is skipped.
        self._longest_kept = 0
        self._shortest_skipped: list[int] = []

    def manifest(self) -> dict[str, Any]:
        return {
            "formats": sorted(self.formats),
            "forms": sorted(self.forms),
            "is_plain": self._is_plain and not self.findings.dropped,
            "records": self._records,
            "unseen": sorted(self._unseen),
            "longest_kept": self._longest_kept,
            "shortest_skipped": self._shortest_skipped,
            "findings": self.findings.save(),
        }

    @property
    def is_done(self) -> bool:
        """A source that turns out to have both forms is read again, all as chats."""
        return self._records >= self._reading.limit or len(self.forms) > 1

    def read(self, name: str, records: Iterator[Record]) -> Iterator[tuple[Sample, str, int]]:
        """A file's samples, each with its place and its size. A document's size shows only as it is read."""
        format, count = None, self._records
        for record, place in records:
            try:
                fields = Fields(record, self._source.fields, self._source.ignore)
                views = fields.each()
                for view in views:
                    format = format or self._choose_format(view, records)
                    self._unseen = self._unseen and {field for field in self._unseen if not view.has(field)}
                    self._records += 1
                    for sample in to_samples(view, format, self._reading.templated):
                        if isinstance(sample, Refusal):
                            view.take_usual()
                        checked, size = self._checked(sample, place)
                        yield checked, place, size
                    if self.is_done and view is not views[-1]:
                        return
            except RecordError as error:
                raise BroadloomError(f"{place}: {error}") from None
            if not views:
                yield EMPTY, place, 0
            elif format:
                self._note_unused(fields, format, place)
            if self.is_done:
                return
        if self._records == count:
            yield Refusal("the file is empty"), name, 0

    def note_encoded(self, examples: list[Example], place: str) -> None:
        """Counts what the chat template left out of one record."""
        for loss in sorted({loss for example in examples for loss in example.losses}):
            self.findings.note(loss, place)
        for key, value in {key: value for example in examples for key, value in example.unused.items()}.items():
            if key not in self._source.ignore and not any(path.endswith(f".*.{key}") for path in self._source.ignore):
                name = key if key.startswith("chat_template_kwargs.") else IN_TURNS + key
                if (unused := self.findings.count_unused(name, kind_of(key, value), place)) and name != key:
                    unused.offer = offer_for_turn_key(self._source, key, value)

    def _note_unused(self, fields: Fields, format: RowFormat, place: str) -> None:
        self._is_plain = self._is_plain and (bool(fields.mapping) or fields.used.keys() <= PLAIN_FIELDS)
        for path, kind in unused_fields(fields):
            if (unused := self.findings.count_unused(path, kind, place)) and kind != Kind.BOOKKEEPING:
                unused.offer = offer_for_field(fields.record, self._source, format, path, kind)

    def _checked(self, sample: Sample, place: str) -> tuple[Sample, int]:
        if isinstance(sample, Document | Refusal):
            return sample, 0
        if isinstance(sample, Example):
            return sample, len(sample.ids)
        exchanges = [self._finished(one, place) for one in (sample if isinstance(sample, tuple) else [sample])]
        size = sum(map(_size, exchanges))
        if size > LARGEST_EXAMPLE:
            return Refusal(f"over {LARGEST_EXAMPLE:,} characters"), 0
        least = sum(-(-len(text) // self._longest_token) for one in exchanges for text in _surely_written(one))
        if least > self._reading.longest:
            self._shortest_skipped = [min([least, *self._shortest_skipped])]
            return Refusal(TOO_LONG), 0
        self._longest_kept = max(self._longest_kept, least)
        return ((exchanges[0], exchanges[1]) if isinstance(sample, tuple) else exchanges[0]), size

    def _finished(self, exchange: Exchange, place: str) -> Exchange:
        self.forms.add("plain" if isinstance(exchange, Completion) else "chat")
        if isinstance(exchange, Completion):
            return exchange
        self._is_plain = self._is_plain and all(
            len(one) == 2 and type(one["content"]) is str for one in exchange.messages
        )
        for role in {turn["role"] for turn in exchange.messages} - USUAL_ROLES:
            self.findings.note(f"the role {role[:40]!r} is unknown, so its turns are rendered but not trained", place)
        if not (self._source.reasoning or self._reading.date):
            return exchange
        return replace(exchange, reasoning=self._source.reasoning or "template", date=self._reading.date)

    def _choose_format(self, fields: Fields, later: Iterator[Record]) -> RowFormat:
        """A file's format, from its first record. If it has none, later records help to find a mapping."""
        source, accepted = self._source, ACCEPTED[self._reading.objective]
        for field in source.fields.keys() & MARKING_FIELDS:
            fields.require(field)
        present = [format for format, marks in MARKS.items() if all(map(fields.has, marks))]
        mapped = [format for format in present if source.fields.keys() & MARKS[format]]
        candidates = [source.format] if source.format else mapped or present
        format = next((format for format in candidates if format in accepted), None)
        try:
            if format is None:
                raise RecordError(self._why_unusable(fields, candidates))
            to_samples(Fields(fields.record, fields.mapping, fields.ignore), format)
        except RecordError as error:
            head: list[Any] = [fields.record]
            with suppress(BroadloomError):
                head += (record for record, _ in itertools.islice(later, TRIAL_RECORDS))
            mapping = offer_for_source(head, source, [source.format] if source.format in accepted else accepted)
            offer = f" These can be read as `{written({'path': source.path, 'fields': mapping})}`." if mapping else ""
            raise RecordError(f"{error}{offer}") from None
        if self.formats and (format == "text") != ("text" in self.formats):
            raise RecordError("plain text and other records can't share a source. List them as separate sources.")
        self.formats.add(format)
        return format

    def _why_unusable(self, fields: Fields, candidates: list[RowFormat]) -> str:
        objective = self._reading.objective
        wanted = " or ".join("+".join(f"`{mark}`" for mark in MARKS[format]) for format in ACCEPTED[objective])
        needs = f"`objective: {objective}` needs {wanted}"
        if not candidates:
            return f"the record's fields are {fields.listing()}, and {needs}, or the source's `fields` to map them."
        suited = next(other for other, formats in ACCEPTED.items() if candidates[0] in formats)
        return f"this is {candidates[0]} data, and {needs}. Use the objective {suited}."


def _size(exchange: Exchange) -> int:
    if isinstance(exchange, Completion):
        return checked_size([exchange.prompt, exchange.completion])
    return checked_size([exchange.messages, exchange.tools, exchange.variables])


def _surely_written(exchange: Exchange) -> list[str]:
    """Texts that no template leaves out, or else the chat is dropped for that."""
    if isinstance(exchange, Conversation):
        return [
            turn["content"].strip() if turn["role"] == "user" else turn["content"].strip()[:1]
            for turn in exchange.messages
            if isinstance(turn["content"], str) and "tool_calls" not in turn
        ]
    return [exchange.prompt + exchange.completion]
