"""The feed-forward part of a block."""

from torch import Tensor

from broadloom.model.batch import Batch
from broadloom.model.layers.base import Layer, Scope
from broadloom.model.layers.linear import Matmul
from broadloom.ops.float8 import ScaleGuess
from broadloom.spec import layers as specs


class FeedForward(Layer):
    def __init__(self, spec: specs.FeedForward, scope: Scope) -> None:
        self.up, self.down, self.activation = Matmul(spec.up, scope), Matmul(spec.down, scope), spec.activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.up.then(self.activation, self.down, x, batch)

    @property
    def float8_input(self) -> ScaleGuess | None:
        return self.up.float8_input
