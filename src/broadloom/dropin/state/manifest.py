"""The JSON file that describes a sharded save, and the nested values in it."""

import json
import re
import zlib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, StringConstraints, ValidationError
from torch import Tensor

from broadloom.config.jsonfile import first_problem, read_json
from broadloom.disk import Checksum
from broadloom.errors import BroadloomError

FILE_NAME = "shards.json"
FORMAT_VERSION = 1


class SavedParameter(BaseModel):
    shape: list[NonNegativeInt]
    offset: NonNegativeInt
    shard_size: NonNegativeInt
    sharded: list[str]  # "weight", and the optimizer's state that has a value for each element


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    save: Annotated[str, StringConstraints(pattern="^[0-9a-f]{16}$")]  # tells these files from an earlier save's
    shards: PositiveInt
    parameters: dict[str, SavedParameter]
    rest: Any  # packed; its tensors are in shard 0's file
    checksums: list[Checksum] | None = None  # of each shard's file; the first release wrote none

    def text(self) -> str:
        content = self.model_dump(mode="json")
        return json.dumps(content | {"crc32": _crc32(content)})

    def file(self, folder: Path, shard: int) -> Path:
        return folder / f"shard-{shard:05}-{self.save}.safetensors"

    def stale_files(self, folder: Path) -> list[Path]:
        ours = (path for path in folder.iterdir() if re.fullmatch(r"shard-\d+-[0-9a-f]{16}\.safetensors", path.name))
        return [path for path in ours if not path.stem.endswith(self.save)]


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.exists():
        raise BroadloomError(f"{folder} has no {FILE_NAME}, so save_sharded() never finished there.")
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise BroadloomError(f"{path} has format {version}, and this Broadloom reads {FORMAT_VERSION}. Upgrade it.")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise BroadloomError(f"{path} is damaged at {first_problem(error)}.") from None
    if content.keys() & {"checksums", "crc32"} and content.pop("crc32", None) != _crc32(content):
        raise BroadloomError(f"{path} is damaged: it doesn't match its checksum. Load another save, or copy it again.")
    return manifest


def _crc32(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON that keeps tuples, infinities and keys that aren't strings. Tensors are moved into `tensors`."""
    if isinstance(value, Tensor):
        key = f"tensor/{len(tensors)}"
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": key}
    if isinstance(value, dict):
        return {"dict": [[pack(key, tensors), pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [pack(item, tensors) for item in value]}
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if value is None or isinstance(value, int | str):
        return value
    raise BroadloomError(f"A {type(value).__name__} can't be saved. Use tensors, numbers, strings, lists and dicts.")


def unpack(value: Any, file: Any) -> Any:
    match value:
        case {"tensor": str(key)}:
            return file.get_tensor(key).clone()
        case {"dict": list(pairs)}:
            return {unpack(key, file): unpack(item, file) for key, item in pairs}
        case {"list": list(items)}:
            return [unpack(item, file) for item in items]
        case {"tuple": list(items)}:
            return tuple(unpack(item, file) for item in items)
        case {"float": str(text)}:
            return float(text)
    return value
