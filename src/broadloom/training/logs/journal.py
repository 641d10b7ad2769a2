"""The logs in a run folder: `metrics.jsonl`, with each step once, and `starts.jsonl`, with each start of the run."""

import json
import logging
import mmap
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from broadloom.errors import BroadloomError
from broadloom.plan.job import Job
from broadloom.report.history import METRICS_FILE, STARTS_FILE, Answers, Start, read_starts
from broadloom.spec.architecture import outline
from broadloom.spec.huggingface import config_json
from broadloom.training.devices import device_name, memory_bytes

logger = logging.getLogger(__name__)


class Journal:
    """Appends to a log of steps, once it has dropped the steps after `done`, which are about to be repeated."""

    def __init__(self, folder: Path, done: int, name: str = METRICS_FILE) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / name
        self._file = self._path.open("a+b", buffering=0)
        self._unwritten = b""
        length, self.last_row = _end_of_step(self._file.fileno(), done)
        self._file.truncate(length)

    def append(self, row: Mapping[str, Any]) -> None:
        """A line that can't be written waits in memory, since a full disk may have room again by the next save."""
        behind = bool(self._unwritten)
        self._unwritten += json.dumps(row, allow_nan=False).encode() + b"\n"
        try:
            self._write()
        except OSError as error:
            if not behind:
                logger.warning(f"Can't write {self._path}: {error.strerror}. Training goes on, and will try again.")

    def sync(self) -> None:
        try:
            self._write()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise BroadloomError(
                f"Can't write {self._path}: {error.strerror}. "
                "Mend that, and the same command goes on from the last whole checkpoint."
            ) from error

    def close(self) -> None:
        self._file.close()

    def _write(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]


def record_answers(folder: Path, name: str, answers: Answers) -> None:
    """In place of any from this step on, since a resumed run repeats steps."""
    with closing(Journal(folder, answers.step - 1, name)) as journal:
        journal.append(asdict(answers))


def last_row(folder: Path) -> dict[str, Any]:
    """The last line of `metrics.jsonl`, if there is one."""
    if not (folder / METRICS_FILE).exists():
        return {}
    with (folder / METRICS_FILE).open("rb") as file:
        return _end_of_step(file.fileno(), sys.maxsize)[1]


def record_start(job: Job, device: torch.device, done: int, steps: int) -> float:
    """Note this start for the report, and return the time of the run's first."""
    choices = {"precision": job.precision, **job.choice._asdict()}
    hardware = device_name(device), memory_bytes(device)
    model, spec = config_json(job.architecture), outline(job.architecture)
    start = Start(time.time(), done, steps, job.grid.ranks, *hardware, model, choices, spec)
    with (job.config.output / STARTS_FILE).open("a+b") as file:
        file.truncate(next(_lines_backwards(file.fileno()), (0, b""))[0])
        file.write(json.dumps(asdict(start)).encode() + b"\n")
    return read_starts(job.config.output)[0].time


def _end_of_step(descriptor: int, step: int) -> tuple[int, dict[str, Any]]:
    """The end and the content of the last sound line that isn't after `step`."""
    for end, line in _lines_backwards(descriptor):
        try:
            if (row := json.loads(line))["step"] <= step:
                return end, row
        except (ValueError, KeyError, TypeError):
            continue  # a crash can leave anything after the last sync
    return 0, {}


def _lines_backwards(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """Each whole line, and the offset after it. Only as much of the file is read as is asked for."""
    if os.fstat(descriptor).st_size == 0:
        return
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n") + 1
        while end > 0:
            start = content.rfind(b"\n", 0, end - 1) + 1
            yield end, content[start:end]
            end = start
