"""Bring whole weights into their slots, on a side stream and ahead of their use."""

from itertools import pairwise

import torch
from torch import Tensor

from broadloom.comm.streams import SideStream
from broadloom.dropin.buffers import FlatBuffer, allocate_slots, in_turns
from broadloom.dropin.ranks import Ranks
from broadloom.dropin.units import Unit

Order = dict[Unit, Unit | None]
"""For each unit, the one that ran next to it last time. A wrong prediction costs a gather, and nothing else."""


class Gatherer:
    """A slot belongs to the side stream from `_request` until `wait`, and then to the compute stream."""

    def __init__(self, units: list[Unit], ranks: Ranks, shares_slots: bool, prefetch: int, kept: list[Unit]) -> None:
        """The `kept` blocks have slots of their own, so the backward pass finds them still there."""
        needs = {unit: [(flat.size, flat.dtype) for flat in unit.flats] for unit in units}
        blocks = [unit for unit in units if shares_slots and unit.block is not None and unit not in kept]
        self.allocations = allocate_slots(needs, in_turns(blocks, prefetch + 1), ranks.device)
        self.kept = set(kept)
        self.stream = SideStream(ranks.device)
        self.after: Order = dict(pairwise(units))
        self.before: Order = {}
        self.writable: dict[Unit, list[Tensor]] = {}  # whole weights that the user holds, and may have changed
        self._group = ranks.shards
        self._window = prefetch + 1
        self._current: set[Unit] = set()  # their slots hold, or are about to hold, the latest weights
        self._casts: dict[tuple[torch.dtype, torch.dtype], list[FlatBuffer]] = {}
        for flat in (flat for unit in units for flat in unit.flats if flat.shadow is not flat.master):
            self._casts.setdefault((flat.master.dtype, flat.dtype), []).append(flat)
        # The model reads through aliases, so that a collective's write doesn't count as a change in place.
        self._aliases = {unit: tuple(buffer.data for buffer in self.allocations[unit].buffers) for unit in units}
        self._views = {unit: _entries_in(unit, self._aliases[unit]) for unit in units}

    @torch.no_grad()
    def refresh(self) -> None:
        """Cast the master weights again, and treat everything that was gathered as out of date."""
        self.stream.join()
        self._current.clear()
        for flats in self._casts.values():
            torch._foreach_copy_([flat.shadow for flat in flats], [flat.master for flat in flats])

    def fetch(self, first: Unit | None, order: Order) -> None:
        """Start gathering `first` and those that follow it, as far as there are slots for them."""
        unit, blocks, taken = first, 0, set()
        while unit is not None and self.allocations[unit].slot not in taken:
            blocks += unit.block is not None and unit not in self.kept
            if blocks > self._window:
                return
            self._request(unit)
            taken.add(self.allocations[unit].slot)
            unit = order.get(unit)

    def wait(self, unit: Unit) -> list[Tensor]:
        """Order the compute stream behind the unit's gather, and return its weights."""
        self._request(unit)
        self.stream.wait(self.allocations[unit].slot.idle)
        if unit in self.writable:
            for view, weight in zip(self._views[unit], self.writable[unit], strict=True):
                view.copy_(weight.detach())
        self._set_version(unit, 0)
        return self._views[unit]

    def gather_apart(self, unit: Unit) -> list[Tensor]:
        """The unit's weights in new memory, for a use whose backward pass can't be foreseen."""
        wholes = tuple(self._group.all_gather(flat.shadow.new_empty(flat.size), flat.shadow) for flat in unit.flats)
        return _entries_in(unit, wholes)

    def forget_writable(self) -> None:
        self._current.difference_update(self.writable)
        self.writable.clear()

    def _request(self, unit: Unit) -> None:
        if unit in self._current:
            return
        allocation = self.allocations[unit]
        if allocation.slot.holder is not unit:
            self._evict(allocation.slot.holder)
        with self.stream.after(self.stream.record()):
            for flat, whole in zip(unit.flats, allocation.buffers, strict=True):
                self._group.all_gather(whole, flat.shadow)
            allocation.slot.idle = self.stream.record()
        allocation.slot.holder = unit
        self._current.add(unit)

    def _evict(self, unit: Unit | None) -> None:
        """If autograd reads the unit's weights before they are back, it raises instead of using another unit's."""
        if unit is not None:
            self._current.discard(unit)
            self._set_version(unit, 1)

    def _set_version(self, unit: Unit, version: int) -> None:
        aliases = self._aliases[unit]
        torch._C._autograd._unsafe_set_version_counter(aliases, (version,) * len(aliases))


def _entries_in(unit: Unit, wholes: tuple[Tensor, ...]) -> list[Tensor]:
    return [entry.in_whole(whole) for flat, whole in zip(unit.flats, wholes, strict=True) for entry in flat.entries]
