"""Chooses which examples share a row."""

import bisect
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray


def pack(lengths: NDArray[np.int64], capacity: int) -> list[list[int]]:
    """Rows of indices into `lengths`, none of which may exceed `capacity`. Rows are sorted by their first example.

    While any example would fit, a row takes the next of a fixed shuffle, and after that the longest that fits. This
    fills rows about as well as best-fit-decreasing, without its rows of examples that are all alike.
    """
    sizes = lengths.tolist()
    shuffled = np.random.RandomState(0).permutation(len(sizes)).tolist()  # numpy never changes this generator
    waiting: defaultdict[int, deque[int]] = defaultdict(deque)  # by size, in shuffled order
    for index in shuffled:
        waiting[sizes[index]].append(index)
    sizes_left = sorted(waiting)
    taken = [False] * len(sizes)
    upcoming = (index for index in shuffled if not taken[index])

    rows = []
    while sizes_left:
        row, room = [], capacity
        while sizes_left and sizes_left[0] <= room:
            fitting = bisect.bisect_right(sizes_left, room)
            size = sizes[next(upcoming)] if room > sizes_left[-1] else sizes_left[fitting - 1]
            row.append(waiting[size].popleft())
            taken[row[-1]] = True
            room -= size
            if not waiting[size]:
                del sizes_left[bisect.bisect_left(sizes_left, size)]
        rows.append(sorted(row))
    return sorted(rows)
