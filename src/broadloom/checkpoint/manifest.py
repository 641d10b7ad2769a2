"""A checkpoint's manifest.json: which file holds which box of which parameter. docs/checkpoints.md has the format."""

import json
import zlib
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from broadloom.checkpoint.files import write_text
from broadloom.config.hub import MANIFEST, MANIFEST_BYTES, is_inside
from broadloom.config.jsonfile import first_problem, read_json
from broadloom.config.schema import LoraConfig, Precision
from broadloom.disk import Checksum
from broadloom.errors import BroadloomError
from broadloom.model.sources.tensorfile import STORED_TYPES
from broadloom.plan.layout.buffers import Box
from broadloom.spec.optimizers import ADAMW

FORMAT_VERSION = 2  # which only a checkpoint that leaves weights out needs
_SEAL = '"crc32": '  # the last key, whose value covers all bytes before it

Index = Annotated[int, Field(ge=0, lt=2**31)]
Content = str  # "weight", "frozen" or a name of the optimizer's state; each rank writes one file of each


class DamageError(BroadloomError):
    """A checkpoint isn't as it was written."""


class StoredParameter(BaseModel):
    shape: tuple[Index, ...]
    frozen: bool
    state: tuple[Content, ...] = ADAMW.state  # what the optimizer keeps of it, unless it is frozen
    carried: str | None = None  # its type, if the model doesn't use it and it is only kept for the export
    borrowed: bool = False  # it is frozen and has no parts, since it is read from the run's base model
    quantized: bool = False  # and then rounded to NF4
    # The rank whose files hold a box, and its top, bottom, left and right. A large job has 100,000s of these.
    parts: list[tuple[Index, Index, Index, Index, Index]]

    @property
    def contents(self) -> tuple[Content, ...]:
        return ("frozen",) if self.frozen else ("weight", *self.state)

    def parts_in(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The stored boxes that overlap `box`, each with its rank."""
        rows, columns = box.rows, box.columns
        for rank, top, bottom, left, right in self.parts if box.size else ():
            if top < rows.stop and bottom > rows.start and left < columns.stop and right > columns.start:
                yield rank, Box(range(top, bottom), range(left, right))

    def is_covered(self) -> bool:
        rows, columns = Box.around(self.shape).shape
        sizes = (
            (bottom - top) * (right - left)
            for _, top, bottom, left, right in self.parts
            if top < bottom <= rows and left < right <= columns
        )
        return sum(sizes) == rows * columns


class RunSettings(BaseModel):
    """What a run was started with."""

    config: dict[str, Any]
    steps: PositiveInt
    precision: Precision
    fingerprints: dict[str, str]  # of what a config key points at, by that key
    lora: LoraConfig | None
    native: bool = True  # its layers
    base: str | None = None  # model.pretrained, as a hub name or a whole path

    @property
    def model(self) -> dict[str, Any]:
        """That section of the config."""
        return self.config.get("model", {})


class Manifest(BaseModel):
    format_version: int = 1
    step: NonNegativeInt
    milestone: bool
    validation_loss: float | None
    extra: dict[str, Any]  # the trainer's own
    setup: RunSettings
    files: dict[str, Checksum]
    parameters: dict[str, StoredParameter]

    def fault(self) -> str | None:
        """What a checksum can't rule out in a stranger's manifest."""
        if not all(is_inside(name) and "/" not in name for name in self.files):
            return "names a file outside its folder"
        used: set[tuple[Content, int]] = set()
        for name, parameter in self.parameters.items():
            if not (parameter.borrowed or parameter.is_covered()):
                return f"has parts that don't cover {name}"
            if parameter.carried not in (None, *STORED_TYPES):
                return f"gives {name} an unknown type"
            used.update(product(parameter.contents, {part[0] for part in parameter.parts}))
        if not {"config.json", *(file_name(*each) for each in used)} <= set(self.files):
            return "has no checksum for one of its files"
        return None

    @property
    def borrows(self) -> bool:
        return any(parameter.borrowed for parameter in self.parameters.values())

    @property
    def model_files(self) -> list[str]:
        """All but the optimizer's state."""
        state = tuple({f"{content}-" for parameter in self.parameters.values() for content in parameter.state})
        return [name for name in self.files if not name.startswith(state)]

    @property
    def fingerprint(self) -> str:
        """Changes when the model does."""
        base = [self.setup.fingerprints.get("model.pretrained")] if self.borrows else []
        checksums = json.dumps([*(self.files[name] for name in sorted(self.model_files)), *base])
        return f"{zlib.crc32(checksums.encode()):08x}"


def file_name(content: Content, rank: int) -> str:
    return f"{content}-{rank:05d}.safetensors"


def tensor_name(parameter: str, box: Box) -> str:
    return f"{parameter}[{box.rows.start}:{box.rows.stop},{box.columns.start}:{box.columns.stop}]"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    # A line for each key and parameter: it can be read by eye, and no long call keeps the training thread waiting.
    head = manifest.model_dump(mode="json", exclude={"parameters"})
    keys = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    parameters = ",\n".join(
        f"  {json.dumps(n)}: {p.model_dump_json(exclude_defaults=True)}" for n, p in manifest.parameters.items()
    )
    text = f'{{\n{keys}"parameters": {{\n{parameters}\n}},\n'
    write_text(folder / MANIFEST, f"{text}{_SEAL}{zlib.crc32(text.encode())}\n}}\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise DamageError(f"{path} is missing.")
    path.open("rb").close()  # a file that we may not read isn't damaged, so that error isn't caught below
    try:
        body = read_json(path, MANIFEST_BYTES)
    except BroadloomError as error:
        raise DamageError(str(error)) from None
    version = body.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BroadloomError(
            f"{path} has format version {version}, and this Broadloom reads up to {FORMAT_VERSION}. Upgrade Broadloom."
        )
    if body.get("crc32") != zlib.crc32(path.read_bytes().rpartition(_SEAL.encode())[0]):
        raise DamageError(f"{path} doesn't match its checksum.")
    try:
        manifest = Manifest.model_validate(body)
    except ValidationError as errors:
        raise DamageError(f"{path} isn't a manifest: {first_problem(errors)}.") from None
    if fault := manifest.fault():
        raise DamageError(f"{path} {fault}.")
    return manifest
