"""Shows how far tokenising has come: a bar on a terminal, and a plain line now and then anywhere else."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from broadloom.data.tokens.corpus import Progress
from broadloom.terminal import printable

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A `progress` for `prepare_data`. It shows nothing if everything is in the cache."""
    console = Console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.TextColumn("Tokenising {task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
    )
    tasks: dict[str, rich.progress.TaskID] = {}
    last_line = float("-inf")

    def report(path: str, done: int, total: int) -> None:
        nonlocal last_line
        if console.is_interactive:
            if path not in tasks:
                bar.start()
                console.show_cursor()  # or a killed run would leave it hidden
                tasks[path] = bar.add_task(printable(path))
            bar.update(tasks[path], completed=done, total=total)
        elif time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info("Tokenising %s: %.1f of %.1f MB", path, done / 1e6, total / 1e6)

    try:
        yield report
    finally:
        if tasks:
            bar.stop()
