"""What of a source never reached its tokens: dropped records, lost text and unused fields."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any, Self

from broadloom.chat.messages import LOST_REASONING

MOST_ENTRIES = 64  # of each sort: a template's errors, or a record's keys, may differ every time
MOST_WARNINGS = 6  # about unused fields, before the rest share a line
MOST_NAMES = 12
IN_TURNS = "*."  # before the name of a key that lies inside turns
TOO_LONG = "too long"  # the packing rule words it


class Kind(IntEnum):
    """Of an unused field. Where its values differ, the highest holds."""

    BOOKKEEPING = 0
    FLAG = 1
    MEDIA = 2
    TEXT = 3


@dataclass
class Count:
    count: int
    first: str  # where the first one is

    def describe(self, reason: str) -> str:
        return f"dropped {self.count:,} (first: {self.first}): {reason.rstrip('.')}."

    def __str__(self) -> str:
        return f"{self.count:,} record{'s' * (self.count != 1)} (first: {self.first})"


@dataclass
class Unused(Count):
    kind: int = Kind.BOOKKEEPING
    offer: str = ""  # a sentence with the mapping that would use it


@dataclass
class Findings:
    dropped: dict[str, Count] = field(default_factory=dict)  # by reason
    notes: dict[str, Count] = field(default_factory=dict)  # about records that were kept, such as text that they lost
    unused: dict[str, Unused] = field(default_factory=dict)  # by the field's name

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        dropped, notes = ({key: Count(**one) for key, one in saved[sort].items()} for sort in ("dropped", "notes"))
        return cls(dropped, notes, {name: Unused(**one) for name, one in saved["unused"].items()})

    def save(self) -> dict[str, Any]:
        return asdict(self)

    def drop(self, reason: str, place: str, count: int = 1) -> None:
        _add(self.dropped, reason, Count(count, place), "other reasons")

    def note(self, text: str, place: str) -> None:
        _add(self.notes, text, Count(1, place), "more is amiss")

    def count_unused(self, name: str, kind: Kind, place: str) -> Unused | None:
        """Returns the entry if this value has changed what is known of the field, so that its offer is due."""
        if (known := self.unused.get(name)) and known.kind >= kind:
            known.count += 1
            return None
        entry = self._add_unused(name[:100], Unused(1, place, kind))
        return entry if entry is self.unused.get(name) else None

    def add(self, other: "Findings") -> None:
        for reason, dropped in other.dropped.items():
            self.drop(reason, dropped.first, dropped.count)
        for text, noted in other.notes.items():
            _add(self.notes, text, noted, "more is amiss")
        for name, unused in other.unused.items():
            self._add_unused(name, unused)

    def _add_unused(self, name: str, more: Unused) -> Unused:
        known = self.unused.get(name)
        if known is None and sum(one.kind == more.kind for one in self.unused.values()) >= MOST_ENTRIES:
            name, known = "...", self.unused.get("...")
        higher = known if known and known.kind >= more.kind else more
        self.unused[name] = replace(higher, count=more.count + (known.count if known else 0))
        return self.unused[name]

    def lines(self, warn_of_reasoning: bool) -> Iterator[tuple[int, str]]:
        """Each with its level for the log."""
        for reason, dropped in self.dropped.items():
            remedy = f" {_KEEP_REASONING}." if reason.endswith(LOST_REASONING) else ""
            yield logging.WARNING, dropped.describe(reason) + remedy
        for text, noted in self.notes.items():
            if text != LOST_REASONING:
                yield logging.WARNING, f"in {noted}, {text}."
            elif not warn_of_reasoning:
                yield logging.INFO, f"in {noted}, {text}."
            else:
                yield (
                    logging.WARNING,
                    f"in {noted}, {text}. {_KEEP_REASONING}, or `reasoning: template` to leave it so.",
                )

        ranked = sorted(self.unused.items(), key=lambda entry: -entry[1].kind)
        notable = [entry for entry in ranked if entry[1].kind != Kind.BOOKKEEPING]
        for name, unused in notable[:MOST_WARNINGS]:
            yield logging.WARNING, _describe(name, unused)
        if rest := notable[MOST_WARNINGS:]:
            yield logging.WARNING, f"more text and flags are unused: {_names(rest, len(rest))}."
        if quiet := ranked[len(notable) :]:
            yield logging.INFO, f"unused fields: {_names(quiet, MOST_NAMES)}."


_KEEP_REASONING = "Set the source's `reasoning: keep` to train it"


def _add(counts: dict[str, Count], key: str, more: Count, overflow: str) -> None:
    key = key if key in counts or len(counts) < MOST_ENTRIES else overflow
    counts.setdefault(key, Count(0, more.first)).count += more.count


def _describe(name: str, unused: Unused) -> str:
    what = {Kind.FLAG: "the flag", Kind.MEDIA: "the media of", Kind.TEXT: "the text of"}[Kind(unused.kind)]
    offer = f" {unused.offer}" if unused.offer else ""
    return f"{what} {_shown(name)} is unused in {unused}.{offer} If it isn't needed, add it to the source's `ignore`."


def _shown(name: str) -> str:
    return f"`{name.removeprefix(IN_TURNS)}`" + " in turns" * name.startswith(IN_TURNS)


def _names(entries: list[tuple[str, Unused]], most: int) -> str:
    names = [f"{_shown(name)} ({unused.count:,})" for name, unused in entries[:most]]
    return ", ".join(names + [f"and {len(entries) - most} more"] * (len(entries) > most))
