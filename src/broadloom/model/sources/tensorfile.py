"""Boxes out of a safetensors file of any size.

The library checks the file, but doesn't read it: for torch it maps the whole file as writable memory, which the kernel
refuses if the file is larger than the machine's.
"""

import json
import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from broadloom.errors import BroadloomError
from broadloom.plan.layout.buffers import Box

STORED_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
STORED_TYPES |= {"I64": torch.int64, "I32": torch.int32, "U8": torch.uint8, "BOOL": torch.bool}


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise BroadloomError(f"{path} is missing. Fetch or copy the model again.")
        with path.open("rb") as file:
            try:
                safe_open(path, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise BroadloomError(
                    f"{path} isn't a whole safetensors file ({error}). Fetch it again; in a clone, run `git lfs pull`."
                ) from None
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()
        self._entries.pop("__metadata__", None)
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}

    def read(self, name: str, box: Box) -> Tensor:
        """Only the box's rows are read."""
        entry = self._entries[name]
        if entry["dtype"] not in STORED_TYPES:
            raise BroadloomError(f"{self.path}: {name} is {entry['dtype']}. Use the model's unquantised weights.")
        rows = torch.empty(len(box.rows), math.prod(entry["shape"][1:]), dtype=STORED_TYPES[entry["dtype"]])
        try:
            with self.path.open("rb") as file:
                file.seek(self._start + entry["data_offsets"][0] + box.rows.start * rows.shape[1] * rows.itemsize)
                found = file.readinto(rows.view(torch.uint8).numpy().data)
        except FileNotFoundError:
            found = 0
        if found != rows.nbytes:
            raise BroadloomError(f"{self.path} went away as it was read, as a pruned checkpoint does. Try again.")
        return rows[:, box.columns.start : box.columns.stop]
