"""RMSNorm and LayerNorm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from broadloom.spec.cost import Cost, Operand, Usage
from broadloom.spec.layers.base import Layer
from broadloom.spec.parameters import Parameter


@dataclass(frozen=True)
class Norm(Layer):
    name: str
    width: int
    eps: float
    centred: bool = False  # a LayerNorm, which also has a bias
    one_plus: bool = False  # it multiplies by 1 + weight
    heads: int | None = None  # if it spans so many heads, each tensor rank holds the weights of its own

    def parameters(self) -> Iterator[Parameter]:
        weight = Parameter(f"{self.name}.weight", (self.width,), "norm", "constant", 0.0 if self.one_plus else 1.0)
        yield replace(weight, split="rows", most_parts=self.heads) if self.heads else weight
        if self.centred:
            yield Parameter(f"{self.name}.bias", (self.width,), "norm")

    def cost(self, usage: Usage) -> Cost:
        """Over the residual stream, with the addition before it."""
        width = self.width / usage.tensor
        return Cost(usage.streamed(4 * width, 1), usage.streamed(4 * width, 3), kept=usage.size(width))

    def output(self, usage: Usage) -> Operand:
        """Once it has been gathered over tensor ranks, it can't be made again."""
        return Operand(remade_from=self.width, recast=not self.centred) if usage.tensor == 1 else Operand()
