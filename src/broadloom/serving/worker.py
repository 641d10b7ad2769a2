"""The thread that runs the model for all of a server's requests, in one batch."""

import ctypes
import gc
import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import NamedTuple

from broadloom.errors import summary
from broadloom.generation.generator import Generator
from broadloom.generation.sampling import Finish, Sample
from broadloom.generation.scheduler import Scheduler
from broadloom.generation.transcript import Reader

logger = logging.getLogger(__name__)

IDLE_SECONDS = 2.0  # after which the cache is freed
PREFILL_TOKENS = {"cuda": 16384, "cpu": 1024}  # at most this holds up the running answers, unless one prompt is longer


class Piece(NamedTuple):
    """News of one of a submission's samples."""

    choice: int
    text: str
    tokens: range  # places among the sample's tokens
    finish: Finish | None


@dataclass(eq=False)
class Submission:
    samples: list[Sample]
    deliver: Callable[[list[Piece] | Exception], None]  # is called on the worker's thread


class Worker:
    """`submit`, `cancel` and `stop` may be called from any thread. Only the worker's own touches the scheduler."""

    def __init__(self, generator: Generator, rows: int, queue: int, cache_limit: int | None) -> None:
        self._generator, self._rows, self._cache_limit = generator, rows, cache_limit
        self.capacity = rows + queue  # in samples
        self.cache_bytes = 0
        self._open: dict[Sample, tuple[Submission, int, Reader]] = {}
        self._lock = threading.Lock()  # over additions to `_open`, which only the worker takes from
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._scheduler: Scheduler | None = None
        self._thread = threading.Thread(target=self._run, name="generation", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The samples that run or wait."""
        return len(self._open)

    def submit(self, submission: Submission) -> bool:
        """False if the queue has no room for it."""
        tokenizer = self._generator.tokenizer
        with self._lock:
            if self.load + len(submission.samples) > self.capacity:
                return False
            self._open |= {
                one: (submission, index, Reader(tokenizer, one)) for index, one in enumerate(submission.samples)
            }
            self._orders.put(lambda: self._start(submission))
        return True

    def cancel(self, submission: Submission) -> None:
        self._orders.put(lambda: self._close(submission.samples))

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                if self._scheduler and self._scheduler.busy and self._orders.empty():
                    self._advance(self._scheduler)
                elif order := self._orders.get(timeout=IDLE_SECONDS if self._scheduler else None):
                    order()
                    del order  # it holds a submission
                else:
                    return
            except Empty:
                self._rest()
            except Exception as error:  # such as the device running out of memory. Later requests get a fresh start
                logger.error("Generation failed, and so did the requests that it held: %s", summary(error))
                self._fail(RuntimeError(summary(error)))

    def _start(self, submission: Submission) -> None:
        if self._scheduler is None:
            generator, prefill = self._generator, PREFILL_TOKENS[self._generator.model.device.type]
            self._scheduler = generator.scheduler(self._rows, generator.max_positions, self._cache_limit, prefill)
        self._scheduler.waiting += [sample for sample in submission.samples if sample in self._open]

    def _advance(self, scheduler: Scheduler) -> None:
        news: dict[Submission, list[Piece]] = defaultdict(list)
        for sample in scheduler.advance():
            if sample not in self._open:
                continue
            submission, choice, reader = self._open[sample]
            if sample.error:
                self._close(submission.samples)
                submission.deliver(sample.error)
                continue
            start, text = reader.count, reader.read()
            news[submission].append(Piece(choice, text, range(start, reader.count), reader.finish))
            if reader.finish:
                self._close([sample])
        self.cache_bytes = scheduler.decoder.cache_bytes
        for submission, pieces in news.items():
            submission.deliver(pieces)

    def _close(self, samples: list[Sample]) -> None:
        for sample in samples:
            if self._open.pop(sample, None) and self._scheduler:
                self._scheduler.cancel(sample)

    def _rest(self) -> None:
        self._scheduler = None
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed memory unless it is asked
            trim(0)
        self.cache_bytes = 0

    def _fail(self, error: Exception) -> None:
        with self._lock:
            submissions, self._open = {submission for submission, _, _ in self._open.values()}, {}
        self._scheduler, self.cache_bytes = None, 0
        for submission in submissions:
            submission.deliver(error)
