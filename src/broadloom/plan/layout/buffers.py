"""Where each parameter lies: its share on a tensor rank, its place in a flat buffer, and the buffer's shards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from broadloom.plan.layout.grid import Grid
from broadloom.spec.parameters import ALIGNMENT, NF4_BLOCK, NF4_ELEMENTS, Parameter, round_up
from broadloom.spec.units import Unit


@dataclass(frozen=True)
class Box:
    """A rectangle of a whole parameter seen as a matrix. Every source of weights is read by boxes."""

    rows: range
    columns: range

    @classmethod
    def whole(cls, parameter: Parameter) -> "Box":
        return cls.around(parameter.shape)

    @classmethod
    def around(cls, shape: tuple[int, ...]) -> "Box":
        return cls(range(math.prod(shape[:1])), range(math.prod(shape[1:])))

    def of(self, matrix: Any) -> Any:
        """This part of an array or a tensor."""
        return matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


@dataclass(frozen=True)
class Entry:
    """A tensor rank's share of a parameter, row by row from `offset` in a flat buffer."""

    parameter: Parameter
    box: Box
    rows: int  # more than the box's where a vocabulary is padded; the padding stays zero
    copies: int  # neighbouring tensor ranks that hold this same share
    offset: int
    later: tuple[Box, ...] = ()  # of a parameter in sections, `box` is the share of the first, and these follow it

    @property
    def size(self) -> int:
        """Elements of the buffer. NF4's blocks lie in them as raw bytes, so that they are gathered like any weight."""
        weights = self.rows * len(self.box.columns)
        return weights // NF4_BLOCK * NF4_ELEMENTS if self.parameter.quantized else weights

    @property
    def shape(self) -> tuple[int, ...]:
        whole = self.parameter.shape
        if self.parameter.split == "columns":
            return self.rows, len(self.box.columns)
        return (self.rows, *whole[1:]) if self.parameter.split else whole

    def boxes(self, span: range) -> Iterator[tuple[Box, int]]:
        """The boxes that lie within a span of the buffer, each with its offset in the span. NF4 has none."""
        offset = self.offset - span.start
        for section in () if self.parameter.quantized else (self.box, *self.later):
            yield from _cut(section, offset, len(span))
            offset += section.size


@dataclass(frozen=True)
class FlatLayout:
    """A buffer that splits into equal shards. Decayed parameters come first, so that one update serves it all."""

    entries: tuple[Entry, ...]
    size: int
    shards: int

    @property
    def shard_size(self) -> int:
        return self.size // self.shards

    @property
    def decayed(self) -> int:
        return max((entry.offset + entry.size for entry in self.entries if entry.parameter.decays), default=0)

    def span(self, shard: int) -> range:
        return range(shard * self.shard_size, (shard + 1) * self.shard_size)

    def gaps(self) -> list[range]:
        """The stretches that belong to no parameter."""
        ends = [0, *(entry.offset + entry.size for entry in self.entries)]
        starts = [*(entry.offset for entry in self.entries), self.size]
        return [range(end, start) for end, start in zip(ends, starts, strict=True) if end < start]


@dataclass(frozen=True)
class UnitLayout:
    """A weight slot holds both buffers, one after the other. Gradients and optimizer state mirror only the first."""

    trained: FlatLayout
    frozen: FlatLayout
    buffers: FlatLayout  # apart from the slot: they are small, so every rank has them whole, in fp32

    @property
    def size(self) -> int:
        return self.trained.size + self.frozen.size


def lay_out(unit: Unit, shards: int = 1, tensor_ranks: int = 1, tensor_rank: int = 0) -> UnitLayout:
    def flat(parameters: Iterator[Parameter], shards: int) -> FlatLayout:
        entries, end = list[Entry](), 0
        for parameter in sorted(parameters, key=_order):
            is_alike = bool(entries) and entries[-1].parameter.quantized == parameter.quantized
            offset = end if parameter.joined and is_alike else round_up(end, ALIGNMENT)
            entries.append(_share(parameter, tensor_ranks, tensor_rank, offset))
            end = offset + entries[-1].size
        return FlatLayout(tuple(entries), round_up(end, shards * ALIGNMENT), shards)

    return UnitLayout(
        trained=flat((p for p in unit.parameters if not p.frozen), shards),
        frozen=flat((p for p in unit.parameters if p.frozen and p.role != "buffer"), shards),
        buffers=flat((p for p in unit.parameters if p.role == "buffer"), 1),
    )


def _order(parameter: Parameter) -> tuple[bool, bool]:
    """A router and a convolution's filters follow the matrices, which may be gathered in FP8."""
    return not parameter.decays, parameter.role in ("router", "filter")


def _cut(whole: Box, offset: int, size: int) -> Iterator[tuple[Box, int]]:
    """What lies between 0 and `size` of a box that starts at `offset`, as at most three boxes."""
    rows, columns, start, stop = whole.rows, whole.columns, max(-offset, 0), min(size - offset, whole.size)
    while start < stop:
        row, column = divmod(start, len(columns))
        if column == 0 and stop - start >= len(columns):
            box = Box(rows[row : row + (stop - start) // len(columns)], columns)
        else:
            box = Box(rows[row : row + 1], columns[column : column + stop - start])
        yield box, offset + start
        start += box.size


def lay_out_on(grid: Grid, unit: Unit, tensor_rank: int = 0, expert_rank: int = 0) -> tuple[UnitLayout, ...]:
    """One layout, or under expert parallelism a second for the rank's own experts, which fewer ranks shard."""
    if grid.expert == 1:
        return (lay_out(unit, grid.shards, grid.tensor, tensor_rank),)
    common, experts = (
        replace(unit, parameters=tuple(p for p in unit.parameters if (p.split == "experts") == own))
        for own in (False, True)
    )
    return (
        lay_out(common, grid.shards, grid.tensor, tensor_rank),
        lay_out(
            experts, grid.shards // grid.expert, grid.tensor * grid.expert, tensor_rank * grid.expert + expert_rank
        ),
    )


def _share(parameter: Parameter, ranks: int, rank: int, offset: int) -> Entry:
    whole, (height, width), copies = Box.whole(parameter), parameter.share(ranks), ranks // parameter.parts(ranks)
    part = rank // copies
    if parameter.sections and ranks > copies:
        edges, parts = pairwise(accumulate(parameter.sections, initial=0)), ranks // copies
        shares = ((top, (bottom - top) // parts) for top, bottom in edges)
        first, *later = (Box(range(top + part * rows, top + (part + 1) * rows), whole.columns) for top, rows in shares)
        return Entry(parameter, first, height, copies, offset, tuple(later))
    if parameter.split == "columns":
        return Entry(
            parameter, Box(whole.rows, whole.columns[part * width : (part + 1) * width]), height, copies, offset
        )
    return Entry(parameter, Box(whole.rows[part * height : (part + 1) * height], whole.columns), height, copies, offset)
