"""The order of a run's rows. Any row is found by arithmetic on its number, with no table and no replay."""

import hashlib
import math
import struct
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

WORD = 2**64 - 1
ROUNDS = 8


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
