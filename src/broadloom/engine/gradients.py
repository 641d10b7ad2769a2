"""What a step's gradients need after the schedule: sums over the copies of a parameter, and their norm."""

from collections import defaultdict

import torch
from torch import Tensor

from broadloom import ops
from broadloom.engine.state import State


class Gradients:
    def __init__(self, state: State) -> None:
        self._state = state
        self._copied: dict[int, list[Tensor]] = defaultdict(list)  # by the number of tensor ranks with a copy
        self._counted: list[Tensor] = []  # over all ranks, these hold each element once
        world = state.world
        for unit in state.units.values():
            span, start = world.span_of(unit.layout.trained), 0
            for entry in unit.layout.trained.entries:
                first = max(entry.offset, span.start) - span.start
                last = min(entry.offset + entry.size, span.stop) - span.start
                if entry.copies > 1 and first < last:
                    self._copied[entry.copies].append(unit.gradient[first:last])
                    if world.tensor.rank % entry.copies:
                        self._count(unit.gradient[start:first], unit.primary)
                        start = last
            self._count(unit.gradient[start:], unit.primary)

    def sum_copies(self) -> None:
        """Each copy of a parameter has seen only some of its uses."""
        world = self._state.world
        for copies, views in sorted(self._copied.items()):
            total = world.copies(copies).sum(torch.cat(views))
            torch._foreach_copy_(views, total.split([len(view) for view in views]))
        if self._state.tied and world.ends.size > 1 and len(self._state.units[0].gradient):
            world.ends.sum(self._state.units[0].gradient)

    def squared_norm(self) -> Tensor:
        """This rank's term of the sum."""
        if not self._counted:
            return torch.zeros((), device=self._state.world.device)
        return torch.stack([ops.squared_norm(view) for view in self._counted]).sum()

    def _count(self, view: Tensor, primary: bool) -> None:
        if primary and len(view):
            self._counted.append(view)
