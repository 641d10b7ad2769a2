"""Linear layers that share an input, run as one product, with their low-rank adapters (LoRA, arXiv 2106.09685)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from broadloom.config.schema import LoraConfig
from broadloom.model.batch import Noise
from broadloom.model.hashing import random_bits
from broadloom.model.weights import UnitWeights
from broadloom.ops import linear
from broadloom.ops.float8 import ScaleGuess
from broadloom.ops.weight import Weight


@dataclass(frozen=True)
class Adapter:
    name: str
    down: Weight
    up: Weight
    scale: float
    dropout: float
    inputs: range  # this rank's among the whole layer's
    outputs: slice  # among the product's

    def kept(self, noise: Noise | None) -> Tensor | None:
        if noise is None or not self.dropout:
            return None
        return random_bits(noise.places, self.inputs, noise.key, self.name) >= int((self.dropout - 0.5) * 2**32)


class Projection:
    def __init__(self, weights: UnitWeights, layers: Sequence[str], lora: LoraConfig | None, biased: bool) -> None:
        matrices = [f"{layer}.weight" for layer in layers]
        biases = [f"{layer}.bias" for layer in layers] if biased else []
        if weights.can_join(matrices) and weights.can_join(biases):
            self._products = [(weights.joined(matrices), weights.joined(biases) if biased else None)]
        else:
            self._products = [(weights[f"{x}.weight"], weights[f"{x}.bias"] if biased else None) for x in layers]
        self._adapters = _adapters(weights, layers, lora) if lora else []

    @property
    def bare(self) -> Weight | None:
        """Its matrix, if it is one product with no bias and no adapter."""
        (weight, bias), *others = self._products
        return None if bias or others or self._adapters else weight

    @property
    def float8_input(self) -> ScaleGuess | None:
        """If it reads its input in FP8, what it knows of that input's size."""
        float8 = self._products[0][0].float8
        return float8.inputs if float8 else None

    def __call__(self, x: Tensor, noise: Noise | None) -> Tensor:
        if self._adapters:
            return _Adapted.apply(x, *self._products[0], self._adapters, noise)
        outputs = [linear(x, weight, bias) for weight, bias in self._products]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _adapters(weights: UnitWeights, layers: Sequence[str], lora: LoraConfig) -> list[Adapter]:
    adapters, end = [], 0
    for layer in layers:
        entry = weights.entries[f"{layer}.weight"]
        outputs, end = slice(end, end + entry.rows), end + entry.rows
        if down := weights.get(f"{layer}.lora_A.weight"):
            up, scale = weights[f"{layer}.lora_B.weight"], lora.alpha / lora.rank
            adapters.append(Adapter(layer, down, up, scale, lora.dropout, entry.box.columns, outputs))
    return adapters


class _Adapted(torch.autograd.Function):
    """A frozen product. Each adapter adds into its output, and into its input's gradient, with no pass of its own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Weight | None, adapters: list[Adapter], noise: Noise | None
    ) -> Tensor:
        output = torch.nn.functional.linear(x, weight.data, bias.data if bias else None)
        ctx.weight, ctx.adapters, ctx.noise, ctx.inner = weight, adapters, noise, []
        for adapter in adapters:
            kept = adapter.kept(noise)
            scale = adapter.scale if kept is None else adapter.scale / (1 - adapter.dropout)
            inner = ((x if kept is None else x * kept) @ adapter.down.data.T).mul_(scale)
            output[:, adapter.outputs].addmm_(inner, adapter.up.data.T)
            ctx.inner.append((inner, scale))
        ctx.save_for_backward(x)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        (x,) = ctx.saved_tensors
        x_gradient = gradient @ ctx.weight.data
        for adapter, (inner, scale) in zip(ctx.adapters, ctx.inner, strict=True):
            kept, own_gradient = adapter.kept(ctx.noise), gradient[:, adapter.outputs]
            inner_gradient = (own_gradient @ adapter.up.data).mul_(scale)
            adapter.up.add_product(own_gradient, inner)
            adapter.down.add_product(inner_gradient, x if kept is None else x * kept)
            if kept is None:
                x_gradient.addmm_(inner_gradient, adapter.down.data)
            else:
                x_gradient.addcmul_(inner_gradient @ adapter.down.data, kept)
        return x_gradient, None, None, None, None
