"""Read the logs of a run, which may still be writing them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from broadloom.errors import BroadloomError

METRICS_FILE = "metrics.jsonl"
ROLLOUTS_FILE = "rollouts.jsonl"
SAMPLES_FILE = "samples.jsonl"
LOADS_FILE = "experts.jsonl"
STARTS_FILE = "starts.jsonl"
STARTS_VERSION = 1

Line = TypeVar("Line")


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


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, str]]  # a text, or messages
    text: str
    finish: str
    reward: float | None = None


@dataclass(frozen=True)
class Answers:
    """What the model wrote at one validation, or some of what it sampled in one step."""

    step: int
    samples: list[Answer]


@dataclass(frozen=True)
class Loads:
    """The tokens that each expert got in one step."""

    step: int
    layers: dict[int, list[int]]


def read_starts(folder: Path) -> list[Start]:
    starts = _read_lines(path := folder / STARTS_FILE, Start)
    if any(start.version > STARTS_VERSION for start in starts):
        raise BroadloomError(f"{path} was written by a newer Broadloom. Upgrade to read it.")
    return starts


def read_samples(folder: Path, name: str = SAMPLES_FILE) -> list[Answers]:
    return _read_lines(folder / name, Answers)


def read_loads(folder: Path) -> list[Loads]:
    return _read_lines(folder / LOADS_FILE, Loads)


def _read_lines(path: Path, kind: type[Line]) -> list[Line]:
    adapter, lines = TypeAdapter(kind), []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        try:
            lines.append(adapter.validate_json(line))
        except ValidationError:
            continue  # a line that a crash damaged costs one entry in the report, and must not stop a resume
    return lines
