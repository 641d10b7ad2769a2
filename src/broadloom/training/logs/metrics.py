"""What each step measured, carried from the device to the logs while the next step runs."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor

from broadloom.comm.connect import Connection
from broadloom.errors import NotFiniteError
from broadloom.plan.estimate.hardware import peak_flops
from broadloom.plan.job import Job
from broadloom.report.history import LOADS_FILE
from broadloom.training.devices import Timestamp, device_name, peak_memory
from broadloom.training.logs.journal import Journal, record_start
from broadloom.training.logs.profiling import trace
from broadloom.training.logs.progress import Progress
from broadloom.training.logs.trackers import Trackers

logger = logging.getLogger(__name__)

_MOST_LOADS = 200  # steps of a run at which each expert's load is kept

Values = Mapping[str, Tensor | float]


class _Reading:
    """A step's values on their way to the host. Those on the device travel together, in one copy."""

    def __init__(self, step: int, values: Values, device: torch.device) -> None:
        self.step = step
        remote = {key: value for key, value in values.items() if isinstance(value, Tensor) and value.is_cuda}
        self._values = {key: math.nan if key in remote else float(value) for key, value in values.items()}
        self._remote_keys = list(remote)
        parts = [value.detach().double().reshape(()) for value in remote.values()]
        self._copy = torch.stack(parts).to("cpu", non_blocking=True) if parts else torch.empty(0)
        self._arrival = Timestamp(device)

    def wait(self) -> dict[str, float]:
        self._arrival.wait()
        return self._values | dict(zip(self._remote_keys, self._copy.tolist(), strict=True))


class Metrics:
    """Open on every rank, so that all stop at the same step when gradients stay bad. Only the first rank writes."""

    def __init__(self, job: Job, connection: Connection, done: int, steps: int) -> None:
        """`done` steps of `steps` are behind the run."""
        self._config, self._device, self._rank = job.config, connection.device, connection.everyone.rank
        self._peak_flops = (peak_flops(device_name(self._device)) or math.nan) * connection.everyone.size
        self._unchecked: deque[_Reading] = deque()
        self._steps = steps
        self._skipped_in_a_row = 0
        self.last_finite_step = 0  # of those that have been checked since this start
        self._logs = _Logs(job, self._device, done, steps) if connection.host.rank == 0 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with closing(self._logs) if self._logs else nullcontext():
            if kind is None:
                self.flush()

    @contextmanager
    def timing(self, step: int) -> Iterator[None]:
        """Around the work whose speed is reported."""
        path = self._config.output / "traces" / f"step-{step:06}-rank-{self._rank}.json.gz"
        with trace(path, self._device) if step in self._config.logging.profile_steps else nullcontext():
            start = Timestamp(self._device)
            yield
            self._span = (start, Timestamp(self._device))

    def record(self, step: int, values: Values, tokens: int, flops: float) -> Callable[[], dict[str, float]]:
        """Log the step that was timed last. `values` are the same on all ranks, and the counts are over all ranks.

        Returns a function that waits for the device, and gives the step's metrics.
        """
        reading = _Reading(step, values, self._device)
        (start, end), memory = self._span, peak_memory(self._device)

        def measure() -> dict[str, float]:
            arrived = reading.wait()
            seconds = end.seconds_since(start)
            return arrived | {"tokens_per_s": tokens / seconds, "mfu": flops / seconds / self._peak_flops} | memory

        if self._logs:
            self._logs.submit(step, measure)
        self._unchecked.append(reading)
        # On a GPU the host waits only for the step before, so the device always has a whole step queued.
        self._check(leave=1 if self._device.type == "cuda" else 0)
        return measure

    def record_loads(self, step: int, loads: Mapping[int, Tensor]) -> None:
        """By layer, the tokens that each expert got. They are kept of evenly spaced steps, and of the last."""
        if self._logs and (step % -(-self._steps // _MOST_LOADS) == 0 or step == self._steps):
            copy = torch.stack(list(loads.values())).long().to("cpu", non_blocking=True)
            self._logs.submit_loads(step, dict(zip(loads, copy, strict=True)), Timestamp(self._device))

    def healthy(self) -> bool:
        """Whether the last step's gradient was finite. This waits for the device."""
        self._check(leave=0)
        return self._skipped_in_a_row == 0

    def flush(self) -> None:
        """Put every recorded step on the disk, as they must be before a checkpoint is."""
        self._check(leave=0)
        if self._logs:
            self._logs.flush()

    def _check(self, leave: int) -> None:
        while len(self._unchecked) > leave:
            reading = self._unchecked.popleft()
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if _was_skipped(reading.wait()) else 0
            if self._skipped_in_a_row == 0:
                self.last_finite_step = reading.step
            if self._skipped_in_a_row >= self._config.training.max_skipped_steps:
                raise NotFiniteError(
                    f"The gradient wasn't finite in {self._skipped_in_a_row} steps in a row, up to step {reading.step}."
                    " They were skipped, and the checkpoints are untouched. Lower optimizer.lr and run the same"
                    " command, or go further back with checkpoint.branch_from."
                )


class _Logs:
    """Everywhere that a step is written to. A thread does the writing, so a slow disk never holds up the device."""

    def __init__(self, job: Job, device: torch.device, done: int, steps: int) -> None:
        config = job.config
        with ExitStack() as opened:
            self._journal = opened.enter_context(closing(Journal(config.output, done)))
            self._loads: Journal | None = None
            if job.architecture.has_experts:
                self._loads = opened.enter_context(closing(Journal(config.output, done, LOADS_FILE)))
            first_started = record_start(job, device, done, steps)
            self._trackers = opened.enter_context(closing(Trackers(config, done, first_started)))
            self._progress = opened.enter_context(closing(Progress(done, steps)))
            self._opened = opened.pop_all()
        self._skipped = self._journal.last_row.get("skipped_steps", 0)
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._jobs: deque[Future[None]] = deque()

    def submit(self, step: int, measure: Callable[[], dict[str, float]]) -> None:
        """`measure` may wait for the device."""
        self._jobs.append(self._thread.submit(lambda: self._write(step, measure())))
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()

    def submit_loads(self, step: int, loads: Mapping[int, Tensor], arrival: Timestamp) -> None:
        def write() -> None:
            assert self._loads
            arrival.wait()
            self._loads.append({"step": step, "layers": {layer: load.tolist() for layer, load in loads.items()}})

        self._jobs.append(self._thread.submit(write))

    def flush(self) -> None:
        while self._jobs:
            self._jobs.popleft().result()
        self._journal.sync()

    def close(self) -> None:
        self._thread.shutdown()
        self._opened.close()

    def _write(self, step: int, values: dict[str, float]) -> None:
        if _was_skipped(values):
            self._skipped += 1
            logger.warning(f"Skipped step {step}, whose gradient isn't finite ({self._skipped} so far).")
        values["target_tokens"] = round(values["target_tokens"])
        if self._skipped:
            values["skipped_steps"] = self._skipped
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in ({"step": step} | values).items()}
        self._journal.append(row)
        self._progress.show(step, row)
        self._trackers.log(step, row)


def _was_skipped(values: Mapping[str, float]) -> bool:
    return not math.isfinite(values["grad_norm"])
