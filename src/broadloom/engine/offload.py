"""Optimizer state that lives in pinned host memory, and streams through the device in chunks.

No weight can be updated before the gradient's norm is known, so most of the state crosses the bus between two steps,
with only the first forward pass to hide behind. A block's first master weights travel at quieter times. They arrive
during the last backward pass, in the memory that its activations leave. Once updated, they wait in its gradient shard,
which is idle until the next backward pass, and go home from there.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.comm.streams import Lane, Mark
from broadloom.engine.handover import Handover
from broadloom.engine.pinned import host_memory_per_rank, pinned_zeros
from broadloom.errors import BroadloomError

CHUNK = 1 << 24
_BUFFERS = 3  # one arriving, one being updated and one leaving


class Update(NamedTuple):
    """A stretch of parameters for the optimizer."""

    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    gradient: Tensor
    shadow: Tensor
    decayed: int  # the first elements, this many, get weight decay

    def chunks(self, start: int, stop: int) -> Iterator["Update"]:
        for first in range(start, stop, CHUNK):
            span = slice(first, min(first + CHUNK, stop))
            master, exp_avg, exp_avg_sq, gradient, shadow = (tensor[span] for tensor in self[:5])
            yield Update(master, exp_avg, exp_avg_sq, gradient, shadow, min(max(self.decayed - first, 0), len(master)))


class Offload:
    def __init__(self, elements: int, device: torch.device, handover: Handover, early: Mapping[int, int]) -> None:
        """`early` says, by owner, how many master weights arrive during the backward pass."""
        _check_host_memory(12 * elements)
        self._free = pinned_zeros(3 * elements, self) if device.type == "cuda" else torch.zeros(3 * elements)
        self._buffers = torch.empty(_BUFFERS, 3, min(CHUNK, elements), device=device)
        self._inbound, self._outbound = Lane(device), Lane(device)
        self._handover, self._early = handover, early
        self._parked: list[tuple[int, Tensor, Tensor]] = []  # an owner, master weights, and where they wait
        self._vacate_all()

    def take(self, size: int) -> Tensor:
        taken, self._free = self._free[:size], self._free[size:]
        return taken

    def fetch_early(self, owner: int, master: Tensor) -> None:
        """Call this on the compute stream, after the owner's last backward pass of the step."""
        if count := self._early.get(owner):
            chunks = master[:count].split(CHUNK)
            visitors = self._handover.borrowed[owner] = [self._buffers.new_empty(len(chunk)) for chunk in chunks]
            with self._inbound.after(self._inbound.mark()):
                _copy(visitors, chunks)

    def update(self, owner: int, update: Update, apply: Callable[[Update], None]) -> None:
        """Calls `apply` on each chunk, with its state on the device. Its neighbours cross the bus meanwhile."""
        masters = self._handover.borrowed.get(owner, [])
        early = sum(map(len, masters))
        for chunk, master in zip(update.chunks(0, early), masters, strict=True):
            self._visit(chunk, apply, master)
            chunk.gradient.copy_(master)
        for chunk in update.chunks(early, len(update.master)):
            self._visit(chunk, apply)
        if early:
            self._parked.append((owner, update.master[:early], update.gradient[:early]))

    def end_step(self) -> None:
        """Send the parked weights home, in the order of the backward pass. The current stream waits for them."""
        with self._outbound.after(self._outbound.mark()):
            while self._parked:
                owner, master, parked = self._parked.pop()
                master.copy_(parked, non_blocking=True)
                self._handover.gradient_free[owner] = self._outbound.mark()
        self._outbound.join()
        self._vacate_all()

    def _visit(self, chunk: Update, apply: Callable[[Update], None], early_master: Tensor | None = None) -> None:
        buffer, vacated = self._ring.popleft()
        master, exp_avg, exp_avg_sq = buffer[:, : len(chunk.master)]
        residents, visitors = [chunk.exp_avg, chunk.exp_avg_sq], [exp_avg, exp_avg_sq]
        if early_master is None:
            residents, visitors = [*residents, chunk.master], [*visitors, master]
        else:
            master = early_master
        with self._inbound.after(vacated):
            _copy(visitors, residents)
            arrived = self._inbound.mark()  # and so have any early master weights, which went before
        self._inbound.wait(arrived)
        apply(chunk._replace(master=master, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq))
        with self._outbound.after(self._outbound.mark()):
            _copy(residents, visitors)
            self._ring.append((buffer, self._outbound.mark()))

    def _vacate_all(self) -> None:
        self._ring: deque[tuple[Tensor, Mark]] = deque((buffer, self._inbound.mark()) for buffer in self._buffers)


def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)


def _check_host_memory(needed: int) -> None:
    if needed > (allowed := host_memory_per_rank()):
        raise BroadloomError(
            f"optimizer.offload needs {needed / 2**30:.1f} GiB of host memory a rank, and this machine allows "
            f"{allowed / 2**30:.1f} GiB. Shard over more machines, or train fewer weights with model.lora."
        )
