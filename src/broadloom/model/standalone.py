"""A whole model on one device, for inference. It is built from the same units that train."""

import torch
from torch import Tensor

from broadloom.model.batch import Attend, Batch, Documents
from broadloom.model.rope import Rotary
from broadloom.model.source import WeightSource
from broadloom.model.splits import Splits
from broadloom.model.transformer import Block, Blueprint, Embedding, Head
from broadloom.model.weights import UnitWeights, fill
from broadloom.plan.layout.buffers import lay_out
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Unit, declare_units


class Transformer:
    def __init__(
        self, architecture: Architecture, source: WeightSource, device: torch.device, dtype: torch.dtype
    ) -> None:
        def load(unit: Unit) -> UnitWeights:
            layout = lay_out(unit)
            buffer = torch.zeros(layout.size, dtype=dtype, device=device)
            fill(buffer, layout.frozen, layout.frozen.span(0), source)
            return UnitWeights(layout, buffer)

        self.architecture, self.device, self.dtype = architecture, device, dtype
        units = declare_units(architecture, freeze=("*",))
        weights = [load(unit) for unit in units]
        blueprint = Blueprint(architecture, Splits())
        self.rotary = Rotary(architecture, device)
        self.embedding = Embedding(blueprint, weights[0])
        self.blocks = [Block(blueprint, weights[layer + 1], layer) for layer in range(architecture.layers)]
        self.head = Head(blueprint, weights[units[-1].owner])

    @torch.no_grad()
    def features(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Final features [tokens, hidden] of a flat list of tokens. `attend` decides what each of them sees."""
        batch = Batch(tokens, self.rotary.at(positions), attend)
        hidden = self.embedding(batch)
        for block in self.blocks:
            hidden = block(hidden, batch)
        return self.head(hidden)

    def logits(self, features: Tensor) -> Tensor:
        vocabulary = self.head.vocabulary
        return (features @ vocabulary.weight.data.T)[..., : vocabulary.size].float()

    def __call__(self, tokens: Tensor) -> Tensor:
        """Logits [rows, length, vocabulary] of tokens [rows, length], each row one document."""
        rows, length = tokens.shape
        positions = torch.arange(length, device=self.device).repeat(rows)
        features = self.features(tokens.flatten().to(self.device), positions, Documents(rows, None))
        return self.logits(features).unflatten(0, (rows, length))
