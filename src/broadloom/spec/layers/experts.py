"""A mixture of experts: a router, the experts that it chooses from, and maybe one that every token shares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import comb
from typing import Literal

from broadloom.spec.cost import Cost, Load, Operand, Part, Usage, amounts
from broadloom.spec.layers.base import Layer, Obstacle, Ranks
from broadloom.spec.layers.feed_forward import FeedForward
from broadloom.spec.parameters import Parameter

MULTIPLE = 8  # of each side of an expert's matrices, since the kernels' loads start on 16 bytes
TILE_ROWS = 128  # each expert's rows are padded to a multiple of this, so that a tile of a matmul has one expert
# Expert ranks wait for the busiest. Its load is taken to be above its share by so much usually, and in the worst layer.
_USUAL_EXCESS, _WORST_EXCESS = 0.1, 1.0


def most_rows(choices: int, experts: int) -> int:
    """That so many choices can need, however they fall."""
    return (choices + min(experts, choices) * (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS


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
    stored_as: tuple[str, ...] = ()  # its weight, where the family's files have another name

    def parameters(self) -> Iterator[Parameter]:
        shape = self.experts, self.hidden_size
        weight = Parameter(f"{self.name}.weight", shape, "router", "normal", self.std, multiplied=1)
        yield replace(weight, stored_as=self.stored_as)
        if self.bias:
            yield Parameter(f"{self.name}.bias", (self.experts,), "bias")
        if self.moving_bias:
            yield Parameter(self.moving_bias, (self.experts,), "buffer", frozen=True)

    def cost(self, usage: Usage) -> Cost:
        """Its matmuls are so thin that they only stream their wide side. Its small ops count as one launch."""
        wide, scores = self.hidden_size * (5 if self.fp32 else 1), 4 * self.experts / usage.element
        return Cost(
            forward=usage.streamed(wide + 5 * scores, 3),
            backward=usage.streamed(3 * self.hidden_size + wide + 4 * scores, 4),
            weight_gradient=usage.streamed(wide, 1),
            kept=usage.size(scores + 2 * self.hidden_size if self.fp32 else self.experts)
            + 4 * self.top_k * usage.tokens,
        )


@dataclass(frozen=True)
class Experts(Layer):
    """Each expert is a gated feed-forward part. Ranks hold whole experts, and no token is ever dropped."""

    router: Router
    width: int
    name: str = "mlp.experts"
    stored_as: tuple[str, ...] = ()  # an expert's gate, up and down matrices, where the family's files have each apart
    shared: FeedForward | None = None
    shared_gate: str | None = None  # the name of a vector whose sigmoid scales the shared expert's output
    # gpt-oss's form: matrices of [inputs, outputs], biases, gates in the even columns, and an activation with a limit.
    limit: float | None = None
    sharpness: float = 1.0  # of the sigmoid in that activation

    def parts(self) -> tuple[Layer, ...]:
        return (self.router, self.shared) if self.shared else (self.router,)

    @property
    def split(self) -> tuple[Part, ...]:
        """Its block's parts, under expert parallelism."""
        return tuple(part for part in Part if self.shared or part is not Part.SHARED)

    def parameters(self) -> Iterator[Parameter]:
        router, hidden = self.router, self.router.hidden_size
        yield from super().parameters()
        if self.shared_gate:
            yield Parameter(self.shared_gate, (1, hidden), "router", "normal", router.std, multiplied=1)
        up, down = ("gate_up_proj", 2 * self.width, hidden), ("down_proj", hidden, self.width)
        for (name, *sides), stored_as in ((up, self.stored_as[:2]), (down, self.stored_as[2:])):
            shape = router.experts, *(sides[::-1] if self.limit else sides)
            matrices = Parameter(f"{self.name}.{name}", shape, "matrix", "normal", router.std, "experts")
            yield replace(matrices, multiplied=router.top_k / router.experts, stored_as=stored_as)
            if self.limit:
                yield Parameter(f"{self.name}.{name}_bias", (router.experts, sides[0]), "bias", split="experts")

    def adapters(self, rank: int) -> Iterator[Parameter]:
        """Each expert has its own pair for each of its two matmuls."""
        count, hidden, share = self.router.experts, self.router.hidden_size, self.router.top_k / self.router.experts
        for name, outputs, inputs in (("gate_up_proj", 2 * self.width, hidden), ("down_proj", hidden, self.width)):
            down = Parameter(
                f"{self.name}.{name}.lora_A.weight", (count, rank, inputs), "adapter", "uniform", inputs**-0.5
            )
            up = Parameter(f"{self.name}.{name}.lora_B.weight", (count, outputs, rank), "adapter")
            yield from (replace(each, split="experts", multiplied=share) for each in (down, up))

    def obstacles(self, ranks: Ranks) -> Iterator[Obstacle]:
        yield from super().obstacles(ranks)
        if self.router.experts % ranks.tensor:
            yield Obstacle("tensor", f"{ranks.tensor} ranks can't share {self.router.experts} experts evenly.")
        elif (own := self.router.experts // ranks.tensor) % ranks.expert:
            where = " on each tensor rank" if ranks.tensor > 1 else ""
            yield Obstacle("expert", f"{ranks.expert} ranks can't share the {own} experts{where} evenly.")

    def cost(self, usage: Usage) -> Cost:
        shared = self.shared.cost(replace(usage, operand=Operand(shared=True))) if self.shared else Cost()
        shared = replace(shared, output=Load())
        remade = usage.recompute_activations and usage.operand.remade_from > 0
        hidden = self.router.hidden_size
        own = Cost(backward=usage.streamed(2 * hidden, 1)) if remade else Cost(kept=usage.size(hidden))
        experts = self._dispatched(usage, shared) if usage.expert > 1 else shared + self._local(usage)
        return own + self.router.cost(usage) + experts

    def _is_trained(self, usage: Usage) -> bool:
        return any(not usage.parameters[p.name].frozen for p in self.parameters() if p.split == "experts")

    def _local(self, usage: Usage) -> Cost:
        """The host doesn't know how many tokens chose this rank's experts, so it makes room for the most."""
        top_k, own = self.router.top_k, self.router.experts // usage.tensor
        return self._run(usage, usage.tokens, usage.tokens * top_k / usage.tensor, usage.tokens * min(top_k, own))

    def _dispatched(self, usage: Usage, shared: Cost) -> Cost:
        experts, top_k, hidden = self.router.experts, self.router.top_k, self.router.hidden_size
        elsewhere = experts - experts // usage.tensor // usage.expert
        copies = usage.expert * (1 - comb(elsewhere, top_k) / comb(experts, top_k))  # the ranks that a token goes to
        choices, size = usage.tokens * top_k / usage.tensor, usage.size(copies * hidden)
        arrivals = size * (self._is_trained(usage) and not self.limit)  # only the weights' gradients need them
        own = self._run(usage, usage.tokens * copies, choices * (1 + _USUAL_EXCESS), choices)
        own += Cost(kept=arrivals, deferred=arrivals)
        moving = usage.streamed((copies + 1) * hidden, 1)
        parts = (Part.SHARED, shared), (Part.EXPERTS, own), (Part.SUM, Cost(moving, moving))
        routing = Cost(
            moving + Load(launches=1),
            moving + Load(launches=1),
            kept=4 * usage.expert * usage.tokens,
            passing=usage.size(min(top_k, usage.expert) * hidden) + int(_WORST_EXCESS * (own.kept + own.passing)),
            parts=parts,
            dispatched=size,
        )
        return sum((cost for _, cost in parts), routing)

    def _run(self, usage: Usage, tokens: float, choices: float, most_choices: float) -> Cost:
        """This rank's experts, on so many tokens."""
        hidden, width, element = self.router.hidden_size, self.width, usage.element
        own = self.router.experts // usage.tensor // usage.expert
        rows, weights = choices + min(own, choices) * TILE_ROWS / 2, own * 3 * width * hidden
        matmuls = Load(
            flops=6 * rows * width * hidden,
            operand_bytes=(weights + rows * (2 * hidden + 4 * width)) * element,
            launches=2,
        )
        one_pass, kept = Load(streamed_bytes=(choices + tokens) * hidden * element, launches=3), 2 * width
        if usage.float8:  # the mean of the two passes, with the casts, the activation and the weights' transposes
            streamed = 3 * tokens * hidden + 9.5 * rows * width + weights
            narrow = Load(fp8_flops=matmuls.flops, operand_bytes=matmuls.operand_bytes / 2, launches=5)
            one_pass += narrow + Load(streamed_bytes=streamed)
        else:
            one_pass += matmuls
        last = Load(*(amount / 3 for amount in amounts(one_pass)))  # one matrix of three
        if (adapter := usage.parameters.get(f"{self.name}.down_proj.lora_A.weight")) or self.limit:
            passes, last = 24 if self.limit else 6, Load()
            one_pass += Load(streamed_bytes=rows * (8 * hidden + passes * width) * element, launches=6)
            kept = 2 * hidden + (7 if self.limit else 3) * width
        if adapter:
            one_pass += Load(streamed_bytes=rows * (6 * hidden + 12 * width) * element, launches=8)
            kept += 2 * adapter.shape[1]
        trained = self._is_trained(usage)
        room, output = most_rows(int(most_choices), own) * element, int(tokens) * hidden * element
        indices = 4 * room // element + int(8 * tokens * self.router.top_k)
        return Cost(
            forward=one_pass,
            backward=one_pass,
            weight_gradient=matmuls + Load(operand_bytes=(8 - element) * weights) if trained else Load(),
            kept=room * kept + indices,
            deferred=(3 * room * width + output) * trained,
            passing=room * (hidden + width + width * usage.float8) + output + weights * usage.float8,
            output=last,
        )
