"""Compact state as a checkpoint sees it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

CHUNK = 1 << 22


@dataclass(frozen=True)
class Expansion:
    """Stands for a contiguous fp32 tensor that no memory has room for. Its values are worked out as they are read."""

    read: Callable[[int, int], Tensor]  # from a start to a stop
    shape: tuple[int, ...]
    start: int = 0
    dtype = torch.float32

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.shape)

    def __getitem__(self, span: slice) -> "Expansion":
        return Expansion(self.read, (span.stop - span.start,), self.start + span.start)

    def view(self, shape: tuple[int, ...]) -> "Expansion":
        return replace(self, shape=shape)

    def chunks(self) -> Iterator[Tensor]:
        stop = self.start + math.prod(self.shape)
        return (self.read(start, min(start + CHUNK, stop)) for start in range(self.start, stop, CHUNK))

    def float(self) -> Tensor:
        return torch.cat(list(self.chunks())).view(self.shape)
