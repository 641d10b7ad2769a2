"""A rank's weights and gradients, in flat buffers that are allocated once."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.comm.streams import SideStream
from broadloom.comm.world import World
from broadloom.engine.expansion import Expansion
from broadloom.engine.pending import PendingUpdate
from broadloom.model.weights import UnitWeights
from broadloom.ops.weight import Backlog
from broadloom.plan.layout.buffers import Box, FlatLayout, UnitLayout, lay_out
from broadloom.plan.schedule.actions import Holding
from broadloom.spec.parameters import Parameter
from broadloom.spec.units import Unit


@dataclass(frozen=True)
class UnitState:
    """The shards that this rank owns of one unit, and the slots that they are gathered into and reduced from."""

    layout: UnitLayout
    shadow: Tensor  # shard of the trained weights, in the compute precision; the optimizer writes it
    frozen: Tensor  # shard of the frozen weights, in the compute precision
    gradient: Tensor  # fp32 shard
    weight_slot: Tensor
    gradient_slot: Tensor
    weights: UnitWeights  # views into the two slots
    primary: bool  # False where another replica, or the other end of the pipeline, answers for these shards


@dataclass(frozen=True)
class Stretch:
    """Part of a rank's shard of a flat buffer: the "weight", and the optimizer's state by name."""

    layout: FlatLayout
    span: range
    tensors: Mapping[str, Tensor | Expansion]
    primary: bool


@dataclass(frozen=True)
class Piece:
    """One box of one parameter. Pieces describe a rank's state without its layout, for checkpoints."""

    parameter: Parameter
    box: Box
    # "weight", and the optimizer's state by name. They are contiguous views of `box.shape` into the live state: fp32,
    # on the device or, if offloaded, in pinned host memory. Read them after the optimizer's `finish`. A frozen
    # parameter has only its weight, in the compute precision. Compact state can only be read.
    tensors: Mapping[str, Tensor | Expansion]
    primary: bool  # over all ranks, the primary pieces cover each parameter exactly once
    carried: bool = False  # the model doesn't use it, and it is only kept for the export


class State:
    def __init__(
        self, units: tuple[Unit, ...], holding: Holding, world: World, dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> None:
        self.world, self.holding, self.backlog = world, holding, Backlog()
        self.pending = PendingUpdate(SideStream(world.device))
        self.tied = units[-1].owner == 0
        shards, tensor = world.shards.size, world.tensor
        layouts = {owner: lay_out(units[owner], shards, tensor.size, tensor.rank) for owner in holding.weight_slots}
        weight_slots = self.slots(holding.weight_slots, {o: layout.size for o, layout in layouts.items()}, dtype)
        gradient_slots = self.slots(
            holding.gradient_slots,
            {owner: layout.trained.size for owner, layout in layouts.items()},
            reduce_dtype if shards > 1 else torch.float32,
        )
        self.units = {
            owner: self._unit(owner, layout, weight_slots[owner], gradient_slots.get(owner, self._zeros(0)))
            for owner, layout in sorted(layouts.items())
        }
        staged = shards > 1 or (world.replicas.size > 1 and reduce_dtype != torch.float32)
        largest = max(layout.trained.shard_size for layout in layouts.values())
        # Receives a reduce that can't go straight into the fp32 shard. Only the side stream touches it.
        self.staging = self._zeros(largest if staged else 0, reduce_dtype)

    def _unit(self, owner: int, layout: UnitLayout, weight_slot: Tensor, gradient_slot: Tensor) -> UnitState:
        trained, frozen = layout.trained.shard_size, layout.frozen.shard_size
        if self.world.shards.size == 1:
            own, gradient = weight_slot, gradient_slot
        else:
            own, gradient = self._zeros(trained + frozen, weight_slot.dtype), self._zeros(trained)
        weights = UnitWeights(layout, weight_slot, gradient_slot, self.backlog)
        primary = self.world.replicas.rank == 0 and (owner != 0 or self.world.pipeline.rank == 0)
        return UnitState(layout, own[:trained], own[trained:], gradient, weight_slot, gradient_slot, weights, primary)

    def slots(self, slot_of: Mapping[int, int], sizes: Mapping[int, int], dtype: torch.dtype) -> dict[int, Tensor]:
        """Each owner's view of its slot."""
        slots = {
            slot: self._zeros(max(sizes[owner] for owner in slot_of if slot_of[owner] == slot), dtype)
            for slot in sorted(set(slot_of.values()))
        }
        return {owner: slots[slot][: sizes[owner]] for owner, slot in slot_of.items()}

    def _zeros(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.world.device)
