"""Gated DeltaNet: a mixer whose memory is one matrix for each head, however long the document."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from broadloom.spec.cost import Cost, Exchange, Load, Operand, Usage
from broadloom.spec.layers.base import Layer, Lengths, Obstacle, Ranks
from broadloom.spec.layers.linear import Linear, Matmul
from broadloom.spec.layers.norm import Norm
from broadloom.spec.parameters import Parameter

CHUNK = 64  # tokens that the delta rule takes at once


@dataclass(frozen=True)
class DeltaNet(Layer):
    hidden_size: int
    heads: int  # of values, each with a state
    key_heads: int  # and as many of queries
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    std: float
    eps: float
    by_key_head: bool = False  # two projections, each of which has all that belongs to a key head side by side

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of the queries, the keys and the values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim

    @cached_property
    def inputs(self) -> Matmul:
        gate = Linear("linear_attn.in_proj_z", self.sections[2], self.hidden_size, "rows", std=self.std)
        qkv = replace(gate, name="linear_attn.in_proj_qkv", outputs=sum(self.sections), sections=self.sections)
        strength, step = (replace(gate, name=f"linear_attn.in_proj_{name}", outputs=self.heads) for name in "ba")
        if self.by_key_head:
            wide = replace(gate, name="linear_attn.in_proj_qkvz", outputs=qkv.outputs + gate.outputs)
            return Matmul((wide, replace(gate, name="linear_attn.in_proj_ba", outputs=2 * self.heads)))
        return Matmul((qkv, gate, strength, step))

    @cached_property
    def norm(self) -> Norm:
        return Norm("linear_attn.norm", self.value_dim, self.eps)

    @cached_property
    def output(self) -> Matmul:
        return Matmul((Linear("linear_attn.out_proj", self.hidden_size, self.sections[2], "columns", std=self.std),))

    def parts(self) -> tuple[Layer, ...]:
        return self.inputs, self.output, self.norm

    def own_parameters(self) -> tuple[Parameter, ...]:
        shape, sections = (sum(self.sections), 1, self.taps), self.sections
        return (
            Parameter("linear_attn.conv1d.weight", shape, "filter", "normal", self.std, "rows", sections=sections),
            Parameter("linear_attn.A_log", (self.heads,), "bias", "log_of_uniform", 16.0, "rows"),
            Parameter("linear_attn.dt_bias", (self.heads,), "bias", "constant", 1.0, "rows"),
        )

    def parameters(self) -> Iterator[Parameter]:
        yield from super().parameters()
        yield from self.own_parameters()

    def obstacles(self, ranks: Ranks) -> Iterator[Obstacle]:
        if self.key_heads % (sharing := ranks.tensor * ranks.context):
            key = "tensor" if self.key_heads % ranks.tensor else "context"
            yield Obstacle(
                key, f"tensor x context is {sharing}, but must divide DeltaNet's {self.key_heads} key heads."
            )

    def mixing_flops(self, lengths: Lengths) -> float:
        """Those of the recurrence: a token reads its state twice and writes it once."""
        return float(6 * self.heads * self.key_dim * self.value_dim * lengths.sum())

    def cost(self, usage: Usage) -> Cost:
        (keys, _, values), heads = (width // usage.tensor for width in self.sections), self.heads // usage.tensor
        qkv, traded = 2 * keys + values, usage.context > 1
        states, squares = values * self.key_dim / CHUNK, 2 * heads * CHUNK  # of a chunk, for each of its tokens
        flops = 2 * usage.tokens * (5 * values * self.key_dim + CHUNK * (2 * heads * self.key_dim + 3 * values))
        around = Cost(  # the convolution, the gated norm, and joining the projections' gradients
            forward=usage.streamed((2 + 4 * traded) * qkv + 3 * values, 12),
            backward=usage.streamed((7 + 4 * traded) * qkv + 7 * values, 28),
            kept=usage.size((2 + traded) * qkv + 2 * values) + 20 * heads * usage.tokens,
            exchanges=tuple(Exchange("context", usage.size(w)) for w in (keys, keys, values, values) if traded),
        )
        rule = Cost(
            forward=usage.streamed(2.5 * qkv + values + 2 * states + 2.5 * squares, 8) + Load(flops=flops),
            backward=usage.streamed(4 * qkv + 6 * values + 5 * states + 4 * squares, 4) + Load(flops=2.5 * flops),
            kept=usage.size(states + squares),
            passing=usage.size(states + squares + qkv + 4 * values),
        )
        return self.inputs.cost(usage) + around + rule + self.output.cost(replace(usage, operand=Operand()))
