"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import logging
import time
from collections import deque
from collections.abc import Mapping

from rich import progress
from rich.console import Console
from rich.table import Column

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_STEPS_IN_PACE = 100


class Progress:
    def __init__(self, done: int, steps: int) -> None:
        self._steps = steps
        self._last_line = float("-inf")
        self._recent: deque[float] = deque(maxlen=_STEPS_IN_PACE)  # when the latest steps ended
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done)
        self._bar.start()
        if console.is_interactive:
            console.show_cursor()  # or a killed run would leave it hidden

    def show(self, step: int, row: Mapping[str, float | None]) -> None:
        now = time.monotonic()
        self._recent.append(now)
        status = "  ".join([*_figures(row), *self._time_left(step)])
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and (now - self._last_line > _SECONDS_BETWEEN_LINES or step == self._steps):
            self._last_line = now
            logger.info(f"step {step}/{self._steps}  {status}")
        shown = "validation_reward" if "validation_reward" in row else "validation_loss"
        if scores := [f"{key} {_loss(value)}" for key, value in row.items() if key.startswith(shown)]:
            logger.info(f"step {step}/{self._steps}  {'  '.join(scores)}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _time_left(self, step: int) -> list[str]:
        if len(self._recent) < 2 or step >= self._steps:
            return []
        pace = (self._recent[-1] - self._recent[0]) / (len(self._recent) - 1)
        minutes, seconds = divmod(round(pace * (self._steps - step)), 60)
        return [f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]


def _figures(row: Mapping[str, float | None]) -> list[str]:
    first = "reward" if "reward" in row else "loss"
    figures = [f"{first} {_loss(row[first])}", f"{row['tokens_per_s']:,.0f} tokens/s"]
    if (mfu := row["mfu"]) is not None:
        figures.append(f"MFU {mfu:.1%}")
    figures.append(f"{(row['memory_allocated'] or 0) / 2**30:.1f} GiB")
    if skipped := row.get("skipped_steps"):
        figures.append(f"{skipped} skipped")
    return figures


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"
