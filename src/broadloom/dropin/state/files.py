"""Read a rank's own elements out of safetensors files of whole weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from broadloom.dropin.buffers import Entry
from broadloom.errors import BroadloomError, suggestion

logger = logging.getLogger(__name__)


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise BroadloomError(f"{path} can't be read as safetensors: {error}. Save or download it again.") from error


class WeightFiles:
    """A safetensors file, or a folder of them, matched with a model that isn't sharded yet."""

    def __init__(self, path: Path, model: nn.Module) -> None:
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        if not files or not files[0].is_file():
            raise BroadloomError(f"There are no weights at {path}. Give a .safetensors file, or a folder with some.")
        self._homes: dict[str, Path] = {}
        shapes: dict[str, list[int]] = {}
        for home in files:
            with open_tensors(home) as file:
                for key in file.keys():  # noqa: SIM118 (it is no dict)
                    if self._homes.setdefault(key, home) != home:
                        raise BroadloomError(f"{key} is in {self._homes[key]} and in {home}. Remove the stale file.")
                    shapes[key] = file.get_slice(key).get_shape()
        self._keys = _match(model, shapes, path)

    @torch.no_grad()
    def load(self, model: nn.Module, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.own:
                entry.parameter.copy_(self._own_elements(entry).view(entry.shard_shape))
        for name, buffer in model.named_buffers():
            if key := self._keys.get(name):
                with open_tensors(self._homes[key]) as file:
                    buffer.copy_(file.get_tensor(key))

    def _own_elements(self, entry: Entry) -> Tensor:
        key, width = self._keys[entry.name], entry.shape[1:].numel()
        first, skipped = divmod(entry.own.start, width)
        with open_tensors(self._homes[key]) as file:
            rows = file.get_slice(key)[first : -(-entry.own.stop // width)] if entry.shape else file.get_tensor(key)
            return rows.reshape(-1)[skipped : skipped + len(entry.own)]


def _match(model: nn.Module, shapes: dict[str, list[int]], path: Path) -> dict[str, str]:
    """The key in the files for each name. A tied weight needs only one of its names there."""
    names: dict[Tensor, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            names.setdefault(value, []).append(name)
    # transformers saves some models without the name of their body, such as "transformer.".
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    keys: dict[str, str] = {}
    unused = set(shapes)
    for tensor, aliases in names.items():
        found = [key for name in aliases for key in (name, name.removeprefix(prefix)) if key in shapes]
        if not found:
            raise BroadloomError(f"{path} has no {aliases[0]}.{suggestion(aliases[0], shapes)} Is it another model's?")
        if shapes[found[0]] != list(tensor.shape):
            raise BroadloomError(f"{found[0]} is {shapes[found[0]]} in {path}, but {list(tensor.shape)} in the model.")
        keys |= dict.fromkeys(aliases, found[0])
        unused -= set(found)
    if unused:
        logger.warning(f"The model has no place for {len(unused)} tensors of {path}, such as {min(unused)}.")
    return keys
