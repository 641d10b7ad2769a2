"""Runs a block's weight-gradient products on a side stream, where they fill the ends of the other kernels.

On an H100 that saves about 1% of a step. The head's product gains nothing from it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from broadloom.comm.streams import SideStream
from broadloom.engine.state import State

# Of a block's input. From here an H100's step is 1% shorter; with much less, the host is what a step waits for.
LEAST_ELEMENTS = 2**25
MOST_ELEMENTS = 2**26  # beyond this the kernels' ends hardly count, while the held operands raise the peak of memory


class SideProducts:
    def __init__(self, state: State) -> None:
        self._backlog, self._stream = state.backlog, SideStream(state.world.device, urgent=False)
        self.enabled = True
        # Holding a product holds its operands, so that the main stream can't reuse their memory while it runs.
        self._running: list[Callable[[], None]] = []

    @contextmanager
    def during(self, gradient: Tensor) -> Iterator[None]:
        """Around a backward pass that starts from `gradient`. The main stream waits for its products at the end."""
        pays = self.enabled and gradient.is_cuda and LEAST_ELEMENTS <= gradient.numel() <= MOST_ELEMENTS
        self._backlog.start = self._start if pays else None
        try:
            yield
        finally:
            self._backlog.start = None
            if self._running:
                self._stream.join()
                self._running.clear()

    def _start(self, product: Callable[[], None]) -> None:
        self._running.append(product)
        with self._stream.after(self._stream.record()):
            product()
