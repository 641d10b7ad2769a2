"""Linear layers, and the matmuls in which those that share an input run as one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from broadloom.spec.cost import Cost, Load, Operand, Usage
from broadloom.spec.layers.base import Layer
from broadloom.spec.parameters import NF4_BLOCK, NF4_BLOCK_BYTES, Parameter


@dataclass(frozen=True)
class Linear(Layer):
    """What LoRA can adapt."""

    name: str
    outputs: int
    inputs: int
    split: Literal["rows", "columns"] | None = None
    bias: bool = False
    std: float = 0.0
    most_parts: int | None = None
    sections: tuple[int, ...] = ()  # the outputs of the layers that it stands for, where a family has them as one
    transposed: bool = False  # its weight is [inputs, outputs], as in GPT-2

    @property
    def weight(self) -> Parameter:
        shape = self.outputs, self.inputs
        split = self._split_if(self.split)
        return Parameter(f"{self.name}.weight", shape, "matrix", "normal", self.std, multiplied=1, **split)

    def parameters(self) -> Iterator[Parameter]:
        yield self.weight
        if self.bias:
            yield Parameter(f"{self.name}.bias", (self.outputs,), "bias", **self._split_if("rows"))

    def adapters(self, rank: int) -> Iterator[Parameter]:
        down = Parameter(f"{self.name}.lora_A.weight", (rank, self.inputs), "adapter", "uniform", self.inputs**-0.5)
        up = Parameter(f"{self.name}.lora_B.weight", (self.outputs, rank), "adapter")
        yield replace(down, multiplied=1, **self._split_if("columns"))
        yield replace(up, multiplied=1, **self._split_if("rows"))

    def _split_if(self, split: str | None) -> dict:
        return {"split": split, "most_parts": self.most_parts, "sections": self.sections} if self.split == split else {}


@dataclass(frozen=True)
class Matmul(Layer):
    linears: tuple[Linear, ...]

    def stacked_as(self, name: str | None) -> "Matmul":
        """The same product, with one weight of this name if there is one."""
        if name is None:
            return self
        sections = tuple(linear.outputs for linear in self.linears)
        return Matmul((replace(self.linears[0], name=name, outputs=sum(sections), sections=sections),))

    def parts(self) -> tuple[Layer, ...]:
        return self.linears

    def parameters(self) -> Iterator[Parameter]:
        for place, linear in enumerate(self.linears):
            yield from (replace(parameter, joined=place > 0) for parameter in linear.parameters())

    def sides(self, usage: Usage) -> tuple[int, int]:
        """A tensor rank's inputs and outputs."""
        shares = [linear.weight.share(usage.tensor) for linear in self.linears]
        return shares[0][1], sum(rows for rows, _ in shares)

    def is_bare(self, usage: Usage) -> bool:
        """Whether it is one matmul with no bias and no adapter, so that a kernel can take what follows it inside."""
        return self._is_joined(usage) and not self.linears[0].bias and not self._adapter_ranks(usage)

    def remakes(self, usage: Usage) -> bool:
        """Whether its input is made again for the backward pass. One that is cast to FP8 first isn't."""
        cheap = usage.recompute_activations and not self._keeps_float8(usage) and usage.operand.remade_from > 0
        return cheap and self._learns(usage)

    def cost(self, usage: Usage) -> Cost:
        inputs, outputs = self.sides(usage)
        if self._is_joined(usage):
            cost = _matmul(usage, inputs, outputs, self._is_trained(usage, self.linears[0]))
        else:
            apart = ((linear.weight.share(usage.tensor)[0], self._is_trained(usage, linear)) for linear in self.linears)
            joining = Cost(usage.streamed(2 * outputs, 1), usage.streamed(3 * inputs, 1))
            cost = sum((_matmul(usage, inputs, *each) for each in apart), joining)
        if ranks := self._adapter_ranks(usage):
            cost += _adapters(usage, inputs, outputs, ranks)
        return cost + self._operands(usage, inputs, outputs) if self._learns(usage) else cost

    def _operands(self, usage: Usage, inputs: int, outputs: int) -> Cost:
        """What the weights' gradients need of the input, and of the output's gradient if they are deferred."""
        operand: Operand = usage.operand
        if self._keeps_float8(usage):
            return Cost(kept=0 if operand.recast else inputs * usage.tokens, deferred=(inputs + outputs) * usage.tokens)
        deferred = usage.size(inputs + outputs)
        if self.remakes(usage):
            return Cost(backward=usage.streamed(inputs + operand.remade_from, 1), deferred=deferred)
        return Cost(kept=0 if operand.shared else usage.size(inputs), deferred=deferred)

    def _keeps_float8(self, usage: Usage) -> bool:
        """Adapters stay in bf16, and so does the input that their gradients need."""
        return usage.float8 and not self._adapter_ranks(usage)

    def _is_joined(self, usage: Usage) -> bool:
        """Trained and frozen weights lie in different buffers."""
        frozen = ([usage.parameters[p.name].frozen for p in linear.parameters()] for linear in self.linears)
        return len(set(map(tuple, frozen))) == 1

    def _is_trained(self, usage: Usage, linear: Linear) -> bool:
        return not usage.parameters[f"{linear.name}.weight"].frozen

    def _learns(self, usage: Usage) -> bool:
        return bool(self._adapter_ranks(usage)) or any(self._is_trained(usage, linear) for linear in self.linears)

    def _adapter_ranks(self, usage: Usage) -> list[int]:
        adapters = (usage.parameters.get(f"{linear.name}.lora_A.weight") for linear in self.linears)
        return [adapter.shape[0] for adapter in adapters if adapter]


def dequantizing(usage: Usage, kept: bool = False) -> Cost:
    """Of a unit's NF4 weights. Each is made for one matmul at a time, unless autograd has them all `kept`."""
    sizes: list[int] = []
    for parameter in filter(lambda each: each.quantized, usage.parameters.values()):
        sizes.append(
            math.prod(parameter.share(usage.tensor)) * usage.element
            + (sizes.pop() if sizes and parameter.joined else 0)
        )
    load = Load(streamed_bytes=sum(sizes) * (1 + NF4_BLOCK_BYTES / NF4_BLOCK / usage.element), launches=len(sizes))
    return Cost(load, kept=sum(sizes)) if kept else Cost(load, load, passing=max(sizes, default=0))


def _matmul(usage: Usage, inputs: int, outputs: int, trained: bool) -> Cost:
    tokens, weights, sides = usage.tokens, inputs * outputs, (inputs + outputs) * usage.tokens
    if usage.float8:
        # A cast reads a tensor and writes it in two layouts. SwiGLU's kernels do that as they go.
        one = Load(fp8_flops=2 * weights * tokens, operand_bytes=weights + 1.5 * sides, launches=1)
        widths = (min(width, 2 * usage.hidden_size) for width in (inputs, outputs))
        casts = [Load(streamed_bytes=4 * width * tokens, launches=3) for width in widths]
        casts[1] += Load(streamed_bytes=2 * weights, launches=1)  # the weight's transpose
    else:
        one = Load(flops=2 * weights * tokens, operand_bytes=(weights + sides) * usage.element, launches=1)
        casts = [Load(), Load()]
    gradient = one + Load(operand_bytes=(8 - usage.element) * weights) if trained else Load()
    return Cost(one + casts[0], one + casts[1], gradient)


def _adapters(usage: Usage, inputs: int, outputs: int, ranks: list[int]) -> Cost:
    """An adapter's matmuls are so thin that they only stream their wide side."""
    count = len(ranks)
    return Cost(
        forward=usage.streamed(count * inputs + 2 * outputs, 3 * count),
        backward=usage.streamed(2 * count * inputs + outputs, 3 * count),
        weight_gradient=usage.streamed(count * inputs + outputs, 2 * count),
        kept=usage.size(sum(ranks)),
    )
