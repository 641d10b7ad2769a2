"""What a run asks of its device: its name, its memory and its clock."""

import resource
import sys
import time

import torch

from broadloom.engine.pinned import host_memory_per_rank


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory_per_rank()


def peak_memory(device: torch.device) -> dict[str, int]:
    """On a CPU, both are the process's peak resident size."""
    if device.type == "cuda":
        stats = torch.cuda.memory_stats_as_nested_dict(device)
        allocated, reserved = (stats[f"{kind}_bytes"]["all"]["peak"] for kind in ("allocated", "reserved"))
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        allocated = reserved = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return {"memory_allocated": allocated, "memory_reserved": reserved}


class Timestamp:
    """The time at which the device reaches this point of its queue."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True, blocking=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._clock - earlier._clock
        return float(earlier._event.elapsed_time(self._event)) / 1000
