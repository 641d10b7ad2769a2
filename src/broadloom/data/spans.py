"""Stretches of shards, and holding a share of them out for validation."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from broadloom.data.cache import digest
from broadloom.data.tokens.shards import Shard

STRIPES = 256


class Span(NamedTuple):
    """Counted in tokens, documents or pairs, as its user says."""

    shard: Shard
    start: int
    stop: int


class Chain:
    """Spans end to end, numbered through."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = [span for span in spans if span.stop > span.start]
        self._starts = [0, *itertools.accumulate(span.stop - span.start for span in self.spans)]
        self.length = self._starts[-1]

    @property
    def fingerprint(self) -> str:
        return digest([(span.shard.fingerprint, span.start, span.stop) for span in self.spans])

    def between(self, start: int, stop: int) -> Iterator[Span]:
        stop = min(stop, self.length)
        while start < stop:
            index = bisect.bisect_right(self._starts, start) - 1
            end = min(stop, self._starts[index + 1])
            shift = self.spans[index].start - self._starts[index]
            yield Span(self.spans[index].shard, start + shift, end + shift)
            start = end

    def hold_out(self, count: int, stripes: int = STRIPES) -> tuple["Chain", "Chain"]:
        """What is kept, and `count` units that aren't. They come from all over, since files are often sorted."""
        stripes = min(stripes, count)
        remaining = self.length - count
        kept: list[Span] = []
        held: list[Span] = []
        start = 0
        for stripe in range(1, stripes + 1):
            cut = remaining * stripe // stripes + count * (stripe - 1) // stripes
            stop = remaining * stripe // stripes + count * stripe // stripes
            kept += self.between(start, cut)
            held += self.between(cut, stop)
            start = stop
        return Chain([*kept, *self.between(start, self.length)]), Chain(held)
