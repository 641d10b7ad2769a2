# mypy: disable-error-code="override, assignment"
"""An emulated link: a torch.distributed backend on which one process poses as one rank of a large job.

No other rank exists. A collective takes the time that a ring would, and writes values like the rank's own: a gather
repeats its part, a reduction leaves its share as it is, and a receive gets noise. So the device does its real work on
finite, realistic numbers, though the results mean nothing. On a GPU a kernel takes multiprocessors and memory traffic
from that work meanwhile, as NCCL's would. Whatever uses torch.distributed runs on it unchanged.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from broadloom.comm.link_timing import Flow, Link
from broadloom.errors import BroadloomError

BACKEND = "emulated"
LABEL = "emulated link"  # marks the stand-ins' writes in a profile

# The widest element of each size. A copy that repeats its source moves one element a thread.
_WORDS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@contextmanager
def emulated_link(
    ranks: int, rank: int = 0, gigabytes_per_second: float = 350.0, latency: float = 20e-6
) -> Iterator[Link]:
    """Make this process rank `rank` of `ranks` in the default process group. Groups made from it share the link."""
    if not 0 <= rank < ranks:
        raise BroadloomError(f"A job of {ranks} ranks has no rank {rank}. Ranks are counted from 0.")
    if dist.is_initialized():
        raise BroadloomError("The emulated link needs a process of its own, and this one is already a rank of a job.")
    link = Link(gigabytes_per_second, latency)
    _EmulatedGroup.link = link
    if BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(BACKEND, _EmulatedGroup, devices=["cpu", "cuda"])
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=rank, world_size=ranks)
    try:
        yield link
    finally:
        dist.destroy_process_group()


class _Transfer(dist.Work):
    """As with NCCL, `wait` holds up the current stream and not the host, and tensors live until then."""

    def __init__(self, ends: Sequence[torch.cuda.Event | float], keeps: object = None) -> None:
        super().__init__()
        self._ends, self._keeps = ends, keeps

    def wait(self, timeout: timedelta | None = None) -> bool:
        for end in self._ends:
            if isinstance(end, float):
                if (left := end - time.monotonic()) > 0:
                    time.sleep(left)
            else:
                torch.cuda.current_stream(end.device.index).wait_event(end)
        self._keeps = None
        return True

    def is_completed(self) -> bool:
        return all(end <= time.monotonic() if isinstance(end, float) else end.query() for end in self._ends)


class _EmulatedGroup(dist.ProcessGroup):
    """The methods are those that torch.distributed calls, under its names, each in the one form that it uses."""

    link: Link

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = self._description = ""
        self._ring = (size - 1) / size  # the share of a whole tensor that a rank sends in one trip round a ring

    def all_gather_single(self, whole: Tensor, part: Tensor, opts: Any = None) -> dist.Work:
        size = self._ring * whole.nbytes
        if self._kernel_can_write(part, whole):
            return self._run(Flow(part, self.size(), whole), size, opts)
        write = partial(self._repeat, whole, part) if self.link.gathering else None
        return self._run(Flow(part, self.size()), size, opts, write)

    def reduce_scatter_single(self, part: Tensor, whole: Tensor, opts: Any = None) -> dist.Work:
        own = whole.data.view(self.size(), *part.shape)[self.rank()]
        return self._run(Flow(whole), self._ring * whole.nbytes, opts, lambda: part.data.copy_(own))

    def all_to_all_single(self, received: Tensor, sent: Tensor, _in: Any, _out: Any, opts: Any = None) -> dist.Work:
        size = self._ring * sent.nbytes
        if received.numel() != sent.numel():
            return self._run(Flow(sent), size, opts, lambda: _fill_with_noise(received))
        if self._kernel_can_write(sent, received):
            return self._run(Flow(sent, 1, received), size, opts)
        return self._run(Flow(sent), size, opts, lambda: received.data.copy_(sent.data.view(received.shape)))

    # Their names before torch 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single

    def allgather(self, outputs: list[list[Tensor]], parts: list[Tensor], opts: Any = None) -> dist.Work:
        (copies,), (part,) = outputs, parts
        size = (self.size() - 1) * part.nbytes
        return self._run(Flow(part, self.size()), size, opts, lambda: [copy.data.copy_(part.data) for copy in copies])

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(Flow(tensors[0], 2), 2 * self._ring * tensors[0].nbytes, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        return self._run(Flow(tensors[0]), tensors[0].nbytes, opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._run(Flow(tensors[0]), tensors[0].nbytes, None)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._run(Flow(tensors[0]), tensors[0].nbytes, None, lambda: _fill_with_noise(tensors[0]))

    def barrier(self, opts: Any = None) -> dist.Work:
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        return _Transfer([])

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _run(self, flow: Flow, size: float, opts: Any, write: Callable[[], object] | None = None) -> dist.Work:
        """Write the result while the link carries `size` bytes. The collective ends when both are done."""
        stream = torch.cuda.current_stream(flow.source.get_device()) if flow.source.is_cuda else None
        ends = [self.link.carry(size, flow, stream)] if self.size() > 1 else []
        if write is None:
            return _Transfer(ends, keeps=flow)
        with torch.profiler.record_function(LABEL) if torch.autograd._profiler_enabled() else nullcontext():
            if stream is not None and getattr(opts, "asyncOp", True):
                self.link.writer.wait_stream(stream)
                with torch.cuda.stream(self.link.writer):
                    write()
                ends.append(self.link.writer.record_event())
            else:
                write()
        return _Transfer(ends, keeps=(flow, write))

    def _kernel_can_write(self, source: Tensor, target: Tensor) -> bool:
        runs = source.is_cuda and self.link.delayed and self.size() > 1
        return runs and _word(source, target) == 16 and source.is_contiguous() and target.is_contiguous()

    def _repeat(self, whole: Tensor, part: Tensor) -> None:
        if not part.numel():
            return
        word = _WORDS[_word(part, whole)]
        rows, own = whole.data.view(self.size(), -1).view(word), part.data.view(-1).view(word)
        if own.data_ptr() != rows.data_ptr() + self.rank() * own.nbytes:
            rows.copy_(own)
            return
        # A gather in place: the part already lies in its row.
        rows[: self.rank()].copy_(own)
        rows[self.rank() + 1 :].copy_(own)


def _word(source: Tensor, target: Tensor) -> int:
    return math.gcd(16, source.nbytes, source.data_ptr(), target.data_ptr())


def _fill_with_noise(tensor: Tensor) -> None:
    if tensor.is_floating_point():
        tensor.data.normal_()
    else:
        tensor.data.zero_()
