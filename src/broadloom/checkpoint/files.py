"""Writing files so that they outlive a crash."""

import json
import math
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.disk import Checksum, replacing, sync
from broadloom.model.sources.tensorfile import STORED_TYPES

_CHUNK = 1 << 24
TYPE_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}


class Planned(NamedTuple):
    """A tensor that is about to be written."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_safetensors(path: Path, planned: Sequence[Planned], values: Iterable[Tensor]) -> Checksum:
    """`values` are the planned tensors in order, whole or in runs of rows.

    The library's own writer needs all tensors at once and gives no checksum. This one holds a chunk at a time, and
    leaves the interpreter lock to the training thread while it works.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in planned:
        start, end = end, end + tensor.size
        header[tensor.name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _write(path, chain([struct.pack("<Q", len(text)), text], _bytes_of(values)))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        _write(partial, [content])


def unused_name(path: Path) -> Path:
    """The path, with a number before its suffix if it is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not each.exists())


def publish(partial: Path, folder: Path) -> None:
    """Give a finished folder its name. Its files must have been synced."""
    sync(partial)
    partial.rename(folder)
    sync(folder.parent)


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> Checksum:
    size = crc = 0
    try:
        with path.open("wb") as file:
            for chunk in chunks:
                size, crc = size + file.write(chunk), zlib.crc32(chunk, crc)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # a failed write doesn't name its file
    return Checksum(size, crc)


def _bytes_of(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    for tensor in tensors:
        for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(_CHUNK):
            yield chunk.cpu().numpy().data
