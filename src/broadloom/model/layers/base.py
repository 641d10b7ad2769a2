"""What a layer is built from, and what a branch of a block expects of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from broadloom.model.batch import Batch
from broadloom.model.splits import Splits
from broadloom.model.weights import UnitWeights
from broadloom.ops import Vocabulary, Weight
from broadloom.ops.quantised.float8 import ScaleGuess
from broadloom.spec.units import Unit


@dataclass(frozen=True)
class Scope:
    """A unit's weights, and the ranks that split them."""

    unit: Unit
    weights: UnitWeights
    splits: Splits
    slice_tokens: int | None = None  # a feed-forward part takes at most so many at once
    expert_weights: UnitWeights | None = None  # under expert parallelism, where they lie apart from the others

    def __getitem__(self, name: str) -> Weight:
        """By the name that the layer's spec gives it."""
        return self.weights[self.unit.prefix + name]

    def vocabulary(self, name: str) -> Vocabulary:
        entry, group = self.weights.entries[name], self.splits.tensor
        return Vocabulary(self[name], group.rank * entry.rows, len(entry.box.rows), group)


class Layer(ABC):
    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """[tokens, hidden] to this tensor rank's term of the update, which has the same shape."""

    def unread(self, x: Tensor, batch: Batch) -> Tensor:
        """The same graph, for a caller that won't read the output. So the last product may be left out."""
        return self(x, batch)

    @property
    def float8_input(self) -> ScaleGuess | None:
        """If only FP8 matmuls read its input, what they know of its size. The norm before it then casts for them."""
        return None
