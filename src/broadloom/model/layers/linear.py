"""Linear layers that share an input, run as one matmul, with their low-rank adapters (LoRA, arXiv 2106.09685)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch, Noise
from broadloom.model.hashing import random_bits
from broadloom.model.layers.base import Scope
from broadloom.ops.activation import Curve
from broadloom.ops.quantised.float8 import ScaleGuess
from broadloom.ops.quantised.float8_products import frozen_input_gradient, frozen_output
from broadloom.ops.recomputation import unread
from broadloom.ops.weight import Weight
from broadloom.spec import layers as specs
from broadloom.spec.layers.feed_forward import Activation
from broadloom.spec.rope import Rope

_CURVES: dict[Activation, Curve] = {"swiglu": "silu", "geglu": "gelu"}


@dataclass(frozen=True)
class Adapter:
    name: str
    down: Weight
    up: Weight
    scale: float
    dropout: float
    inputs: range  # this rank's among the whole layer's
    outputs: slice  # among the matmul's

    def kept(self, noise: Noise | None) -> Tensor | None:
        if noise is None or not self.dropout:
            return None
        return random_bits(noise.places, self.inputs, noise.key, self.name) >= int((self.dropout - 0.5) * 2**32)


class Matmul:
    """Where it is bare, with no bias and no adapter, a kernel can take what follows it inside."""

    def __init__(self, spec: specs.Matmul, scope: Scope) -> None:
        weights, first = scope.weights, spec.linears[0]
        layers = [scope.unit.prefix + linear.name for linear in spec.linears]
        # Where the tensor ranks' outputs are summed, only one of them adds the bias.
        biased = first.bias and (first.split == "rows" or scope.splits.tensor.rank == 0)
        matrices, biases = [f"{x}.weight" for x in layers], [f"{x}.bias" for x in layers if biased]
        if weights.can_join(matrices) and weights.can_join(biases):
            self._parts = [(weights.joined(matrices), weights.joined(biases) if biased else None)]
        else:
            self._parts = [(weights[f"{x}.weight"], weights[f"{x}.bias"] if biased else None) for x in layers]
        for layer in layers if first.bias and not biased else ():
            weights[f"{layer}.bias"].learns = True  # from the copy that is added
        self._adapters = adapters_of(layers, scope)
        self._bare = None if biased or self._adapters or len(self._parts) > 1 else self._parts[0][0]

    @property
    def float8_input(self) -> ScaleGuess | None:
        float8 = self._parts[0][0].float8
        return float8.inputs if float8 and not self._adapters else None

    def __call__(self, x: Tensor, batch: Batch, read: bool = True) -> Tensor:
        if self._adapters and batch.adapters:
            return _Adapted.apply(x, *self._parts[0], self._adapters, batch.noise, read)
        outputs = [ops.linear(x, weight, bias, read) for weight, bias in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def rotated_heads(
        self, x: Tensor, batch: Batch, rope: Rope, heads: tuple[int, int], norms: ops.HeadNorms | None
    ) -> tuple[Tensor, ...]:
        """Its output as queries, keys and values, given the number of query heads and of KV heads."""
        if self._bare and norms is None and rope.share == 1:
            return ops.rotated_heads(x, self._bare, batch.rotation(rope), *heads)
        return ops.split_and_rotate(self(x, batch), batch.rotation(rope), *heads, norms)

    def then(self, activation: Activation, down: "Matmul", x: Tensor, batch: Batch, read: bool) -> Tensor:
        """`down(activation(self(x)))`."""
        if activation == "gelu":
            return down(ops.gelu(self(x, batch)), batch, read)
        if self._bare and down._bare:
            return ops.gated_feed_forward(x, self._bare, down._bare, _CURVES[activation], read)
        return down(ops.swiglu(self(x, batch), _CURVES[activation]), batch, read)


def adapters_of(layers: list[str], scope: Scope) -> list[Adapter]:
    """Of linear layers whose outputs lie side by side."""
    adapters, end, weights, lora = [], 0, scope.weights, scope.unit.lora
    for layer in layers:
        entry = weights.entries[f"{layer}.weight"]
        outputs, end = slice(end, end + entry.rows), end + entry.rows
        if lora and (down := weights.get(f"{layer}.lora_A.weight")):
            up, scale = weights[f"{layer}.lora_B.weight"], lora.scale
            adapters.append(Adapter(layer, down, up, scale, lora.dropout, entry.box.columns, outputs))
    return adapters


class _Adapted(torch.autograd.Function):
    """A frozen matmul. Each adapter adds into its output, and into its input's gradient, with no pass of its own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, bias: Weight | None, adapters: list[Adapter], noise: Noise | None,
        read: bool,
    ) -> Tensor:  # fmt: skip
        output = frozen_output(x, weight, bias) if read else unread(x, weight.shape[0])
        ctx.weight, ctx.adapters, ctx.noise, ctx.inner = weight, adapters, noise, []
        for adapter in adapters:
            kept = adapter.kept(noise)
            scale = adapter.scale if kept is None else adapter.scale / (1 - adapter.dropout)
            inner = ((x if kept is None else x * kept) @ adapter.down.data.T).mul_(scale)
            if read:
                output[:, adapter.outputs].addmm_(inner, adapter.up.data.T)
            ctx.inner.append((inner, scale))
        ctx.save_for_backward(x)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        x_gradient = frozen_input_gradient(gradient, ctx.weight)
        for adapter, (inner, scale) in zip(ctx.adapters, ctx.inner, strict=True):
            kept, own_gradient = adapter.kept(ctx.noise), gradient[:, adapter.outputs]
            inner_gradient = (own_gradient @ adapter.up.data).mul_(scale)
            adapter.up.add_product(own_gradient, inner)
            adapter.down.add_product(inner_gradient, x if kept is None else x * kept)
            if kept is None:
                x_gradient.addmm_(inner_gradient, adapter.down.data)
            else:
                x_gradient.addcmul_(inner_gradient @ adapter.down.data, kept)
        return x_gradient, None, None, None, None, None
