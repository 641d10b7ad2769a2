"""The transformer, as a list of units: an embedding, blocks and a head. Activations are [tokens, width]."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch, Hidden
from broadloom.model.layers.attention import Attention
from broadloom.model.layers.base import Scope
from broadloom.model.layers.delta_net import DeltaNet
from broadloom.model.layers.experts import Experts
from broadloom.model.layers.feed_forward import FeedForward
from broadloom.model.layers.norm import Norm
from broadloom.spec import layers as specs


class Embedding:
    """Each tensor rank looks up the tokens in its slice of the vocabulary."""

    def __init__(self, spec: specs.Embedding, scope: Scope) -> None:
        self.spec, self.table, self.splits = spec, scope.vocabulary(spec.table.name), scope.splits

    def __call__(self, hidden: Hidden, batch: Batch) -> Hidden:
        rows = ops.embed(batch.tokens, self.table.weight, hidden.stream, self.table.first_id, self.spec.padding_token)
        scale = torch.tensor(self.spec.scale, dtype=rows.dtype, device="cpu").item()  # rounded, as Gemma was trained
        return Hidden(scaled(self.splits.scatter_tokens(rows), scale))


class Branch:
    """`stream + scale * norm_after(layer(norm(stream)))`. The next norm makes the sum in passing."""

    def __init__(self, spec: specs.Branch, scope: Scope) -> None:
        self.norm, self.norm_after = (Norm(norm, scope) if norm else None for norm in (spec.norm, spec.norm_after))
        self.layer, self.scale, self.splits = build(spec.layer, scope), spec.scale, scope.splits

    def __call__(self, hidden: Hidden, batch: Batch, read: bool = True) -> Hidden:
        stream, x = self.enter(hidden)
        layer = self.layer if read or self.norm_after else self.layer.unread
        return Hidden(stream, self.leave(layer(x, batch)))

    def enter(self, hidden: Hidden) -> tuple[Tensor, Tensor]:
        stream, x = self.norm.of(hidden, self.layer) if self.norm else (hidden.settled().stream,) * 2
        return stream, self.splits.gather_tokens(x)

    def leave(self, output: Tensor) -> Tensor:
        update = self.splits.scatter_tokens(output)
        return scaled(self.norm_after(update) if self.norm_after else update, self.scale)


class Block:
    def __init__(self, spec: specs.Block, scope: Scope) -> None:
        self.mixer, self.feed_forward = Branch(spec.mixer, scope), Branch(spec.feed_forward, scope)
        self.scalar = scope[spec.scalar.name] if spec.scalar else None

    def __call__(self, hidden: Hidden, batch: Batch, read: bool = True) -> Hidden:
        """A recomputation wants the graph, and doesn't `read` the output."""
        hidden = self.feed_forward(self.mixer(hidden, batch), batch, read)
        return Hidden(hidden.settled().stream * self.scalar.data[0]) if self.scalar else hidden


class Head:
    """Gives the final features. An objective multiplies them by `vocabulary` in chunks, so all logits never exist."""

    def __init__(self, spec: specs.Head, scope: Scope) -> None:
        self.norm, self.scale, self.splits = Norm(spec.norm, scope), spec.scale, scope.splits
        self.vocabulary = replace(scope.vocabulary(spec.table.name), cap=spec.cap)

    def __call__(self, hidden: Hidden, batch: Batch) -> Hidden:
        _, features = self.norm.of(hidden)
        return Hidden(self.splits.gather_tokens(scaled(features, self.scale)))


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


MODULES: dict[type[specs.Layer], Callable[[Any, Scope], Any]] = {
    specs.Embedding: Embedding,
    specs.Block: Block,
    specs.Attention: Attention,
    specs.DeltaNet: DeltaNet,
    specs.FeedForward: FeedForward,
    specs.Experts: Experts,
    specs.Head: Head,
}


def build(spec: specs.Layer, scope: Scope) -> Any:
    """The module that runs a spec."""
    return MODULES[type(spec)](spec, scope)
