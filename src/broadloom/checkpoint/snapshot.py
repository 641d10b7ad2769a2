"""A rank's state, held still for the thread that writes it while training goes on."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from broadloom.checkpoint.files import Planned, write_safetensors
from broadloom.checkpoint.manifest import Content, tensor_name
from broadloom.comm.streams import Event, SideStream
from broadloom.disk import Checksum
from broadloom.engine.expansion import Expansion
from broadloom.engine.pinned import host_memory_per_rank, pinned_zeros
from broadloom.engine.state import Piece

logger = logging.getLogger(__name__)


class Snapshot:
    """Device state is copied to pinned memory on a side stream, and the next update waits for that on the device.

    State that is compact or on the host already is written from where it lies, and the next update waits for the
    write. Frozen weights never change, so nothing waits for them.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.tensors: dict[Content, dict[str, Tensor | Expansion]] = {}
        for piece in filter(lambda piece: piece.primary, pieces):
            for quantity, tensor in piece.tensors.items():
                file = self.tensors.setdefault("frozen" if piece.is_constant else quantity, {})
                file[tensor_name(piece.parameter.name, piece.box)] = tensor
        self.changing: list[Content] = [content for content in self.tensors if content != "frozen"]
        # Offloaded state is on the host, but the device's streams write it.
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu")
        self._stream = SideStream(self._device)
        self._copies = self._stage()
        self._in_place = len(self._copies) < sum(len(self.tensors[content]) for content in self.changing)
        self._taken: Event = None
        self._written = threading.Event()
        self._written.set()

    def take(self) -> None:
        """Capture the state as the current stream will leave it. The host doesn't wait."""
        if self._in_place:
            self._written.clear()
        with self._stream.after(self._stream.record()):
            for staged, live in self._copies:
                staged.copy_(live, non_blocking=True)
            self._taken = self._stream.record()

    def before_update(self) -> None:
        self._written.wait()
        if self._taken is not None and not self._taken.query():
            self._stream.wait(self._taken)

    @contextmanager
    def held(self) -> Iterator[None]:
        """For the writing thread: inside, the changing tensors hold what was taken."""
        try:
            if self._taken is not None:
                self._enter_device()
                self._taken.synchronize()
            yield
        finally:
            self._written.set()

    def write(self, content: Content, path: Path) -> Checksum:
        tensors = self.tensors[content]
        planned = [Planned(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
        self._enter_device()
        with self._stream.after(None):  # what is still on the device mustn't queue behind the training's kernels
            runs = (each.chunks() if isinstance(each, Expansion) else [each] for each in tensors.values())
            return write_safetensors(path, planned, chain.from_iterable(runs))

    def _enter_device(self) -> None:
        """A new thread starts on GPU 0, where every rank would then open a context of its own."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _stage(self) -> list[tuple[Tensor, Tensor]]:
        """Put a pinned twin in the place of each changing device tensor, and return the pairs."""
        files = [self.tensors[content] for content in self.changing]
        on_device = [(f, name, x) for f in files for name, x in f.items() if isinstance(x, Tensor) and x.is_cuda]
        sizes = [tensor.numel() for _, _, tensor in on_device]
        if not sizes:
            return []
        if 4 * sum(sizes) > 0.7 * host_memory_per_rank():
            logger.warning("Host memory can't hold a copy of the state, so training waits while a save is written.")
            return []
        copies = []
        for (file, name, live), staged in zip(on_device, pinned_zeros(sum(sizes), self).split(sizes), strict=True):
            file[name] = twin = staged.view(live.shape)
            copies.append((twin, live))
        return copies
