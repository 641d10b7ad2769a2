"""A thread on each rank that names a rank which failed or stalled. It talks through the store, not collectives."""

import json
import logging
import os
import re
import socket
import sys
import threading
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from types import TracebackType

import torch
import torch.distributed as dist

from broadloom.errors import BroadloomError, RankError, summary
from broadloom.terminal import print_error

logger = logging.getLogger(__name__)

_LONGEST_PATIENCE_SECONDS = 300
_EXIT_GRACE_SECONDS = 5  # for the main thread to meet another rank's failure by itself, and to clean up
_RANKS_NAMED = 8
# A thread whose innermost frame is in one of these is waiting for other ranks, or for a device that is.
_WAITING_ROOMS = tuple(str(Path(file).parent) for file in (dist.__file__, torch.cuda.__file__, __file__))


@dataclass(frozen=True)
class _Whereabouts:
    host: str
    place: str
    waiting: bool


class Watchdog:
    """Watches the thread that enters it. An exception that passes through it ends every other rank too."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_seconds: float) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._patience = min(timeout_seconds / 3, _LONGEST_PATIENCE_SECONDS)
        self._period = min(self._patience / 10, 1)
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._roll_call = 0
        self._last_answer = time.monotonic()

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._closed.set()
        self._thread.join()
        if error is None:
            return
        try:
            stall = self._read("stall") if re.search("timed out|timeout", str(error), re.IGNORECASE) else None
            own = f"{stall} Then rank {self._rank} gave up: " if stall else f"rank {self._rank} failed: "
            own += summary(error)
            first = self._store.compare_set("failure", "", own).decode()
        except dist.DistError:
            return  # the store went with its node, so this rank's own error is all that is known
        # A rank that exits makes the others' collectives raise, which is no news.
        if stall or (first != own and not isinstance(error, BroadloomError)):
            raise RankError(first) from error
        error.add_note(f"This happened on rank {self._rank} of {self._size}.")

    def _watch(self) -> None:
        try:
            stack, since = None, time.monotonic()
            while not self._closed.wait(self._period):
                self._leave_if_another_failed()
                self._answer_roll_call()
                if stack != (stack := self._stack()):
                    since = time.monotonic()
                elif time.monotonic() - max(since, self._last_answer) > self._patience:
                    self._call_roll(time.monotonic() - since)
        except dist.DistError as error:
            if not self._closed.wait(_EXIT_GRACE_SECONDS):  # else the rank that served it only finished first
                logger.warning(f"Rank {self._rank} lost the store, so it can't name a failed rank: {summary(error)}")

    def _leave_if_another_failed(self) -> None:
        if (failure := self._read("failure")) and not self._closed.wait(_EXIT_GRACE_SECONDS):
            print_error(RankError(failure))
            os._exit(1)  # the main thread is in a collective that nothing can interrupt

    def _answer_roll_call(self) -> None:
        while self._store.check([f"roll/{self._roll_call}"]):
            file, line, function = self._stack()[0]
            place = f"{function} ({file}:{line})"
            answer = _Whereabouts(socket.gethostname(), place, waiting=file.startswith(_WAITING_ROOMS))
            self._store.set(f"roll/{self._roll_call}/{self._rank}", json.dumps(asdict(answer)))
            self._roll_call += 1
            self._last_answer = time.monotonic()

    def _call_roll(self, seconds: float) -> None:
        key = f"roll/{self._roll_call}"
        if self._store.add(key, 1) > 1:
            return  # another rank asked first
        for _ in range(5):
            self._answer_roll_call()
            if self._closed.wait(self._period) or self._read("failure"):
                return
        texts = [self._read(f"{key}/{rank}") for rank in range(self._size)]
        if verdict := _verdict([_Whereabouts(**json.loads(text)) if text else None for text in texts]):
            message = f"No progress for {seconds:.0f} s: {verdict}."
            self._store.set("stall", message)
            logger.error(message)

    def _stack(self) -> list[tuple[str, int, str]]:
        """Innermost first."""
        frames = traceback.walk_stack(sys._current_frames()[self._watched])
        return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


def _verdict(answers: list[_Whereabouts | None]) -> str | None:
    """Blame the silent ranks, else those that keep others waiting. If all are busy, nothing is wrong."""
    if silent := [f"rank {rank} doesn't answer" for rank, answer in enumerate(answers) if answer is None]:
        return "; ".join(silent[:_RANKS_NAMED])
    places = [(f"rank {rank} on {it.host} is in {it.place}", it.waiting) for rank, it in enumerate(answers) if it]
    busy = [place for place, waiting in places if not waiting]
    if len(busy) == len(places):
        return None
    if busy:
        return f"{'; '.join(busy[:_RANKS_NAMED])}, and the others wait"
    return f"all ranks wait: {'; '.join(place for place, _ in places[:_RANKS_NAMED])}"
