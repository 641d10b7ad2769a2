"""A unit that runs on torch modules as they are. `model.modules` declares these, from what it sees of a model."""

from collections.abc import Iterator
from dataclasses import dataclass

from broadloom.spec.cost import Cost, Load, Usage
from broadloom.spec.layers.base import Layer, Lengths, Obstacle, Ranks
from broadloom.spec.layers.linear import Linear, dequantizing
from broadloom.spec.layers.vocabulary import scoring_cost
from broadloom.spec.parameters import Parameter

_LAUNCHES = 40  # of a typical block, in one pass


@dataclass(frozen=True)
class Module(Layer):
    """Its cost is an estimate."""

    tensors: tuple[Parameter, ...]  # at either end of the model, the table comes first
    linears: tuple[Linear, ...] = ()
    kept: float = 0  # values that autograd saves for each token
    attention_width: int = 0  # of all its query heads together
    window: int | None = None
    score_heads: int = 0  # heads whose scores exist as a whole tokens-by-tokens array
    scores: bool = False  # it is the head
    hands_on_more: bool = False  # than the hidden state, to later units

    def parts(self) -> tuple[Layer, ...]:
        return self.linears

    def parameters(self) -> Iterator[Parameter]:
        yield from self.tensors

    def obstacles(self, ranks: Ranks) -> Iterator[Obstacle]:
        for key in ("tensor", "context"):
            if getattr(ranks, key) > 1:
                yield Obstacle(key, f"{key} parallelism needs native layers, and this model runs on transformers' own.")
        if ranks.pipeline > 1 and self.hands_on_more:
            yield Obstacle("pipeline", "this model's layers hand on more than the hidden state.")

    def mixing_flops(self, lengths: Lengths) -> float:
        beyond = (lengths - (self.window or lengths)).clip(min=0)
        return float(2 * self.attention_width * (lengths**2 - beyond**2).sum())

    def cost(self, usage: Usage) -> Cost:
        own = [p for p in usage.parameters.values() if p.role != "embedding"]
        weights, trained = sum(p.size for p in own), sum(p.size for p in own if not p.frozen)
        flops = [2 * usage.tokens * p.multiplied * p.size for p in own]
        keys = min(usage.sequence_length / 2, self.window or usage.sequence_length)
        scores = self.score_heads * usage.sequence_length * (1 + 4 / usage.element)  # in fp32, and cast
        forward = Load(
            flops=sum(flops),
            dense_attention_flops=4 * self.attention_width * keys * usage.tokens,
            operand_bytes=weights * usage.element,
        ) + usage.streamed(2 * (self.kept + scores), _LAUNCHES)
        # Autograd makes the weights' gradients with the input's, in the compute precision, and they are then added up.
        learning = sum(each for each, parameter in zip(flops, own, strict=True) if not parameter.frozen)
        gradients = Load(flops=learning, streamed_bytes=trained * (8 + 2 * usage.element))
        backward = forward + gradients + Load(dense_attention_flops=1.5 * forward.dense_attention_flops)
        kept = usage.size(self.kept + scores)
        if self.scores:
            return Cost(forward + backward, passing=kept) + scoring_cost(usage.parameters[self.tensors[0].name], usage)
        passing = kept // 2 + trained * usage.element
        return Cost(forward, backward, kept=kept, passing=passing) + dequantizing(usage, kept=True)
