"""What every layer declares."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from broadloom.spec.cost import Cost, Usage
from broadloom.spec.parameters import Parameter

Lengths = NDArray[np.int64]
Kind = TypeVar("Kind")


class Ranks(NamedTuple):
    tensor: int
    context: int
    pipeline: int
    expert: int = 1


class Obstacle(NamedTuple):
    key: str  # of `parallel`
    problem: str


class Layer:
    """A layer that is made of others names them in `parts`, and declares only what it adds to them.

    Names are relative to the layer's unit, so blocks that are alike are equal, and the planner costs them once.
    """

    # If not, its backward pass needn't wait for them, and their slot can be given away sooner.
    backward_reads_weights = True

    def parts(self) -> tuple["Layer", ...]:
        return ()

    def parameters(self) -> Iterator[Parameter]:
        for part in self.parts():
            yield from part.parameters()

    def mixing_flops(self, lengths: Lengths) -> float:
        """Forward FLOPs between the tokens of documents of these lengths. Those with weights are counted from them."""
        return sum(part.mixing_flops(lengths) for part in self.parts())

    def cost(self, usage: Usage) -> Cost:
        return sum((part.cost(usage) for part in self.parts()), Cost())

    def obstacles(self, ranks: Ranks) -> Iterator[Obstacle]:
        for part in self.parts():
            yield from part.obstacles(ranks)

    def find(self, kind: type[Kind]) -> Iterator[Kind]:
        """The layers of one kind, among this one and all that it is made of."""
        if isinstance(self, kind):
            yield self
        for part in self.parts():
            yield from part.find(kind)
