"""Row sets over several sources: each row once in order, or shuffled and mixed without end."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from broadloom.data.cache import digest
from broadloom.data.layouts import Layout
from broadloom.data.order import Interleaving, permute
from broadloom.data.rows import IGNORED, Rows


class InOrder:
    def __init__(self, layouts: Sequence[Layout], sequence_length: int) -> None:
        self._layouts = layouts
        self._sequence_length = sequence_length
        self._first_rows = [0, *itertools.accumulate(layout.length for layout in layouts)]
        self._first_pairs = [0, *itertools.accumulate(layout.pairs for layout in layouts)]
        self.length = self._first_rows[-1]
        self.pairs = self._first_pairs[-1]
        self.fingerprint = digest([layout.fingerprint for layout in layouts])

    def locate(self, number: int) -> tuple[int, int]:
        """A row's source, and its index there."""
        source = bisect.bisect_right(self._first_rows, number) - 1
        return source, number - self._first_rows[source]

    def read(self, start: int, stop: int) -> Rows:
        shape = (stop - start, self._sequence_length)
        rows = Rows(
            tokens=np.zeros(shape, np.int64),
            labels=np.full(shape, IGNORED, np.int64),
            positions=np.empty(shape, np.int64),
            sequences=np.full(shape, -1, np.int64) if self.pairs else None,
        )
        for row, number in enumerate(range(start, stop)):
            used = 0
            if number < self.length:
                source, index = self.locate(number)
                used = self._layouts[source].fill(index, rows, row, self._first_pairs[source])
            rows.positions[row, used:] = np.arange(self._sequence_length - used)
        return rows


class Shuffled(InOrder):
    """Each source gives all of its rows before it gives any again, in a new order every time round."""

    def __init__(
        self, layouts: Sequence[Layout], sequence_length: int, weights: Sequence[float], seed: int, length: int
    ) -> None:
        super().__init__(layouts, sequence_length)
        self._interleaving = Interleaving(weights)
        self._seed = seed
        self.length = length
        self.fingerprint = digest([self.fingerprint, [str(share) for share in self._interleaving.shares], seed])

    def locate(self, number: int) -> tuple[int, int]:
        source, count = self._interleaving.locate(number)
        length = self._layouts[source].length
        epoch, index = divmod(count, length)
        return source, permute(index, length, (self._seed, source, epoch))
