"""The blocks' matrices in FP8: cast from the shadows after each update, and gathered at one byte a weight."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.comm.group import Group
from broadloom.engine.state import State, UnitState
from broadloom.ops.quantised.float8 import VALUES, Float8Weight, narrow_into, scale_for
from broadloom.plan.layout.buffers import FlatLayout


class _Part(NamedTuple):
    """The trained or the frozen weights of a block. Each FP8 buffer is laid out like its bf16 twin."""

    layout: FlatLayout
    span: range  # this rank's shard of it
    start: int  # in the block's slots
    shard: Tensor
    slot: Tensor
    narrow_shard: Tensor
    narrow_slot: Tensor

    @property
    def border(self) -> int:
        """Where the matrices end."""
        return max((e.offset + e.size for e in self.layout.entries if e.parameter.role == "matrix"), default=0)


class _Matrices(NamedTuple):
    scales: Tensor
    stretches: list[tuple[Tensor, Tensor]]  # of each matrix, what this rank owns: in bf16 and in FP8


class Float8Blocks:
    def __init__(self, state: State, blocks: Iterable[int]) -> None:
        """Call this once the layers are built, as they decide which matrices are joined into one product."""
        units = {key: unit for block in blocks for key, unit in state.of(block).items()}
        self._shards = {key: state.world.shards_of(unit.layout.trained) for key, unit in units.items()}
        slot_of = {key: unit.weight_slot.data_ptr() for key, unit in units.items()}  # each slot gets a twin
        slots = state.slots(slot_of, {key: unit.layout.size for key, unit in units.items()}, VALUES.dtype)
        self._parts = {key: self._split(unit, slots[key], self._shards[key]) for key, unit in units.items()}
        self._matrices = {key: self._narrow(unit, slots[key], self._parts[key]) for key, unit in units.items()}

    def __contains__(self, owner: int) -> bool:
        return owner in self._parts

    def is_trained(self, block: int) -> bool:
        return block in self and self._parts[block][0].border > 0

    def cast(self, block: int) -> None:
        """Every rank of the shard group calls this together, and they agree on each matrix's scale."""
        scales, stretches = self._matrices[block]
        largest = [torch.linalg.vector_norm(x, torch.inf) if len(x) else x.new_zeros(()) for x, _ in stretches]
        scales.copy_(scale_for(self._shards[block].max(torch.stack(largest).float()), VALUES))
        for (source, target), scale in zip(stretches, scales, strict=True):
            narrow_into(source, scale, target)

    def gather(self, block: int) -> None:
        """All but the matrices stay in bf16. They are few and come last, so a sum with zeros gathers them."""
        shards = self._shards[block]
        for part in self._parts[block]:
            if part.border:
                shards.all_gather(part.narrow_slot.view(torch.uint8), part.narrow_shard.view(torch.uint8))
            vectors = range(part.start + part.border, part.start + part.layout.size)
            if vectors:
                own, stop = self._owned(part, vectors)[0], part.span.stop
                gathered = part.slot[part.border :].zero_()
                part.slot[stop - len(own) : stop].copy_(own)
                shards.sum(gathered)

    def _narrow(self, unit: UnitState, narrow_slot: Tensor, parts: list[_Part]) -> _Matrices:
        """Give each of a block's matrices its FP8 twin."""
        weights, (trained, frozen), stretches = unit.weights.matrices(), parts, []
        scales = torch.ones(len(weights), 4, device=narrow_slot.device)[:, 0]  # cuBLAS wants each on 16 bytes
        for weight, scale in zip(weights, scales, strict=True):
            start = weight.data.storage_offset() - unit.weight_slot.storage_offset()
            span = range(start, start + weight.data.numel())
            weight.float8 = Float8Weight(narrow_slot[span.start : span.stop].view(weight.data.shape), scale)
            stretches.append(self._owned(frozen if weight.grad is None else trained, span))
        return _Matrices(scales, stretches)

    def _split(self, unit: UnitState, narrow_slot: Tensor, shards: Group) -> list[_Part]:
        parts, start = [], 0
        for layout, shard in ((unit.layout.trained, unit.shadow), (unit.layout.frozen, unit.frozen)):
            slot, narrow = (whole[start : start + layout.size] for whole in (unit.weight_slot, narrow_slot))
            narrow_shard = narrow if shards.size == 1 else narrow.new_zeros(layout.shard_size)
            parts.append(_Part(layout, layout.span(shards.rank), start, shard, slot, narrow_shard, narrow))
            start += layout.size
        return parts

    def _owned(self, part: _Part, span: range) -> tuple[Tensor, Tensor]:
        """This rank's stretch of a span of the block's slot."""
        first = part.start + part.span.start
        own = slice(max(span.start - first, 0), max(span.stop - first, 0))
        return part.shard[own], part.narrow_shard[own]
