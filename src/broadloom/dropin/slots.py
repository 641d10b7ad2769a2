"""Buffers for whole weights and whole gradients. They are allocated once, and blocks take turns in them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.comm.streams import Event
from broadloom.dropin.units import Unit


@dataclass(eq=False)
class Slot:
    memory: Tensor  # bytes
    holder: Unit | None = None
    idle: Event = None  # where the side stream's last collective on it ends


@dataclass(frozen=True)
class Seat:
    """A unit's place in a slot. It never moves, so what autograd saved in the forward pass is found there again."""

    slot: Slot
    buffers: list[Tensor]  # each with a version counter of its own


def assign_seats(
    needs: dict[Unit, list[tuple[int, torch.dtype]]], shared: int | None, device: torch.device, outer_too: bool = False
) -> dict[Unit, Seat]:
    """Give each unit the buffers that it needs. Blocks share `shared` slots, or have one each if it is None.

    With `outer_too`, the outer units then share a further one.
    """
    blocks = [unit for unit in needs if unit.block is not None and shared is not None]
    sharers = [blocks[turn::shared] for turn in range(min(shared or 0, len(blocks)))]
    rest = [unit for unit in needs if unit not in blocks]
    sharers += [rest] if rest and outer_too and shared else [[unit] for unit in rest]
    seats = {}
    for units in sharers:
        sizes = {unit: [size * dtype.itemsize for size, dtype in needs[unit]] for unit in units}
        slot = Slot(torch.zeros(max(map(sum, sizes.values())), dtype=torch.uint8, device=device))
        for unit in units:
            parts = slot.memory[: sum(sizes[unit])].split(sizes[unit])
            typed = [part.view(dtype).data for part, (_, dtype) in zip(parts, needs[unit], strict=True)]
            seats[unit] = Seat(slot, typed)
    return seats
