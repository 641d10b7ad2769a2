"""One link that all collectives share. It carries a transfer at a time, and makes the device wait for it."""

import math
import os
import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from broadloom.errors import BroadloomError

if TYPE_CHECKING:
    from broadloom.comm.link_wire import Wire

# On an H100 beside matmuls, sixteen channels just keep up with 350 GB/s. A faster link gets more.
_CHANNELS, _CHANNEL_GBS = 16, 22


@dataclass
class Traffic:
    """What a rank has sent, and how long that keeps the link busy."""

    transfers: int = 0
    bytes: float = 0.0
    seconds: float = 0.0


class Flow(NamedTuple):
    """What a transfer does to memory: it reads `source` so many times, and a gather writes each to the `target`."""

    source: Tensor
    rows: int = 1
    target: Tensor | None = None


class Link:
    """A transfer takes `latency + bytes / bandwidth`.

    With `delayed` off it is counted, and takes no time. With `gathering` off as well, a gather doesn't even write. That
    leaves computation alone, and suits a step whose buffers still hold weights.
    """

    def __init__(self, gigabytes_per_second: float, latency: float) -> None:
        if not 0 < gigabytes_per_second < math.inf:
            raise BroadloomError(f"A link can't carry {gigabytes_per_second} GB/s. Give a finite speed above zero.")
        self.gigabytes_per_second = gigabytes_per_second
        self.latency = latency
        self.delayed = self.gathering = True
        needed = max(_CHANNELS, 4 * math.ceil(gigabytes_per_second / _CHANNEL_GBS / 4))
        self.channels = max(1, min(needed, _setting("NCCL_MAX_CTAS", 64)))
        self.cluster = _setting("NCCL_CGA_CLUSTER_SIZE", 4)
        self.traffic = Traffic()
        self._wires: dict[int, Wire] = {}  # by cluster
        self._free_at = 0.0

    def carry(self, size: float, flow: Flow, stream: torch.cuda.Stream | None) -> torch.cuda.Event | float:
        """Queue `size` bytes behind a stream's work. They arrive at an event, or with no stream at a time."""
        seconds = self.latency + size / (self.gigabytes_per_second * 1e9)
        self.traffic.transfers += 1
        self.traffic.bytes += size
        self.traffic.seconds += seconds
        if not self.delayed:
            return 0.0
        if stream is not None:
            return self._wire.hold(seconds, stream, *flow)
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        return self._free_at

    @cached_property
    def writer(self) -> torch.cuda.Stream:
        """Where asynchronous stand-ins write their results, while the wire counts their time."""
        return torch.cuda.Stream(priority=-1)

    @property
    def _wire(self) -> "Wire":
        if self.cluster not in self._wires:
            from broadloom.comm.link_wire import Wire  # needs Triton, which a CPU install does without

            self._wires[self.cluster] = Wire(self.channels, self.cluster)
        return self._wires[self.cluster]


def _setting(name: str, default: int) -> int:
    """One of NCCL's own, which the stand-in obeys too."""
    if not (value := os.environ.get(name) or str(default)).isdecimal():
        raise BroadloomError(f"{name} is {value!r}. Set it to a whole number, or unset it.")
    return int(value)
