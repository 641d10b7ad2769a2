"""A whole model on one device, for inference. It is built from the same units that train."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from broadloom.model.batch import Attend, Batch, Documents, Heads, Hidden
from broadloom.model.layers.attention import Attention
from broadloom.model.layers.base import Scope
from broadloom.model.splits import Splits
from broadloom.model.transformer import build
from broadloom.model.weights import UnitWeights, WeightSource, fill
from broadloom.plan.layout.buffers import lay_out
from broadloom.spec.architecture import Architecture
from broadloom.spec.units import ALL, Unit, declare_units


class Transformer:
    def __init__(
        self,
        architecture: Architecture,
        weights: WeightSource | Mapping[int, UnitWeights],
        device: torch.device,
        dtype: torch.dtype,
        units: tuple[Unit, ...] | None = None,
    ) -> None:
        """`weights` is where to read them, or by owner those that are in memory already, such as a trainer's.

        Units that are read must be frozen. They may have adapters and NF4 weights.
        """
        units = units or declare_units(architecture, freeze=ALL)
        if not isinstance(weights, Mapping):
            weights = {unit.index: _load(unit, weights, device, dtype) for unit in units}
        self.architecture, self.device, self.dtype = architecture, device, dtype
        self.units = [build(unit.layer, Scope(unit, weights[unit.owner], Splits())) for unit in units]

    @property
    def heads(self) -> list[Heads]:
        """Of each attention layer."""
        return [block.mixer.layer.heads for block in self.units[1:-1] if isinstance(block.mixer.layer, Attention)]

    @torch.no_grad()
    def features(self, tokens: Tensor, positions: Tensor, attend: Attend, **decoding: Any) -> Tensor:
        """Final features [tokens, hidden] of a flat list of tokens. `attend` decides what each of them sees.

        `decoding` are further fields of `Batch`.
        """
        hidden, batch = Hidden(torch.empty(0)), Batch(tokens, positions, attend, **decoding)
        for unit in self.units:
            hidden = unit(hidden, batch)
        return hidden.stream

    def logits(self, features: Tensor) -> Tensor:
        vocabulary = self.units[-1].vocabulary
        return vocabulary.logits(features)[:, : vocabulary.size]

    def __call__(self, tokens: Tensor) -> Tensor:
        """Logits [rows, length, vocabulary], in fp32, of tokens [rows, length], each row one document."""
        rows, length = tokens.shape
        positions = torch.arange(length, device=self.device).repeat(rows)
        features = self.features(tokens.flatten().to(self.device), positions, Documents((length,) * rows, None))
        return self.logits(features).float().unflatten(0, (rows, length))


def _load(unit: Unit, source: WeightSource, device: torch.device, dtype: torch.dtype) -> UnitWeights:
    layout = lay_out(unit)
    buffer = torch.zeros(layout.size, dtype=dtype, device=device)
    fill(buffer, layout.frozen, layout.frozen.span(0), source)
    weights = UnitWeights(layout, buffer)
    fill(weights.buffers, layout.buffers, layout.buffers.span(0), source)
    return weights
