"""Cuts a step's rows into this rank's micro-batches, and moves them to the device without waiting for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broadloom.comm.world import World
from broadloom.data.rows import IGNORED, Rows, RowSet
from broadloom.model.batch import Batch, Documents, Noise
from broadloom.ops.dispatch import upload
from broadloom.plan.estimate.work import step_flops
from broadloom.spec.cost import SPARSE_TARGETS
from broadloom.spec.layers import Router
from broadloom.spec.parameters import round_up
from broadloom.spec.units import Unit

Array = NDArray[np.int64]


@dataclass(frozen=True)
class Pairs:
    """The preference pairs of a micro-batch."""

    numbers: Tensor  # [pairs], in the whole data set
    sequences: Tensor  # like the labels: 2 * (place in `numbers`), plus 1 if rejected; 2 * pairs on padding


@dataclass(frozen=True)
class MicroBatch:
    inputs: Batch
    scored: Tensor | None  # the tokens that go through the head; None is all
    labels: Tensor  # of those tokens
    pairs: Pairs | None
    origins: Tensor | None = None  # of those labels, as in `Rows`

    def picked(self, features: Tensor) -> Tensor:
        return features if self.scored is None else features[self.scored]

    def each(self, scale: Tensor) -> Tensor:
        """The same scale for every label."""
        return scale.expand(len(self.labels))

    def tensors(self) -> list[Tensor]:
        """All that a pass reads of a micro-batch of fixed shapes."""
        inputs, documents = self.inputs, self.inputs.attend
        assert isinstance(documents, Documents) and documents.bounds is not None
        return [inputs.tokens, inputs.positions, documents.bounds, self.labels]


class Counts(NamedTuple):
    """Of a step, over all ranks. Padding counts for nothing."""

    targets: int
    pairs: int
    tokens: int
    flops: float


class DataLoader:
    def __init__(
        self, units: tuple[Unit, ...], world: World, micro_batch_size: int, fixed_shapes: bool = False
    ) -> None:
        """With `fixed_shapes`, all tokens go through the head, and empty documents pad the list of documents."""
        self._units, self._world, self._size = units, world, micro_batch_size
        self._fixed_shapes, self._most_documents = fixed_shapes, 0
        self._routes = any(any(unit.layer.find(Router)) for unit in units)

    def load(
        self, source: RowSet, span: range, noise_key: tuple[int, int] | None = None
    ) -> tuple[list[MicroBatch], Counts]:
        """Every data rank gets as many rows, with fillers where they run out."""
        share = round_up(len(span), self._world.grid.data) // self._world.grid.data
        first = self._world.data_rank * share
        rows = _read(source, span[first : first + share], share)
        micro_batches = [
            self._micro_batch(rows, slice(top, top + self._size), first + top, noise_key)
            for top in range(0, share, self._size)
        ]
        return micro_batches, self._count(rows)

    def _micro_batch(self, rows: Rows, band: slice, first_row: int, noise_key: tuple[int, int] | None) -> MicroBatch:
        context = self._world.context
        count, length = rows.tokens[band].shape
        total = round_up(count * length, context.size * self._world.tensor.size)
        padding = np.arange(total - count * length)  # one more document, so that the ranks' stretches are equal
        own = slice(context.rank * total // context.size, (context.rank + 1) * total // context.size)

        def flat(array: Array, filler: Array | int) -> Array:
            return np.concatenate([array[band].ravel(), np.broadcast_to(filler, padding.shape)])

        all_positions, labels = flat(rows.positions, padding), flat(rows.labels, IGNORED)[own]
        documents = self._documents(np.flatnonzero(all_positions == 0), count, total)
        positions, noise = self._move(all_positions[own]), None
        if noise_key:
            places = np.arange(total)[own] + first_row * length
            noise = Noise(noise_key, first_row, self._move(places.astype(np.int32)))
        tokens = self._move(flat(rows.tokens, 0)[own])
        members = None
        if self._routes:
            row_numbers = flat(np.where(rows.is_text(), np.arange(len(rows.tokens))[:, None], -1), -1)[own]
            members = self._move(row_numbers == band.start + np.arange(count)[:, None])
        inputs = Batch(tokens, positions, documents, noise, own.start, rows=members)

        targets = np.flatnonzero(labels != IGNORED)
        scored = targets if len(targets) < SPARSE_TARGETS * len(labels) and not self._fixed_shapes else slice(None)
        pairs = None
        if rows.sequences is not None:
            numbers, sequences = _numbered_pairs(flat(rows.sequences, -1), all_positions)
            pairs = Pairs(self._move(numbers), self._move(sequences[own][scored]))
        picked = None if isinstance(scored, slice) else self._move(scored)
        origins = None if rows.origins is None else self._move(flat(rows.origins, -1)[own][scored])
        return MicroBatch(inputs, picked, self._move(labels[scored]), pairs, origins)

    def _documents(self, starts: Array, rows: int, total: int) -> Documents:
        count, lengths = len(starts), tuple(np.diff(starts, append=total).tolist())
        if self._fixed_shapes:
            if count > self._most_documents:
                self._most_documents = 2 * count  # so that it seldom grows again
            count = self._most_documents
        elif count == rows:
            return Documents(lengths, None)
        bounds = np.pad(starts, (0, count + 1 - len(starts)), constant_values=total)
        return Documents(lengths, self._move(bounds.astype(np.int32)))

    def _count(self, rows: Rows) -> Counts:
        world, counts = self._world, torch.zeros(len(Counts._fields), dtype=torch.float64)
        if world.pipeline.rank == world.context.rank == world.tensor.rank == 0:
            is_target, lengths = rows.labels.ravel() != IGNORED, rows.document_lengths()
            pairs = 0 if rows.sequences is None else int(_opens_pair(rows.sequences, rows.positions).sum())
            targets, tokens = int(is_target.sum()), int(lengths.sum())
            headless = tokens - targets if targets < SPARSE_TARGETS * len(is_target) else 0
            flops = step_flops(self._units, lengths, headless)
            counts = counts.new_tensor([targets, pairs, tokens, flops])
        targets, pairs, tokens, flops = world.host.sum(counts).tolist()
        return Counts(int(targets), int(pairs), int(tokens), flops)

    def _move(self, array: NDArray[np.integer | np.bool_]) -> Tensor:
        return upload(np.ascontiguousarray(array), self._world.device)


def _numbered_pairs(sequences: Array, positions: Array) -> tuple[Array, Array]:
    """The two fields of `Pairs`, from sequences that are numbered through the whole data set."""
    opens = _opens_pair(sequences, positions)
    numbers = sequences[opens] // 2
    return numbers, np.where(sequences < 0, 2 * len(numbers), 2 * (opens.cumsum() - 1) + sequences % 2)


def _opens_pair(sequences: Array, positions: Array) -> NDArray[np.bool_]:
    """Pairs are told apart by where they lie, since a step that spans two epochs may hold one twice."""
    return (positions == 0) & (sequences >= 0) & (sequences % 2 == 0)


def _read(source: RowSet, span: range, count: int) -> Rows:
    """The rows of the span, then fillers up to `count`."""
    if len(span) == count:
        return source.read(span.start, span.stop)
    rows = source.read(source.length, source.length + count)
    if not span:
        return rows
    real = vars(source.read(span.start, span.stop))
    return Rows(**{k: np.concatenate([v, vars(rows)[k][len(span) :]]) for k, v in real.items() if v is not None})
