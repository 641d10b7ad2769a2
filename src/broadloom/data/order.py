"""The order of a run's rows. Any row is found by arithmetic on its number, with no table and no replay."""

import bisect
import hashlib
import itertools
import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from broadloom.data.cache import digest
from broadloom.data.layouts import Layout
from broadloom.data.rows import IGNORED, Rows

WORD = 2**64 - 1
ROUNDS = 8


class InOrder:
    """Each row of several sources once."""

    def __init__(self, layouts: Sequence[Layout], sequence_length: int) -> None:
        self.layouts = layouts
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
                used = self.layouts[source].fill(index, rows, row, self._first_pairs[source])
            rows.positions[row, used:] = np.arange(self._sequence_length - used)
        return rows


class Shuffled(InOrder):
    """Each source gives all of its rows before it gives any again, in a new order every time round."""

    def __init__(
        self,
        layouts: Sequence[Layout],
        sequence_length: int,
        weights: Sequence[float],
        seed: int,
        length: int,
        first: int = 0,
    ) -> None:
        """`first` is the number of the first row. Earlier numbers belong to steps that are over, and aren't read."""
        super().__init__(layouts, sequence_length)
        self._interleaving = Interleaving(weights)
        self._first = first
        self._seed = seed
        self.length = length
        self.fingerprint = digest([self.fingerprint, [str(share) for share in self._interleaving.shares], seed])

    def locate(self, number: int) -> tuple[int, int]:
        source, count = self._interleaving.locate(number - self._first)
        length = self.layouts[source].length
        epoch, index = divmod(count, length)
        return source, permute(index, length, (self._seed, source, epoch))


@lru_cache(maxsize=1024)
def _round_keys(key: tuple[int, ...]) -> tuple[int, ...]:
    return struct.unpack(f"<{ROUNDS}Q", hashlib.shake_128(repr(key).encode()).digest(8 * ROUNDS))


def permute(index: int, length: int, key: tuple[int, ...]) -> int:
    """Where `index` goes in the shuffle of `range(length)` that `key` names.

    A Feistel network shuffles the smallest square that holds the range, and is applied again until it lands inside the
    range (Black and Rogaway, "Ciphers with Arbitrary Finite Domains").
    """
    side = max(4, math.isqrt(length - 1) + 1)
    while True:
        left, right = divmod(index, side)
        for round_key in _round_keys(key):
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & WORD  # the constants are SplitMix64's
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & WORD
            left, right = right, (left + (mixed >> 24)) % side
        index = left * side + right
        if index < length:
            return index


class Interleaving:
    """Deals rows out among sources in proportion to their weights, evenly over any stretch.

    The sources are halved again and again. Of its first n rows, a group gives n * share, rounded, to its first half.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [weight / sum(exact) for weight in exact]
        self._totals = [0]
        scale = math.lcm(*(share.denominator for share in self.shares))
        for share in self.shares:
            self._totals.append(self._totals[-1] + int(share * scale))

    def locate(self, row: int) -> tuple[int, int]:
        """The source that this row comes from, and how many rows that source gave before."""
        low, high = 0, len(self.shares)
        while high - low > 1:
            middle = (low + high) // 2
            part, whole = self._totals[middle] - self._totals[low], self._totals[high] - self._totals[low]
            before, after = ((count * part + whole // 2) // whole for count in (row, row + 1))
            if after > before:
                row, high = before, middle
            else:
                row, low = row - before, middle
        return low, row
