"""The inputs of recomputed blocks, which wait in pinned host memory between the forward and the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.comm.streams import Event, SideStream
from broadloom.engine.pinned import pinned_zeros


@dataclass(eq=False)
class _Waiting:
    buffer: Tensor
    home: Tensor  # a view of the buffer
    fetched: Tensor | None = None
    arrived: Event = None


class HostInputs:
    """All copies run in order on one side stream, beside a block's own work. Device memory is the compute stream's."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        """`capacity` is the bytes of the largest input, so that any buffer can be used again."""
        self._device, self._capacity, self._stream = device, capacity, SideStream(device)
        self._free: list[Tensor] = []
        self._waiting: list[_Waiting] = []

    @contextmanager
    def sending(self, tensor: Tensor) -> Iterator[Callable[[], Tensor]]:
        """Copies while the enclosed work runs. Gives the way to get the tensor back, once."""
        buffer = self._free.pop() if self._free else self._allocate()
        waiting = _Waiting(buffer, buffer.view(tensor.dtype)[: tensor.numel()].view(tensor.shape))
        self._waiting.append(waiting)
        with self._stream.after(self._stream.record()):
            waiting.home.copy_(tensor, non_blocking=True)
            sent = self._stream.record()
        yield lambda: self._take(waiting)
        self._stream.wait(sent)

    def _take(self, waiting: _Waiting) -> Tensor:
        tensor, waiting.fetched = self._fetch(waiting), None
        self._stream.wait(waiting.arrived)
        self._waiting.remove(waiting)
        self._free.append(waiting.buffer)
        if self._waiting and all(other.fetched is None for other in self._waiting):
            self._fetch(self._waiting[-1])  # a backward pass goes from the newest to the oldest
        return tensor

    def _fetch(self, waiting: _Waiting) -> Tensor:
        if waiting.fetched is None:
            waiting.fetched = torch.empty_like(waiting.home, device=self._device)
            with self._stream.after(self._stream.record()):
                waiting.fetched.copy_(waiting.home, non_blocking=True)
                waiting.arrived = self._stream.record()
        return waiting.fetched

    def _allocate(self) -> Tensor:
        size = -(-self._capacity // 4)
        return pinned_zeros(size, self) if self._device.type == "cuda" else torch.zeros(size)
