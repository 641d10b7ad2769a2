"""The tile sizes of each kernel. A table takes the place of autotuning, so a first call only compiles."""

from dataclasses import dataclass
from typing import Literal

Kernel = Literal["forward", "queries", "keys", "narrow_keys", "remote_keys"]


@dataclass(frozen=True)
class Tiling:
    rows: int  # of the tile that a program owns
    step: int  # rows of the other side in each turn of its loop
    warps: int
    stages: int
    resident: bool = False  # keep the tile's own operands in registers
    registers: int | None = None  # a cap for each thread, so that two programs fit on a multiprocessor
    specialized: bool = False
    variant: int = 1
    programs: int = 512  # heads are run together until they have this many tiles


# By kernel, padded head size, and whether a pattern limits the step to its block.
_HOPPER: dict[tuple[Kernel, int, bool], Tiling] = {
    ("forward", 64, False): Tiling(128, 64, 8, 3),
    ("forward", 64, True): Tiling(128, 64, 8, 3),
    ("forward", 128, False): Tiling(128, 128, 8, 3),
    ("forward", 128, True): Tiling(128, 64, 8, 3),
    ("queries", 64, False): Tiling(128, 64, 8, 3),
    ("queries", 64, True): Tiling(128, 64, 8, 3),
    ("queries", 128, False): Tiling(128, 64, 8, 3),
    ("queries", 128, True): Tiling(128, 64, 8, 3),
    ("keys", 64, False): Tiling(64, 64, 4, 3),
    ("keys", 64, True): Tiling(64, 64, 4, 3),
    ("keys", 128, False): Tiling(128, 64, 8, 3),
    ("keys", 128, True): Tiling(128, 64, 8, 3),
    ("narrow_keys", 64, True): Tiling(64, 64, 4, 2),
    ("narrow_keys", 128, True): Tiling(64, 64, 4, 2),
}

# For every other card, and for wide heads. These fit the 99 KiB of shared memory of the smallest Ampere cards.
_PORTABLE: dict[tuple[Kernel, int], Tiling] = {
    ("forward", 64): Tiling(128, 64, 4, 3),
    ("forward", 128): Tiling(128, 32, 8, 3),
    ("forward", 256): Tiling(64, 32, 4, 2),
    ("queries", 64): Tiling(64, 64, 4, 3),
    ("queries", 128): Tiling(64, 32, 4, 3),
    ("queries", 256): Tiling(32, 32, 4, 2),
    ("keys", 64): Tiling(64, 32, 4, 3),
    ("keys", 128): Tiling(64, 32, 4, 2),
    ("keys", 256): Tiling(32, 32, 8, 2),
}


def tiling(kernel: Kernel, width: int, *, sparse: bool, hopper: bool) -> Tiling:
    """`narrow_keys` is the keys' kernel under a local window so short that a tall tile would be mostly masked."""
    width, kernel = max(width, 64), "keys" if kernel == "remote_keys" else kernel
    if hopper and width <= 128:
        return _HOPPER[kernel, width, sparse]
    return _PORTABLE["keys" if kernel == "narrow_keys" else kernel, width]
