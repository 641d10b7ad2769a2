"""Optimizer state that lives in pinned host memory, and streams through the device in chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.comm.streams import Lane, Mark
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


class Offload:
    def __init__(self, elements: int, device: torch.device) -> None:
        _check_host_memory(12 * elements)
        self._free = pinned_zeros(3 * elements, self) if device.type == "cuda" else torch.zeros(3 * elements)
        self._buffers = torch.empty(_BUFFERS, 3, min(CHUNK, elements), device=device)
        self._inbound, self._outbound = Lane(device), Lane(device)

    def take(self, size: int) -> Tensor:
        taken, self._free = self._free[:size], self._free[size:]
        return taken

    def stream(self, updates: list[Update]) -> Iterator[Update]:
        """Each chunk with its state on the device. Its neighbours cross the bus, both ways, while it is updated."""
        vacated: list[Mark] = [self._inbound.mark()] * _BUFFERS
        for number, chunk in enumerate(_chunks(updates)):
            host, buffer = chunk[:3], self._buffers[number % _BUFFERS, :, : len(chunk.master)]
            with self._inbound.after(vacated[number % _BUFFERS]):
                for resident, visiting in zip(host, buffer, strict=True):
                    visiting.copy_(resident, non_blocking=True)
                arrived = self._inbound.mark()
            self._inbound.wait(arrived)
            yield chunk._replace(master=buffer[0], exp_avg=buffer[1], exp_avg_sq=buffer[2])
            with self._outbound.after(self._outbound.mark()):
                for resident, visiting in zip(host, buffer, strict=True):
                    resident.copy_(visiting, non_blocking=True)
                vacated[number % _BUFFERS] = self._outbound.mark()
        self._outbound.join()


def _chunks(updates: list[Update]) -> Iterator[Update]:
    for update in updates:
        for start in range(0, len(update.master), CHUNK):
            master, exp_avg, exp_avg_sq, gradient, shadow = (tensor[start : start + CHUNK] for tensor in update[:5])
            decayed = min(max(update.decayed - start, 0), len(master))
            yield Update(master, exp_avg, exp_avg_sq, gradient, shadow, decayed)


def _check_host_memory(needed: int) -> None:
    if needed > (allowed := host_memory_per_rank()):
        raise BroadloomError(
            f"optimizer.offload needs {needed / 2**30:.1f} GiB of host memory a rank, and this machine allows "
            f"{allowed / 2**30:.1f} GiB. Shard over more machines, or train fewer weights with model.lora."
        )
