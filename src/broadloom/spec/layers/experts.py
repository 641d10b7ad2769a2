"""A mixture of experts: a router, the experts that it chooses from, and maybe one that every token shares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from broadloom.spec.cost import Cost, Load, Operand, Usage
from broadloom.spec.layers.base import Layer, Obstacle, Ranks
from broadloom.spec.layers.feed_forward import FeedForward
from broadloom.spec.parameters import Parameter

TILE_ROWS = 128  # each expert's rows are padded to a multiple of this, so that a tile of a matmul has one expert


@dataclass(frozen=True)
class Router(Layer):
    name: str
    hidden_size: int
    experts: int
    top_k: int
    std: float
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the weights of a token's experts add up to `scale`
    scale: float = 1.0
    groups: int = 1  # a token's experts come from the `top_groups` whose two best scores are highest
    top_groups: int = 1
    bias: bool = False  # a trained one, on the logits
    moving_bias: str | None = None  # the name of one that steers the choice and leaves the weights alone
    fp32: bool = False  # its matmul is in fp32 too, and not only the scores
    loss_weight: float = 0.0  # of the balancing loss, by its config.json
    asks_for_loss: bool = False  # even when it is fine-tuned

    def parameters(self) -> Iterator[Parameter]:
        shape = self.experts, self.hidden_size
        yield Parameter(f"{self.name}.weight", shape, "router", "normal", self.std, multiplied=1)
        if self.bias:
            yield Parameter(f"{self.name}.bias", (self.experts,), "bias")
        if self.moving_bias:
            yield Parameter(self.moving_bias, (self.experts,), "buffer")

    def cost(self, usage: Usage) -> Cost:
        """Its matmuls are so thin that they only stream their wide side."""
        wide, scores = self.hidden_size * (5 if self.fp32 else 1), 4 * self.experts / usage.element
        return Cost(
            forward=usage.streamed(wide + 12 * scores, 24),
            backward=usage.streamed(3 * self.hidden_size + wide + 10 * scores, 16),
            weight_gradient=usage.streamed(wide, 1),
            kept=usage.size(scores + 2 * self.hidden_size * self.fp32),
        )


@dataclass(frozen=True)
class Experts(Layer):
    """Each expert is a gated feed-forward part. Ranks hold whole experts, and no token is ever dropped."""

    router: Router
    width: int
    name: str = "mlp.experts"
    shared: FeedForward | None = None
    shared_gate: str | None = None  # the name of a vector whose sigmoid scales the shared expert's output
    # gpt-oss's form: matrices of [inputs, outputs], biases, gates in the even columns, and an activation with a limit.
    limit: float | None = None

    def parts(self) -> tuple[Layer, ...]:
        return (self.router, self.shared) if self.shared else (self.router,)

    def parameters(self) -> Iterator[Parameter]:
        router, hidden = self.router, self.router.hidden_size
        yield from super().parameters()
        if self.shared_gate:
            yield Parameter(self.shared_gate, (1, hidden), "router", "normal", router.std, multiplied=1)
        for name, sides in (("gate_up_proj", (2 * self.width, hidden)), ("down_proj", (hidden, self.width))):
            shape, share = (router.experts, *(sides[::-1] if self.limit else sides)), router.top_k / router.experts
            yield Parameter(f"{self.name}.{name}", shape, "matrix", "normal", router.std, "experts", multiplied=share)
            if self.limit:
                yield Parameter(f"{self.name}.{name}_bias", (router.experts, sides[0]), "bias", split="experts")

    def obstacles(self, ranks: Ranks) -> Iterator[Obstacle]:
        yield from super().obstacles(ranks)
        if self.router.experts % ranks.tensor:
            yield Obstacle("tensor", f"{ranks.tensor} ranks can't share {self.router.experts} experts evenly.")

    def cost(self, usage: Usage) -> Cost:
        shared = self.shared.cost(replace(usage, operand=Operand(shared=True))) if self.shared else Cost()
        return self.router.cost(usage) + self._routed(usage) + shared

    def _routed(self, usage: Usage) -> Cost:
        hidden, width, top_k, element = self.router.hidden_size, self.width, self.router.top_k, usage.element
        own, choices = self.router.experts // usage.tensor, usage.tokens * top_k / usage.tensor
        rows, weights = choices + min(own, choices) * TILE_ROWS / 2, own * 3 * width * hidden
        # The host doesn't know how many tokens chose this rank's experts, so it makes room for the most.
        room = (usage.tokens * min(top_k, own) + own * TILE_ROWS) * element
        matmuls = Load(
            flops=6 * rows * width * hidden,
            operand_bytes=(weights + rows * (2 * hidden + 4 * width)) * element,
            launches=2,
        )
        one_pass = matmuls + Load(streamed_bytes=(choices + usage.tokens) * hidden * element, launches=5)
        if self.limit:
            one_pass += Load(streamed_bytes=rows * (8 * hidden + 24 * width) * element, launches=20)
        trained = any(not usage.parameters[p.name].frozen for p in self.parameters() if p.split == "experts")
        remade = usage.recompute_activations and usage.operand.remade_from > 0
        return Cost(
            forward=one_pass,
            backward=one_pass + usage.streamed(2 * hidden * remade, remade),
            weight_gradient=matmuls + Load(operand_bytes=(8 - element) * weights) if trained else Load(),
            kept=room * (hidden + 8 * width if self.limit else 2 * width) + usage.size(hidden) * (not remade),
            deferred=(3 * room * width + usage.size(2 * hidden)) * trained,
            passing=room * (hidden + width) + usage.size(hidden),
        )
