"""The feed-forward part of a block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from broadloom.spec.cost import Cost, Operand, Usage
from broadloom.spec.layers.base import Layer, Obstacle, Ranks
from broadloom.spec.layers.linear import Linear, Matmul

Activation = Literal["swiglu", "geglu", "gelu"]


@dataclass(frozen=True)
class FeedForward(Layer):
    hidden_size: int
    width: int
    std: float
    activation: Activation = "swiglu"
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # the gate first, where the activation has one
    down_name: str = "mlp.down_proj"
    stacked_name: str | None = None  # of the one weight that holds the gate and the up projection

    @cached_property
    def up(self) -> Matmul:
        return Matmul(
            tuple(Linear(n, self.width, self.hidden_size, "rows", self.bias, self.std) for n in self.up_names)
        ).stacked_as(self.stacked_name)

    @cached_property
    def down(self) -> Matmul:
        return Matmul((Linear(self.down_name, self.hidden_size, self.width, "columns", self.bias, self.std),))

    def parts(self) -> tuple[Layer, ...]:
        return self.up, self.down

    def obstacles(self, ranks: Ranks) -> Iterator[Obstacle]:
        if self.width % ranks.tensor:
            yield Obstacle("tensor", f"{ranks.tensor} ranks can't share an intermediate size of {self.width} evenly.")

    def cost(self, usage: Usage) -> Cost:
        whole = self._unsliced(usage)
        if not usage.slice_tokens or usage.tokens <= usage.slice_tokens:
            return whole
        one = self._unsliced(replace(usage, tokens=usage.slice_tokens, operand=Operand(shared=True)))
        copy = usage.streamed(2 * self.hidden_size, usage.tokens // usage.slice_tokens)
        size = usage.size(self.hidden_size)
        remade = usage.recompute_activations and usage.operand.remade_from > 0
        forward, backward = whole.forward + copy, whole.recomputation + whole.backward + copy
        kept, passing = size * (not remade), one.kept + one.passing + size * (1 + remade)
        return replace(whole, forward=forward, backward=backward, kept=kept, passing=passing, output=forward)

    def _unsliced(self, usage: Usage) -> Cost:
        (_, raised), (width, _) = self.up.sides(usage), self.down.sides(usage)
        fused = self.activation != "gelu" and self.up.is_bare(usage) and self.down.is_bare(usage)
        lowering = replace(usage, operand=Operand(remade_from=raised, recast=fused))
        share = 0.5 if fused else 1  # the matmuls beside it partly hide a fused activation
        passing = 2 * width if self.down.remakes(lowering) else width + (raised + width // 2) * usage.float8
        activation = Cost(
            forward=usage.streamed(share * (raised + width), 1),
            backward=usage.streamed(share * (2 * raised + width), 1),
            kept=usage.size(raised),
            passing=usage.size(passing),
        )
        down = self.down.cost(lowering)
        return self.up.cost(usage) + activation + replace(down, output=down.forward)
