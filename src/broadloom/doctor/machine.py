"""What one rank's device, host and disk sustain. All ranks measure at the same time, as they would train."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from broadloom import ops
from broadloom.engine.pinned import pinned_zeros
from broadloom.errors import BroadloomError
from broadloom.model.precision import DTYPES, default_precision
from broadloom.ops.weight import Weight

SECONDS = 1.0  # for each measurement
_DISK_CHUNK, _DISK_BYTES = 2**22, 2**29
_BUS_WEIGHTS = 2**26


def seconds_for(work: Callable[[], object], device: torch.device, times: int) -> float:
    """The mean, not the best: a rank that stalls now and then holds up the others."""
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / times


def _sustained(work: Callable[[], object], device: torch.device) -> float:
    """Calls in a second."""
    seconds_for(work, device, 2)
    return 1 / seconds_for(work, device, max(2, round(SECONDS / seconds_for(work, device, 2))))


def matmul_tflops(device: torch.device) -> float:
    side = 8192 if device.type == "cuda" else 512
    left, right, out = torch.randn(3, side, side, device=device, dtype=DTYPES[default_precision(device)])
    return 2 * side**3 * _sustained(lambda: torch.mm(left, right.T, out=out), device) / 1e12


def memory_gbs(device: torch.device) -> float:
    """Read and written, by a copy that no cache holds."""
    source, target = torch.zeros(2, 2**27 if device.type == "cuda" else 2**23, device=device)
    return 2 * source.nbytes * _sustained(lambda: target.copy_(source), device) / 1e9


def host_gbs(device: torch.device) -> float | None:
    """Each way at once, by the update of `optimizer.offload`. Plain copies reach less."""
    if device.type != "cuda":
        return None
    gradient, one = torch.randn(_BUS_WEIGHTS, device=device), torch.ones((), device=device)
    shadow, step = gradient.bfloat16(), ops.AdamWStep(1e-4, (0.9, 0.95), 1e-8, 0.0, count=one, gradient_scale=one)
    state = pinned_zeros(5 * _BUS_WEIGHTS // 2, owner=shadow)
    means, squares, halves = state.split(_BUS_WEIGHTS)
    update = partial(ops.offloaded_adamw, shadow, gradient, means, squares, halves.view(torch.int16), 0, step)
    return state.nbytes * _sustained(update, device) / 1e9


def host_passes(device: torch.device) -> float | None:
    """In a second, forward and backward through a norm so small that only its launches take time."""
    if device.type != "cuda":
        return None
    x = torch.randn(16, 1024, device=device, dtype=DTYPES[default_precision(device)], requires_grad=True)
    gain = Weight(torch.ones_like(x[0]), torch.zeros(x.shape[1], device=device))
    with torch.autograd.set_multithreading_enabled(False):
        return _sustained(lambda: torch.autograd.grad(ops.add_norm(x, None, gain, None, 1e-5)[1], x, x), device)


def disk_gbs(folder: Path) -> float:
    """Written and synced, as a checkpoint is. The bytes are random, since a file system may compress."""
    chunk, written = os.urandom(_DISK_CHUNK), 0
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            start = time.perf_counter()
            while not written or (written < _DISK_BYTES and time.perf_counter() - start < SECONDS):
                written += file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            return written / (time.perf_counter() - start) / 1e9
    except OSError as error:
        raise BroadloomError(f"Can't write to {folder}: {error.strerror}.") from None
