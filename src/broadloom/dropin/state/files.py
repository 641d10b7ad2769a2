"""Read a rank's own elements out of safetensors files of whole weights."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from broadloom.config.hub import weight_files
from broadloom.dropin.buffers import Entry
from broadloom.errors import BroadloomError, suggestion
from broadloom.model.sources.conversion import Conversion

logger = logging.getLogger(__name__)

_COMPARED = 2**16  # elements of a tied weight that is stored twice


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise BroadloomError(f"{path} can't be read as safetensors: {error}. Save or download it again.") from error


class WeightFiles:
    """A safetensors file, or a folder of them, that holds all of a model's tensors."""

    def __init__(self, path: Path, conversion: Conversion) -> None:
        self._homes: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for home in _list_files(path):
            with open_tensors(home) as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    if self._homes.setdefault(key, home) != home:
                        raise BroadloomError(f"{key} is in {self._homes[key]} and in {home}. Remove the stale file.")
                    shapes[key] = tuple(file.get_slice(key).get_shape())
        self._tensors = conversion.load(shapes, self._read)
        self._check(conversion, path)

    @torch.no_grad()
    def load(self, model: nn.Module, entries: list[Entry]) -> None:
        """The names are the state dict's, which a wrapper may have changed from the parameters' own."""
        left = {id(entry.parameter): entry for entry in entries}
        for name, tensor in model.state_dict(keep_vars=True).items():
            entry = left.pop(id(tensor), None)
            if name not in self._tensors.shapes:  # never saved, or no tensor
                continue
            if entry is not None:  # an empty shard is written too, so that all ranks see a change
                tensor.copy_(self._elements(name, entry.own).view(entry.shard_shape))
            elif not isinstance(tensor, nn.Parameter):
                tensor.copy_(self._tensors.read(name))
        if left:
            name = min(entry.name for entry in left.values())
            raise BroadloomError(f"{name} isn't in the model's state dict, so no file can give it a value.")

    def _check(self, conversion: Conversion, path: Path) -> None:
        found, unused = self._tensors.shapes, self._tensors.unused
        for name, shape in conversion.shapes.items():
            if name not in found and name in conversion.never_saved:
                continue
            if name not in found:
                raise BroadloomError(f"{path} has no {name}.{suggestion(name, unused)} Is it another model's?")
            if found[name] != shape:
                raise BroadloomError(f"{name} is {list(found[name])} in {path}, but {list(shape)} in the model.")
            first, start = conversion.tied[name][0], range(min(math.prod(shape), _COMPARED))
            if first != name and not torch.equal(self._elements(first, start), self._elements(name, start)):
                raise BroadloomError(
                    f"{first} and {name} differ in {path}, but are tied in the model. "
                    "Build the model with tie_word_embeddings=False."
                )
        if unused:
            logger.warning(f"The model has no place for {len(unused)} tensors of {path}, such as {min(unused)}.")

    def _read(self, key: str) -> Tensor:
        with open_tensors(self._homes[key]) as file:
            return file.get_tensor(key)

    def _elements(self, name: str, span: range) -> Tensor:
        """Of a tensor that is stored as the model has it, only the rows that hold them are read."""
        key, shape = self._tensors.origin(name), self._tensors.shapes[name]
        if not span:
            return torch.empty(0)
        if key is None or not shape:
            return self._tensors.read(name).reshape(-1)[span.start : span.stop]
        width = math.prod(shape[1:])
        first, skipped = divmod(span.start, width)
        with open_tensors(self._homes[key]) as file:
            return file.get_slice(key)[first : -(-span.stop // width)].reshape(-1)[skipped : skipped + len(span)]


def _list_files(path: Path) -> list[Path]:
    """Where there is an index, other files beside it may be the same weights in another tool's format."""
    if listed := weight_files(path):
        return sorted({path / name for name in listed.values()})
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files or not files[0].is_file():
        raise BroadloomError(f"There are no weights at {path}. Give a .safetensors file, or a folder with some.")
    return files
