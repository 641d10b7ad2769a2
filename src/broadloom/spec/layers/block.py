"""A block: branches that each read the residual stream and add to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from broadloom.spec.cost import Cost, Load, Operand, Usage
from broadloom.spec.layers.base import Layer
from broadloom.spec.layers.linear import dequantizing
from broadloom.spec.layers.norm import Norm
from broadloom.spec.parameters import Parameter


@dataclass(frozen=True)
class Branch:
    norm: Norm | None
    layer: Layer
    norm_after: Norm | None = None
    scale: float = 1.0  # of what it adds

    @property
    def norms(self) -> list[Norm]:
        return [norm for norm in (self.norm, self.norm_after) if norm]

    def cost(self, usage: Usage) -> Cost:
        own = self.layer.cost(replace(usage, operand=self.norm.output(usage) if self.norm else Operand()))
        width = usage.hidden_size / usage.tensor
        adding, scaling = usage.streamed(3 * width, 1), usage.streamed(2 * width, 1)
        own += self.norm.cost(usage) if self.norm else Cost(adding, adding)
        if self.norm_after:
            own = replace(own, output=Load()) + Cost(scaling, usage.streamed(3 * width, 3), kept=usage.size(width))
        if self.scale != 1:
            own += Cost(scaling, scaling)
        return own + Cost(exchanges=usage.across_tensor_ranks(2))


@dataclass(frozen=True)
class Block(Layer):
    mixer: Branch  # between tokens
    feed_forward: Branch
    scalar: Parameter | None = None  # a stored number that multiplies the block's whole output

    def parts(self) -> tuple[Layer, ...]:
        return (*self.mixer.norms, *self.feed_forward.norms, self.mixer.layer, self.feed_forward.layer)

    def parameters(self) -> Iterator[Parameter]:
        yield from super().parameters()
        if self.scalar:
            yield self.scalar

    def cost(self, usage: Usage) -> Cost:
        # The stream's gradient, and with tensor ranks a gathered one.
        passing = usage.size(usage.hidden_size / usage.tensor + usage.hidden_size * (usage.tensor > 1))
        scaling = usage.streamed(3 * usage.hidden_size / usage.tensor, 2) if self.scalar else Load()
        own = Cost(scaling, scaling, passing=passing) + dequantizing(usage)
        mixer, feed_forward = self.mixer.cost(usage), self.feed_forward.cost(usage)
        # The mixer's backward pass has the room that the feed-forward part has left.
        beyond = max(0, mixer.passing - feed_forward.kept - feed_forward.passing)
        return replace(mixer, passing=beyond) + feed_forward + own
