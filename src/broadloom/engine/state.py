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
from broadloom.plan.layout.buffers import Box, FlatLayout, UnitLayout, lay_out_on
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

    @property
    def is_constant(self) -> bool:
        return self.parameter.is_constant or self.carried


class State:
    def __init__(
        self, units: tuple[Unit, ...], holding: Holding, world: World, dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> None:
        self.world, self.holding, self.backlog = world, holding, Backlog()
        self.pending = PendingUpdate(SideStream(world.device))
        self.tied = units[-1].owner == 0
        ranks = world.tensor.rank, world.experts.rank
        laid_out = {owner: lay_out_on(world.grid, units[owner], *ranks) for owner in sorted(holding.weight_slots)}
        sets = [
            self._allocate(dict(zip(laid_out, layouts, strict=True)), dtype, reduce_dtype)
            for layouts in zip(*laid_out.values(), strict=True)
        ]
        # By owner. Experts that lie apart follow their block, under the key `~owner`.
        self.units = {
            key: own[owner]
            for owner in laid_out
            for key, own in zip((owner, ~owner), sets, strict=False)
            if key == owner or own[owner].layout.size
        }
        staged = world.shards.size > 1 or (world.replicas.size > 1 and reduce_dtype != torch.float32)
        largest = max(unit.layout.trained.shard_size for unit in self.units.values())
        # Receives a reduce that can't go straight into the fp32 shard. Only the side stream touches it.
        self.staging = self._zeros(largest if staged else 0, reduce_dtype)

    def of(self, owner: int) -> dict[int, UnitState]:
        """An owner's state, and that of its experts if they lie apart."""
        return {key: self.units[key] for key in (owner, ~owner) if key in self.units}

    def _allocate(
        self, layouts: Mapping[int, UnitLayout], dtype: torch.dtype, reduce_dtype: torch.dtype
    ) -> dict[int, UnitState]:
        """With one shard, a slot is the state itself, so no two owners can share it."""
        sharded = next(iter(layouts.values())).trained.shards > 1
        for_weights, for_gradients = (
            slot_of if sharded else {owner: owner for owner in slot_of}
            for slot_of in (self.holding.weight_slots, self.holding.gradient_slots)
        )
        weight_slots = self.slots(for_weights, {owner: layout.size for owner, layout in layouts.items()}, dtype)
        trained = {owner: layout.trained.size for owner, layout in layouts.items()}
        gradient_slots = self.slots(for_gradients, trained, reduce_dtype if sharded else torch.float32)
        return {
            owner: self._unit(owner, layout, weight_slots[owner], gradient_slots.get(owner, self._zeros(0)))
            for owner, layout in layouts.items()
        }

    def _unit(self, owner: int, layout: UnitLayout, weight_slot: Tensor, gradient_slot: Tensor) -> UnitState:
        trained, frozen = layout.trained.shard_size, layout.frozen.shard_size
        if layout.trained.shards == 1:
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
