"""Gated DeltaNet (Yang et al., arXiv 2412.06464). Ranks split its heads as they do attention's."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch
from broadloom.model.layers.base import Layer, Scope
from broadloom.model.layers.linear import Matmul
from broadloom.model.recurrence import DeltaInputs
from broadloom.ops.quantised.float8 import ScaleGuess
from broadloom.spec import layers as specs


class DeltaNet(Layer):
    def __init__(self, spec: specs.DeltaNet, scope: Scope) -> None:
        self.spec, self.layer, self.splits = spec, scope.unit.index - 1, scope.splits
        self.inputs, self.output = Matmul(spec.inputs, scope), Matmul(spec.output, scope)
        self.weights = [scope[parameter.name] for parameter in (*spec.own_parameters(), *spec.norm.parameters())]
        self.key_heads, self.heads = self.splits.projected_heads(spec.key_heads, spec.heads)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        spec, splits = self.spec, self.splits
        filters, log_rate, step_bias, gain = (weight.tensor(x) for weight in self.weights)
        keys, values = self.key_heads * spec.key_dim, self.heads * spec.value_dim
        q, k, v, gate, strength, step = self._split(self.inputs(x, batch), [keys, keys, values, values])
        decay = -log_rate.float().exp() * F.softplus(step.float() + step_bias)

        counts = self.key_heads, self.key_heads, self.heads
        projections = (part.unflatten(1, (count, -1)) for part, count in zip((q, k, v), counts, strict=True))
        filters_by_head = (
            part.reshape(count, -1, spec.taps)
            for part, count in zip(filters.split([keys, keys, values]), counts, strict=True)
        )
        inputs = DeltaInputs(
            self.layer,
            tuple(map(splits.split_heads, projections)),
            tuple(map(splits.own_heads, filters_by_head)),
            splits.split_heads(decay),
            splits.split_heads(strength.float().sigmoid()),
            splits.all_positions(batch.positions),
        )
        mixed = splits.join_heads(batch.recur(inputs))
        return self.output(ops.gated_norm(mixed, gate.view_as(mixed), gain, spec.norm.eps).flatten(1), batch)

    @property
    def float8_input(self) -> ScaleGuess | None:
        return self.inputs.float8_input

    def _split(self, projected: Tensor, widths: list[int]) -> Sequence[Tensor]:
        narrow = [self.heads] * 2
        if not self.spec.by_key_head:
            return projected.split(widths + narrow, 1)
        return [
            part.flatten(1)
            for half, own in zip(projected.split([sum(widths), sum(narrow)], 1), (widths, narrow), strict=True)
            for part in half.unflatten(1, (self.key_heads, -1)).split([width // self.key_heads for width in own], 2)
        ]
