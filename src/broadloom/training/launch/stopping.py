"""Signals, callbacks and the time limit, turned into one decision that every rank takes at the same step."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import torch

from broadloom.comm.group import Group

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_REASONS = (None, "the time limit", "a signal", "a callback")


@contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Callable[[int], None]) -> Iterator[None]:
    """Handle signals for a while. Python allows that on the main thread only, and `nohup` is respected."""
    with ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                previous = signal.signal(number, lambda received, _: handler(received))
                restore.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


class Stopper:
    """Open it first and close it last: the time limit then covers start-up, and no signal cuts the last save short."""

    def __init__(self, time_limit_minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * (time_limit_minutes or float("inf"))
        self._signals: list[int] = []
        self._handlers = ExitStack()
        self._asked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def defer_signals(self) -> None:
        """From now on there is work to lose, so a signal waits for the end of the step. A second Ctrl-C doesn't."""
        self._handlers.enter_context(handling(STOP_SIGNALS, self._receive))

    def ask(self) -> None:
        self._asked = True

    def requested(self, host: Group) -> str | None:
        """Why the run should stop now, if any rank has a reason. Every rank calls this once a step."""
        own = "a signal" if self._signals else "the time limit" if time.monotonic() > self._deadline else None
        return _REASONS[int(host.max(torch.tensor(_REASONS.index("a callback" if self._asked else own))))]

    def _receive(self, number: int) -> None:
        if number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        self._signals.append(number)
