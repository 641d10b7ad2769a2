"""Read the logs of a run, which may still be writing them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from broadloom.errors import BroadloomError

METRICS_FILE = "metrics.jsonl"
STARTS_FILE = "starts.jsonl"
STARTS_VERSION = 1


@dataclass(frozen=True)
class Start:
    """One start of a run, from the beginning or from a checkpoint."""

    time: float  # seconds since 1970
    step: int  # steps that were already done
    steps: int  # steps that were planned
    ranks: int
    device: str
    memory_bytes: int
    model: dict[str, Any]  # as in a config.json
    choices: dict[str, int | str]  # the settings under `training` that a config may leave open
    outline: dict[str, Any] | None = None  # the model's spec, if it isn't native
    version: int = STARTS_VERSION


def read_starts(folder: Path) -> list[Start]:
    path = folder / STARTS_FILE
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    adapter = TypeAdapter(Start)
    starts = []
    for line in lines:
        try:
            starts.append(adapter.validate_json(line))
        except ValidationError:
            continue  # a line that a crash damaged costs one marker in a plot, and must not stop a resume
    if any(start.version > STARTS_VERSION for start in starts):
        raise BroadloomError(f"{path} was written by a newer Broadloom. Upgrade to read it.")
    return starts
