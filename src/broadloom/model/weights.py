"""A unit's weights by name, as views into flat buffers, and how those are filled."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from broadloom.ops.quantised import nf4
from broadloom.ops.weight import Backlog, Weight
from broadloom.plan.layout.buffers import Box, Entry, FlatLayout, UnitLayout
from broadloom.spec.parameters import NF4_BLOCK, NF4_ELEMENTS, Parameter

_READ_ELEMENTS = 1 << 24  # bounds the memory that loading needs beside the buffers themselves


class WeightSource(Protocol):
    """Where weights come from. A rank asks only for the boxes that it holds, so none ever sees the whole model."""

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        """A matrix of `box.shape`, in any float type and on any device."""


class UnitWeights:
    def __init__(
        self, layout: UnitLayout, slot: Tensor, gradients: Tensor | None = None, backlog: Backlog | None = None
    ) -> None:
        entries = layout.trained.entries + layout.frozen.entries + layout.buffers.entries
        self.entries = {entry.parameter.name: entry for entry in entries}
        self.buffers = slot.new_zeros(layout.buffers.size, dtype=torch.float32)
        self._trained, self._frozen = slot[: layout.trained.size], slot[layout.trained.size :]
        self._gradients = gradients
        self._gaps = [] if gradients is None else [gradients[gap.start : gap.stop] for gap in layout.trained.gaps()]
        self._backlog = backlog or Backlog()
        self._handles: dict[str, Weight] = {}

    def __getitem__(self, name: str) -> Weight:
        return self._handles.get(name) or self._view([self.entries[name]])

    def get(self, name: str) -> Weight | None:
        return self[name] if name in self.entries else None

    def can_join(self, names: Sequence[str]) -> bool:
        """Whether the weights lie end to end, which they don't if only some of them are frozen."""
        return all(
            a.parameter.frozen == b.parameter.frozen and a.offset + a.size == b.offset
            for a, b in pairwise(self.entries[name] for name in names)
        )

    def joined(self, names: Sequence[str]) -> Weight:
        """One weight whose rows are those of all the named ones."""
        return self._view([self.entries[name] for name in names])

    def matrices(self) -> list[Weight]:
        """Each handle of the layers' own matrices, once."""
        return list(dict.fromkeys(self[name] for name, e in self.entries.items() if e.parameter.role == "matrix"))

    def claim_gradients(self) -> None:
        for handle in self._handles.values():
            handle.fresh = True

    def complete_gradients(self) -> None:
        """Zero whatever no gradient has overwritten since the claim."""
        for name, entry in self.entries.items():
            if not entry.parameter.frozen:
                handle = self[name]
                handle.learns |= not handle.fresh
                handle.running_sum()
        for gap in self._gaps:
            gap.zero_()

    def unreached(self) -> list[str]:
        """The trained weights that have never been given a gradient."""
        return [name for name, entry in self.entries.items() if not (entry.parameter.frozen or self[name].learns)]

    def _view(self, entries: list[Entry]) -> Weight:
        first = entries[0]
        span = slice(first.offset, entries[-1].offset + entries[-1].size)
        shape = (sum(entry.shape[0] for entry in entries), *first.shape[1:]) if first.shape else ()
        if first.parameter.quantized:
            handle: Weight = nf4.QuantizedWeight(nf4.blocks_in(self._frozen[span]), shape, self._frozen.dtype)
        elif first.parameter.frozen:
            handle = Weight((self.buffers if first.parameter.role == "buffer" else self._frozen)[span].view(shape))
        else:
            assert self._gradients is not None
            handle = Weight(self._trained[span].view(shape), self._gradients[span].view(shape), backlog=self._backlog)
        self._handles.update((entry.parameter.name, handle) for entry in entries)
        return handle


def fill(buffer: Tensor, layout: FlatLayout, span: range, source: WeightSource) -> None:
    """Read the span of a flat layout into `buffer`."""
    for entry in layout.entries:
        if entry.parameter.quantized:
            _fill_quantized(buffer, entry, span, source)
        for box, offset in entry.boxes(span):
            target = buffer[offset : offset + box.size].view(box.shape)
            height = max(1, _READ_ELEMENTS // len(box.columns))
            for top in range(0, len(box.rows), height):
                band = slice(top, top + height)
                target[band].copy_(source.read(entry.parameter, Box(box.rows[band], box.columns)))


def _fill_quantized(buffer: Tensor, entry: Entry, span: range, source: WeightSource) -> None:
    """A few blocks at a time. A shard's border may cut one, which both ranks then work out."""
    plain = FlatLayout((replace(entry, parameter=replace(entry.parameter, quantized=False), offset=0),), 0, 1)
    start, stop = max(span.start - entry.offset, 0), min(span.stop - entry.offset, entry.size)
    while start < stop:
        first = start // NF4_ELEMENTS
        count = min(-(-stop // NF4_ELEMENTS) - first, _READ_ELEMENTS // NF4_BLOCK)
        values, raw = buffer.new_zeros(count * NF4_BLOCK, dtype=torch.float32), buffer.new_zeros(count * NF4_ELEMENTS)
        fill(values, plain, range(first * NF4_BLOCK, (first + count) * NF4_BLOCK), source)
        nf4.blocks_in(raw).copy_(nf4.quantize(values))
        own = raw[start % NF4_ELEMENTS :][: stop - start]
        buffer[entry.offset + start - span.start :][: len(own)].view(torch.int32).copy_(own.view(torch.int32))
        start += len(own)
