"""What prepared data holds, for a person to check before training on it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from broadloom.data.findings import Count, Kind
from broadloom.data.prompts import Prompts
from broadloom.data.rows import IGNORED, Rows
from broadloom.data.sources import PreparedSource
from broadloom.text import Tokenizer

MEASURED = 100_000  # lengths come from at most this many of a source's documents, evenly spaced
PERCENTILES = {"shortest": 0, "median": 50, "99th percentile": 99, "longest": 100}


@dataclass(frozen=True)
class Summary:
    path: str
    unit: str
    count: int | None  # of units that were tokenised; unknown for a token file with no index
    lengths: dict[str, int]  # in tokens, before any is dropped or cut for its length
    tokens: int  # in the rows, so less what is dropped or held out
    rows: int
    fill: float
    held_out_rows: int
    dropped: dict[str, Count]  # by reason
    notes: dict[str, Count]  # about records that were kept, such as text that they lost
    unused: dict[str, dict[str, object]]  # by the field's name

    def lines(self) -> Iterator[str]:
        rows = f"{self.rows:,} prompts" if self.unit == "prompts" else f"{self.rows:,} rows, {self.fill:.1%} full"
        yield f"{self.path}: {self.tokens:,} tokens in {rows}"
        if self.count:
            lengths = ", ".join(f"{name} {length:,}" for name, length in self.lengths.items())
            yield f"  {self.unit} read: {self.count:,}; their lengths in tokens: {lengths}"
        if self.held_out_rows:
            yield f"  {self.held_out_rows:,} more rows are held out for validation"
        for reason, lost in self.dropped.items():
            yield f"  {lost.describe(reason)}"


def summarise(source: PreparedSource, sequence_length: int) -> Summary:
    count, lengths = _lengths(source)
    return Summary(
        path=source.path,
        unit=source.unit,
        count=count or None,
        lengths={name: int(np.percentile(lengths, share)) for name, share in PERCENTILES.items() if count},
        tokens=source.layout.tokens,
        rows=source.layout.length,
        fill=min(1.0, source.layout.tokens / (source.layout.length * sequence_length)),
        held_out_rows=source.held_out.length if source.held_out else 0,
        dropped=source.findings.dropped,
        notes=source.findings.notes,
        unused={
            name: vars(one) | {"kind": Kind(one.kind).name.lower()} for name, one in source.findings.unused.items()
        },
    )


def _lengths(source: PreparedSource) -> tuple[int, np.ndarray]:
    """How many units it has, and the lengths of some."""
    if isinstance(source.layout, Prompts):
        return source.layout.length, np.array([len(prompt.tokens) for prompt in source.layout.prompts])
    step = 2 if source.unit == "pairs" else 1
    count = sum(shard.documents for shard in source.shards) // step
    spacing = step * (count // MEASURED + 1)
    chosen = [(shard, np.arange(0, shard.documents, spacing)) for shard in source.shards]
    return count, np.concatenate([shard.borders(firsts + step) - shard.borders(firsts) for shard, firsts in chosen])


class Stretch(NamedTuple):
    text: str
    trained: bool


def row_documents(rows: Rows, row: int, tokenizer: Tokenizer) -> Iterator[list[Stretch]]:
    """The text of each document in a row, split where training starts or stops. Padding is left out."""
    borders = [*np.flatnonzero(rows.positions[row] == 0).tolist(), rows.tokens.shape[1]]
    for start, stop in itertools.pairwise(borders):
        tokens, labels = rows.tokens[row, start:stop], rows.labels[row, start:stop]
        if not tokens.any() and (labels == IGNORED).all():
            continue
        trained = [False, *(labels[:-1] != IGNORED).tolist()]  # a slot's label is the token after it
        groups = itertools.groupby(zip(trained, tokens.tolist(), strict=True), key=lambda slot: slot[0])
        yield [Stretch(_decode([token for _, token in slots], tokenizer), flag) for flag, slots in groups]


def _decode(ids: list[int], tokenizer: Tokenizer) -> str:
    """Ids that came with the data may be unknown to the tokenizer, and are then shown as numbers."""
    return tokenizer.decode(ids) if max(ids) < tokenizer.vocab_size else "".join(f"<{token}>" for token in ids)
