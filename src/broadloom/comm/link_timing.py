"""One link that all collectives share. It carries a transfer at a time, and makes the device wait for it."""

import ctypes
import time
from dataclasses import dataclass
from functools import cached_property

import torch

from broadloom.errors import BroadloomError


@dataclass
class Traffic:
    """What a rank has sent, and how long that keeps the link busy."""

    transfers: int = 0
    bytes: float = 0.0
    seconds: float = 0.0


class Link:
    """A transfer takes `latency + bytes / bandwidth`. With `delayed` off it is counted, and takes no time."""

    def __init__(self, gigabytes_per_second: float, latency: float) -> None:
        if not gigabytes_per_second > 0:
            raise BroadloomError(f"A link can't carry {gigabytes_per_second} GB/s. Give a speed above zero.")
        self.gigabytes_per_second = gigabytes_per_second
        self.latency = latency
        self.delayed = True
        self.traffic = Traffic()
        self._free_at = 0.0

    def carry(self, size: float, device: torch.device) -> torch.cuda.Event | float:
        """Queue `size` bytes behind the current stream's work. They arrive at an event, or at a time on the CPU."""
        seconds = self.latency + size / (self.gigabytes_per_second * 1e9)
        self.traffic.transfers += 1
        self.traffic.bytes += size
        self.traffic.seconds += seconds
        if not self.delayed:
            seconds = 0.0
        if device.type == "cuda":
            return self._wire.hold(seconds)
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        return self._free_at

    @cached_property
    def writer(self) -> torch.cuda.Stream:
        """Where asynchronous stand-ins write their results, while the wire counts their time."""
        return torch.cuda.Stream(priority=-1)

    @cached_property
    def _wire(self) -> "_Wire":
        return _Wire()


class _Wire:
    """A stream that can be held up for a given time.

    A spinning kernel takes a multiprocessor from the matrix products beside it, and its cycles stretch when the card
    throttles. So the driver's callback thread sleeps instead, in C. Only waits too short for that are spun.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream(priority=-1)
        self._usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
        self._launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        self._launch.argtypes = [ctypes.c_void_p] * 3
        self._oversleep, self._cycles_per_second = self._calibrate()

    def hold(self, seconds: float) -> torch.cuda.Event:
        self._stream.wait_stream(torch.cuda.current_stream())
        if seconds > self._oversleep:
            self._sleep(seconds - self._oversleep)
        elif seconds > 0:
            self._spin(int(seconds * self._cycles_per_second))
        return self._stream.record_event()

    def _sleep(self, seconds: float) -> None:
        if status := self._launch(self._stream.cuda_stream, self._usleep, round(seconds * 1e6)):
            raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}")

    def _spin(self, cycles: int) -> None:
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(cycles)

    def _calibrate(self, seconds: float = 1e-3, cycles: int = 2_000_000, trials: int = 15) -> tuple[float, float]:
        torch.cuda.synchronize()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * trials + 1)]
        self._stream.record_event(marks[0])
        for trial in range(trials):
            self._sleep(seconds)
            self._stream.record_event(marks[2 * trial + 1])
            self._spin(cycles)
            self._stream.record_event(marks[2 * trial + 2])
        self._stream.synchronize()
        taken = torch.tensor([marks[index].elapsed_time(marks[index + 1]) / 1e3 for index in range(2 * trials)])
        slept, spun = taken.view(trials, 2).median(dim=0).values.tolist()
        return slept - seconds, cycles / spun
