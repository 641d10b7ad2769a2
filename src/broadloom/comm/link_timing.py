"""One link that all collectives share. It carries a transfer at a time, and makes the device wait for it."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from broadloom.errors import BroadloomError

if TYPE_CHECKING:
    from broadloom.comm.link_wire import Wire


@dataclass
class Traffic:
    """What a rank has sent, and how long that keeps the link busy."""

    transfers: int = 0
    bytes: float = 0.0
    seconds: float = 0.0


class Link:
    """A transfer takes `latency + bytes / bandwidth`. With `delayed` off it is counted, and takes no time."""

    def __init__(self, gigabytes_per_second: float, latency: float) -> None:
        if not 0 < gigabytes_per_second < math.inf:
            raise BroadloomError(f"A link can't carry {gigabytes_per_second} GB/s. Give a finite speed above zero.")
        self.gigabytes_per_second = gigabytes_per_second
        self.latency = latency
        self.delayed = True
        self.traffic = Traffic()
        self._free_at = 0.0

    def carry(
        self, size: float, stream: torch.cuda.Stream | None, writer: torch.cuda.Stream | None
    ) -> torch.cuda.Event | float:
        """Queue `size` bytes behind a stream's work. They arrive at an event, or with no stream at a time."""
        seconds = self.latency + size / (self.gigabytes_per_second * 1e9)
        self.traffic.transfers += 1
        self.traffic.bytes += size
        self.traffic.seconds += seconds
        if not self.delayed:
            seconds = 0.0
        if stream is not None:
            return self._wire.hold(seconds, stream, writer)
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        return self._free_at

    @cached_property
    def writer(self) -> torch.cuda.Stream:
        """Where asynchronous stand-ins write their results, while the wire counts their time."""
        return torch.cuda.Stream(priority=-1)

    @cached_property
    def _wire(self) -> "Wire":
        from broadloom.comm.link_wire import Wire  # needs Triton, which a CPU install does without

        return Wire()
