"""Fill the page's template. Jinja escapes all of the users' text, and the page's policy forbids any request."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from broadloom.config.document import read_yaml, write_yaml
from broadloom.disk import replacing
from broadloom.errors import BroadloomError
from broadloom.report.curves import Column, read_metrics, thin
from broadloom.report.experts import LoadMaps, draw_loads
from broadloom.report.history import (
    METRICS_FILE,
    ROLLOUTS_FILE,
    SAMPLES_FILE,
    Answer,
    Start,
    read_loads,
    read_samples,
    read_starts,
)
from broadloom.report.pictures import Pictures, draw_pictures

MAX_SAMPLED_STEPS = 20  # whose samples are shown


@dataclass(frozen=True)
class _Run:
    name: str
    metrics: dict[str, Column]
    starts: list[Start]
    settings: Any  # the resolved config, as plain values
    pictures: Pictures
    samples: dict[str, list[tuple[int, Answer]]]  # by prompt, each with its step; rollouts come last
    loads: LoadMaps | None

    def values(self, key: str) -> Column:
        column = self.metrics.get(key, np.empty(0))
        return column[np.isfinite(column)]


def write_report(folders: Sequence[Path], output: Path | None = None) -> Path:
    """Write the page, by default into the first run's folder, and return its path."""
    runs = [_read_run(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]
    output = output or folders[0]
    if output.is_dir():
        output /= "report.html"
    elif output.suffix.lower() not in (".html", ".htm"):
        raise BroadloomError(f"{output}: give a folder that exists, or a name that ends in .html.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as partial:
        partial.write_text(_render(runs), encoding="utf-8", errors="replace")
    return output


def _names(folders: Sequence[Path]) -> list[str]:
    names = [folder.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [str(folder) for folder in folders]


def _read_run(folder: Path, name: str) -> _Run:
    metrics, config = folder / METRICS_FILE, folder / "config.yaml"
    if not metrics.is_file():
        raise BroadloomError(f"{folder} has no {METRICS_FILE}. Give the `output` folder of a run that has started.")
    starts = read_starts(folder)
    settings = read_yaml(config).value if config.is_file() else None
    pictures, loads = draw_pictures(folder, settings, starts), draw_loads(read_loads(folder))
    return _Run(name, read_metrics(metrics), starts, settings, pictures, _samples(folder), loads)


def _samples(folder: Path) -> dict[str, list[tuple[int, Answer]]]:
    """The latest first. A long run shows evenly spaced steps, its first and last among them."""
    samples = defaultdict(list)
    for name in (SAMPLES_FILE, ROLLOUTS_FILE):
        steps = read_samples(folder, name)[::-1]
        for index in np.linspace(0, len(steps) - 1, min(len(steps), MAX_SAMPLED_STEPS)).round().astype(int):
            for answer in steps[index].samples:
                prompt = answer.prompt
                title = prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {m['content']}" for m in prompt)
                samples[title].append((steps[index].step, answer))
    return samples


def _render(runs: list[_Run]) -> str:
    assets = {name: (files(__package__) / "assets" / name).read_text("utf-8") for name in _ASSETS}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"yaml": write_yaml, "moment": _moment}
    return environment.from_string(assets["page.html"]).render(
        runs=runs,
        summaries=[_summary(run) for run in runs],
        differences=_differences(runs),
        curves=[_curves(run) for run in runs],
        written=datetime.now(UTC).timestamp(),
        style=assets["page.css"],
        script=assets["charts.js"],
        script_hash=base64.b64encode(hashlib.sha256(assets["charts.js"].encode()).digest()).decode(),
    )


_ASSETS = ("page.html", "page.css", "charts.js")


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _curves(run: _Run) -> dict[str, Any]:
    steps = run.metrics["step"]
    tokens = np.nancumsum(run.metrics.get("target_tokens", np.zeros_like(steps)))
    curves = {key: thin(steps, tokens, column) for key, column in run.metrics.items() if key != "step"}
    restarts = [start.step for start in run.starts[1:]] if len(steps) else []
    return {
        "name": run.name,
        "curves": {key: curve for key, curve in curves.items() if curve},
        "restarts": [{"step": step, "tokens": np.nan_to_num(np.interp(step, steps, tokens))} for step in restarts],
    }


def _summary(run: _Run) -> dict[str, str]:
    def figure(key: str, reduce: Any, form: str, unit: float = 1) -> str:
        values = run.values(key)
        return form.format(reduce(values) / unit) if len(values) else "\N{EN DASH}"

    planned = f" of {run.starts[-1].steps:,}" if run.starts else ""
    return {
        "Steps": f"{run.values('step').max(initial=0):,.0f}{planned}",
        "Last loss": figure("loss", lambda values: values[-1], "{:.4f}"),
        "Best validation": figure("validation_loss", np.min, "{:.4f}"),
        "Target tokens": figure("target_tokens", np.sum, "{:,.0f}"),
        "Median tokens/s": figure("tokens_per_s", np.median, "{:,.0f}"),
        "Median MFU": figure("mfu", np.median, "{:.1%}"),
        "Peak memory": figure("memory_allocated", np.max, "{:.1f} GiB", 2**30),
        "Restarts": str(len(run.starts[1:])),
        "Skipped": f"{run.values('skipped_steps').max(initial=0):,.0f}",
    }


def _differences(runs: list[_Run]) -> dict[str, list[str]]:
    """The settings on which the runs disagree."""
    settings = [_flattened(run.settings or {}) for run in runs]
    keys = dict.fromkeys(key for flat in settings for key in flat if key != "output")
    rows = {key: [flat.get(key, "\N{EN DASH}") for flat in settings] for key in keys}
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _flattened(value: Any, key: str = "") -> dict[str, str]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {} if value is None else {key: str(value)}
    inner = (_flattened(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
    return {name: text for flat in inner for name, text in flat.items()}
