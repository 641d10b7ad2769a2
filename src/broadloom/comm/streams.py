"""A side stream for work that hides behind compute. On the CPU the same work runs in line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch

Event = torch.cuda.Event | None
"""A point in a stream's work. None is a point that has already passed."""


class SideStream:
    # Called on a stream before each piece of work. Tests put delays here, to expose a missing wait.
    disturb: ClassVar[Callable[[], None] | None] = None

    def __init__(self, device: torch.device, urgent: bool = True) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1 if urgent else 0) if device.type == "cuda" else None

    def record(self) -> Event:
        """The point that the current stream has been given work up to."""
        return None if self._stream is None else self._current().record_event()

    def wait(self, event: Event) -> None:
        """Make the current stream wait. The host doesn't."""
        if event is not None:
            self._current().wait_event(event)
        if SideStream.disturb:
            SideStream.disturb()

    @contextmanager
    def after(self, event: Event) -> Iterator[None]:
        """Put the enclosed work on the side stream, behind `event`."""
        if self._stream is None:
            yield
            return
        previous = self._current()
        torch.cuda.set_stream(self._stream)
        try:
            self.wait(event)
            yield
        finally:
            torch.cuda.set_stream(previous)

    def join(self) -> None:
        """Make the current stream wait for all that the side stream has been given."""
        if self._stream is not None:
            self._current().wait_stream(self._stream)

    def _current(self) -> torch.cuda.Stream:
        # Without an index, torch first asks the driver whether there is a GPU, which costs the host more than the rest.
        assert self._stream is not None
        return torch.cuda.current_stream(self._stream.device_index)
