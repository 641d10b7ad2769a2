"""AdamW's fp32 state when it lives in pinned host memory, where the device updates it over the bus.

No weight can be updated before the gradient's norm is known, so most of the state crosses between two steps, with only
the first forward pass to hide behind. Part of a block's first moments travels at quieter times. It arrives during the
last backward pass, in the memory that the block's activations leave. Once updated, it waits in the block's gradient
shard, which is idle until the next backward pass, and goes home from there.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom import ops
from broadloom.comm.streams import Event, SideStream
from broadloom.engine.optim.segments import Segment
from broadloom.engine.pinned import host_memory_per_rank, pinned_zeros
from broadloom.engine.state import State
from broadloom.errors import BroadloomError
from broadloom.ops.optim.compact import Master, Moment
from broadloom.spec.optimizers import ADAMW

CHUNK = 1 << 24  # of what visits the device, so that it fits between other allocations


class Moments(NamedTuple):
    """AdamW's fp32 shards of one unit, named as in a checkpoint."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class _Parked(NamedTuple):
    owner: int
    home: Tensor
    waiting: Tensor


class Offload:
    """From the first update until `restore_masters`, `moments` holds master weights halved (`ops.optim.offloaded`)."""

    def __init__(self, state: State, early: Mapping[int, int]) -> None:
        """`early` says, by owner, how many first moments arrive during the backward pass."""
        self._units, self._pending, self._early = state.units, state.pending, early
        self._device, self._world = state.world.device, state.world
        self._inbound, self._outbound = SideStream(self._device), SideStream(self._device)
        self._arrived: dict[int, Event] = {}
        self._parked: list[_Parked] = []
        self._updated: Event = None
        self._halved = False
        self._has_masters = all(unit.shadow.dtype != torch.float32 for unit in state.units.values())
        self.moments = self._allocate()
        state.pending.before_gradient, state.pending.after_last_gradient = self._send_home, self._fetch_early

    def segments(self) -> dict[int, list[Segment]]:
        def whole(owner: int) -> Segment:
            unit, (weight, *moments) = self._units[owner], self.moments[owner]
            layout, master = unit.layout.trained, Master(unit.shadow, weight if self._has_masters else None)
            span = self._world.span_of(layout)
            return Segment(layout, span, unit.primary, ADAMW, unit.gradient, master, tuple(map(Moment, moments)))

        return {owner: [whole(owner)] for owner in self._units}

    def update(self, owner: int, decayed: int, step: ops.AdamWStep) -> None:
        unit, (master, exp_avg, exp_avg_sq) = self._units[owner], self.moments[owner]

        def update_span(start: int, means: Tensor) -> None:
            span = slice(start, start + len(means))
            lower = _lower_halves(master)[span] if self._has_masters else None
            decays = min(max(decayed - start, 0), len(means))
            ops.offloaded_adamw(unit.shadow[span], unit.gradient[span], means, exp_avg_sq[span], lower, decays, step)

        visitors = self._pending.borrowed.get(owner, [])
        early = sum(map(len, visitors))
        update_span(early, exp_avg[early:])  # first, since a short launch would queue behind the forward pass's kernels
        self._inbound.wait(self._arrived.pop(owner, None))
        for start, visitor in zip(range(0, early, CHUNK), visitors, strict=True):
            update_span(start, visitor)
            unit.gradient[start : start + len(visitor)].copy_(visitor)
        if early:
            self._parked.append(_Parked(owner, exp_avg[:early], unit.gradient[:early]))
        self._updated = self._outbound.record()

    def wait(self) -> None:
        """Make the current stream wait until the state that has been updated is all at home."""
        self._send_home()
        self._outbound.join()

    def halve_masters(self) -> None:
        if self._has_masters and not self._halved:
            self._convert(halve=True)

    def restore_masters(self) -> None:
        if self._halved:
            self._convert(halve=False)

    def _convert(self, halve: bool) -> None:
        """The halves take the front of the masters' memory, so they shrink from the start and grow from the end."""
        convert = ops.halve_master if halve else ops.restore_master
        for owner, (master, _, exp_avg_sq) in self.moments.items():
            source, target = (master, _lower_halves(master)) if halve else (_lower_halves(master), master)
            tensors = source, target, exp_avg_sq, self._units[owner].shadow
            pieces = list(zip(*(tensor.split(CHUNK // 4) for tensor in tensors), strict=True))
            for old, new, squares, shadow in pieces if halve else reversed(pieces):
                weights, moments = convert(self._on_device(old), self._on_device(squares), shadow)
                new.copy_(weights, non_blocking=True)
                squares.copy_(moments, non_blocking=True)
        self._halved = halve

    def _on_device(self, pinned: Tensor) -> Tensor:
        return pinned.to(self._device, non_blocking=True)

    def _fetch_early(self, owner: int) -> None:
        if count := self._early.get(owner):
            chunks = self.moments[owner].exp_avg[:count].split(CHUNK)
            visitors = self._pending.borrowed[owner] = [torch.empty_like(c, device=self._device) for c in chunks]
            with self._inbound.after(self._inbound.record()):
                for visitor, chunk in zip(visitors, chunks, strict=True):
                    visitor.copy_(chunk, non_blocking=True)
                self._arrived[owner] = self._inbound.record()

    def _send_home(self) -> None:
        """In the order of the backward pass. Queued any sooner, these copies would hold up the step's small ones."""
        while self._parked:
            owner, home, waiting = self._parked.pop()
            with self._outbound.after(self._updated):
                home.copy_(waiting, non_blocking=True)
                self._pending.gradient_free[owner] = self._outbound.record()

    def _allocate(self) -> dict[int, Moments]:
        sizes, buffers = [len(unit.gradient) for unit in self._units.values()], 2 + self._has_masters
        elements = buffers * sum(sizes)
        check_host_memory(4 * elements)
        memory = pinned_zeros(elements, self) if self._device.type == "cuda" else torch.zeros(elements)
        shards = zip(*(buffer.split(sizes) for buffer in memory.view(buffers, sum(sizes))), strict=True)
        return {
            owner: Moments(*own) if self._has_masters else Moments(unit.shadow, *own)
            for (owner, unit), own in zip(self._units.items(), shards, strict=True)
        }


def _lower_halves(master: Tensor) -> Tensor:
    return master.view(torch.int16)[: len(master)]


def check_host_memory(needed: int) -> None:
    if needed > (allowed := host_memory_per_rank()):
        raise BroadloomError(
            f"optimizer.offload needs {needed / 2**30:.1f} GiB of host memory a rank, and this machine allows "
            f"{allowed / 2**30:.1f} GiB. Shard over more machines, or train fewer weights with model.lora."
        )
