"""What passes through a model: the hidden state from unit to unit, and the batch that every unit is told about."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from broadloom.attention import LocalStride, attention
from broadloom.model.recurrence import Recur, within_documents
from broadloom.model.rope import rotation_at
from broadloom.ops import Rotation
from broadloom.spec.rope import Rope


class Hidden(NamedTuple):
    """The residual stream, [tokens, width], and an update that the next norm adds to it in the same pass."""

    stream: Tensor
    update: Tensor | None = None
    carried: Any = None  # whatever else a model's units hand on. It doesn't cross between ranks

    def settled(self) -> "Hidden":
        return self if self.update is None else self._replace(stream=self.stream + self.update, update=None)


@dataclass(frozen=True)
class Heads:
    """One attention layer's heads on this rank, and the keys that their queries read."""

    layer: int
    pattern: LocalStride | None
    window: int | None
    first_kv_head: int  # this rank's first among all the model's, which decides the stripes
    kv_heads: int  # of the whole model
    head_dim: int
    scale: float | None = None  # of the scores; None is `head_dim ** -0.5`
    cap: float | None = None
    sinks: Tensor | None = None  # [query heads]


Attend = Callable[[Heads, Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values of shape [tokens, heads, dim] to outputs like the queries."""


@dataclass(frozen=True)
class Documents:
    """Attention within the documents of a micro-batch."""

    lengths: tuple[int, ...]
    bounds: Tensor | None  # int32: 0, then each document's end; None when each row is one document

    def __call__(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.bounds is None:
            q, k, v = (x.unflatten(0, (len(self.lengths), -1)) for x in (q, k, v))
        output = attention(
            q,
            k,
            v,
            heads.pattern,
            cu_seqlens=self.bounds,
            window=heads.window,
            scale=heads.scale,
            cap=heads.cap,
            sinks=heads.sinks,
            kv_head_offset=heads.first_kv_head,
            total_kv_heads=heads.kv_heads,
        )
        return output.flatten(0, -3)


@dataclass(frozen=True)
class Noise:
    """What dropout draws from, so that a token gets the same mask in any layout and when it is recomputed."""

    key: tuple[int, int]  # the seed and the step
    first_row: int  # of the micro-batch, among the step's
    places: Tensor  # int32 [tokens]: each token's place among the step's


@dataclass(frozen=True)
class Ledger:
    """Where layers leave a micro-batch's metrics and their own losses. Each is this rank's term of a sum."""

    loss_weights: Mapping[str, float]  # in the step's loss
    values: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # by name and layer

    def record(self, name: str, layer: int, value: Tensor) -> None:
        """A layer that is recomputed records again, and still counts once."""
        self.values[name, layer] = value.detach()

    def add_loss(self, name: str, layer: int, loss: Tensor, carrier: Tensor) -> Tensor:
        """Returns `carrier`, an activation for the layer to go on with. The loss is trained in its backward pass."""
        self.record(name, layer, loss)
        return _Carry.apply(carrier, loss, weight) if (weight := self.loss_weights[name]) else carrier


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.loss_gradient = torch.full_like(loss, weight)
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.loss_gradient, None


@dataclass(frozen=True)
class Batch:
    """Rows laid end to end. Under context parallelism it has this rank's stretch, but `attend` gets all tokens."""

    tokens: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens], each in its own document
    attend: Attend  # within documents, or over a cache
    noise: Noise | None = None  # None turns dropout off
    first: int = 0  # the place of this rank's first token among all
    lengths: Callable[[], Tensor] | None = None  # in decoding, the length that each token's sequence may reach
    rows: Tensor | None = None  # bool [rows, tokens], for routers: the row that each token is in; padding is in none
    ledger: Ledger | None = None  # only in a training step
    recur: Recur = within_documents  # or from the states that a decoder keeps
    adapters: bool = True  # False runs the base model under LoRA, forwards only
    _rotations: dict[Rope, Rotation] = field(default_factory=dict)

    @cached_property
    def real(self) -> Tensor | None:
        """bool [tokens]: false for padding."""
        return None if self.rows is None else self.rows.any(0)

    def rotation(self, rope: Rope) -> Rotation:
        """Worked out once for all the layers that turn alike."""
        if rope not in self._rotations:
            self._rotations[rope] = rotation_at(self.positions, rope, self._lengths)
        return self._rotations[rope]

    def _lengths(self) -> Tensor:
        """Of each token's document."""
        if self.lengths:
            return self.lengths()
        documents = self.attend
        assert isinstance(documents, Documents)
        if documents.bounds is None:
            return torch.full_like(self.positions, documents.lengths[0])
        places = torch.arange(self.first, self.first + len(self.positions), device=self.positions.device)
        return documents.bounds.diff()[torch.searchsorted(documents.bounds[1:], places, right=True)]
