"""A whole model on one device, for inference. It is built from the same units that train."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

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
        source: WeightSource,
        device: torch.device,
        dtype: torch.dtype,
        units: tuple[Unit, ...] | None = None,
    ) -> None:
        """`units` are frozen, and may have adapters and NF4 weights."""

        def load(unit: Unit) -> UnitWeights:
            layout = lay_out(unit)
            buffer = torch.zeros(layout.size, dtype=dtype, device=device)
            fill(buffer, layout.frozen, layout.frozen.span(0), source)
            weights = UnitWeights(layout, buffer)
            fill(weights.buffers, layout.buffers, layout.buffers.span(0), source)
            return weights

        units = units or declare_units(architecture, freeze=ALL)
        self._assemble(architecture, units, {unit.index: load(unit) for unit in units}, device, dtype)

    @classmethod
    def over(cls, *parts: Any) -> Self:
        """A model on weights that are someone else's. It takes the arguments of `_assemble`."""
        model = cls.__new__(cls)
        model._assemble(*parts)
        return model

    def _assemble(
        self,
        architecture: Architecture,
        units: Sequence[Unit],
        weights: Mapping[int, UnitWeights],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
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
