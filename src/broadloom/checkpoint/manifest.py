"""A checkpoint's manifest.json: which file holds which box of which parameter. docs/checkpoints.md has the format."""

import json
import math
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError, model_validator

from broadloom.checkpoint.files import Checksum, write_text
from broadloom.config.hub import MANIFEST, is_inside
from broadloom.config.jsonfile import read_json
from broadloom.config.schema import LoraConfig, Precision
from broadloom.engine.pieces import Quantity
from broadloom.errors import BroadloomError
from broadloom.plan.layout import Box

FORMAT_VERSION = 1
MOMENTS: tuple[Quantity, ...] = ("exp_avg", "exp_avg_sq")

Content = Quantity | Literal["frozen"]  # each rank writes one file of each


class DamageError(BroadloomError):
    """A checkpoint isn't as it was written."""


class Part(NamedTuple):
    """A box of a parameter, and the rank whose files hold it."""

    rank: NonNegativeInt
    first_row: NonNegativeInt
    end_row: PositiveInt
    first_column: NonNegativeInt
    end_column: PositiveInt

    @classmethod
    def of(cls, rank: int, box: Box) -> "Part":
        return cls(rank, box.rows.start, box.rows.stop, box.columns.start, box.columns.stop)

    @property
    def box(self) -> Box:
        return Box(range(self.first_row, self.end_row), range(self.first_column, self.end_column))


class StoredParameter(BaseModel):
    shape: tuple[PositiveInt] | tuple[PositiveInt, PositiveInt]
    frozen: bool
    parts: list[Part]

    @property
    def contents(self) -> tuple[Content, ...]:
        return ("frozen",) if self.frozen else ("weight", *MOMENTS)

    @model_validator(mode="after")
    def _check_cover(self) -> Self:
        rows, columns = self.shape[0], math.prod(self.shape[1:])
        inside = all(part.end_row <= rows and part.end_column <= columns for part in self.parts)
        if not inside or sum(part.box.size for part in self.parts) != rows * columns:
            raise ValueError("its parts don't cover it")
        return self


class Setup(BaseModel):
    """What a run was started with."""

    config: dict[str, Any]
    steps: PositiveInt
    precision: Precision
    fingerprints: dict[str, str]  # of what a config key points at, by that key
    lora: LoraConfig | None


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: NonNegativeInt
    milestone: bool
    validation_loss: float | None
    extra: dict[str, Any]  # the trainer's own
    setup: Setup
    files: dict[str, Checksum]
    parameters: dict[str, StoredParameter]

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if not all(is_inside(name) and "/" not in name for name in self.files):
            raise ValueError("it names a file outside its folder")
        used = {(kind, part.rank) for p in self.parameters.values() for kind in p.contents for part in p.parts}
        if not {"config.json", *(file_name(*each) for each in used)} <= set(self.files):
            raise ValueError("it has no checksum for one of its files")
        return self

    @property
    def model_files(self) -> list[str]:
        """All but the optimizer's moments."""
        return [name for name in self.files if not name.startswith(MOMENTS)]

    @property
    def fingerprint(self) -> str:
        """Changes when the model does."""
        return f"{_crc([self.files[name] for name in sorted(self.model_files)]):08x}"


def file_name(content: Content, rank: int) -> str:
    return f"{content}-{rank:05d}.safetensors"


def tensor_name(parameter: str, box: Box) -> str:
    return f"{parameter}[{box.rows.start}:{box.rows.stop},{box.columns.start}:{box.columns.stop}]"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    body = manifest.model_dump(mode="json")
    # A line for each key: it can be read by eye, and a thousand ranks don't make a million lines.
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (body | {"crc32": _crc(body)}).items())
    write_text(folder / MANIFEST, "{\n" + ",\n".join(lines) + "\n}\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise DamageError(f"{path} is missing.")
    path.open("rb").close()  # a file that we may not read isn't damaged, so that error isn't caught below
    try:
        body = read_json(path)
    except BroadloomError as error:
        raise DamageError(str(error)) from None
    version = body.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BroadloomError(
            f"{path} has format version {version}, and this Broadloom reads up to {FORMAT_VERSION}. Upgrade Broadloom."
        )
    if body.pop("crc32", None) != _crc(body):
        raise DamageError(f"{path} doesn't match its checksum.")
    try:
        return Manifest.model_validate(body)
    except ValidationError as errors:
        first = errors.errors()[0]
        raise DamageError(f"{path} isn't a manifest: {'.'.join(map(str, first['loc']))} {first['msg']}.") from None


def _crc(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
