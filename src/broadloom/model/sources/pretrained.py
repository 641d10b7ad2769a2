"""Weights from files, read a box at a time."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from broadloom.config.hub import WEIGHTS, weight_files
from broadloom.config.jsonfile import read_json
from broadloom.errors import BroadloomError
from broadloom.model.sources.conversion import Converted, Reader, Shapes
from broadloom.model.sources.tensorfile import TensorFile
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Parameter
from broadloom.spec.units import declare_units, parameters_of

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096
_DERIVED = re.compile(r"(rotary_emb\.inv_freq|\.(attn|attention)\.(masked_)?bias)$")  # old files hold these constants


class StoredWeights(Protocol):
    """Named weights as they lie in a folder, whatever model is made of them."""

    @property
    def folder(self) -> Path: ...

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, box: Box) -> Tensor: ...

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        """The tensors that these leave over, by the names that an export would give them."""


def whole(stored: StoredWeights, name: str) -> Tensor:
    return stored.read(name, Box.around(stored.shapes[name])).reshape(stored.shapes[name])


class SafetensorsFolder:
    """A Hugging Face model's weights, in one file or in shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = weight_files(folder)
        if not index and not (folder / WEIGHTS).exists():
            raise BroadloomError(
                f"{folder} has no {WEIGHTS}. Weights in .bin or .pt files can run code, so they are never read: "
                "if you trust them, load them in transformers and write them again with save_pretrained."
            )
        files = {name: TensorFile(folder / name) for name in sorted(set(index.values())) or [WEIGHTS]}
        self._homes = {
            weight: file for name, file in files.items() for weight in file.shapes if index.get(weight, name) == name
        }
        self.shapes = {weight: file.shapes[weight] for weight, file in self._homes.items()}

    def read(self, name: str, box: Box) -> Tensor:
        return self._homes[name].read(name, box)

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        return {name: partial(whole, self, name) for name in self.shapes if name not in used}


class ConvertedWeights:
    """Stored weights under other names and shapes: the files' as the modules have them, or the other way round."""

    def __init__(self, stored: StoredWeights, convert: Callable[[Shapes, Reader], Converted]) -> None:
        self._stored, self._converted = stored, convert(stored.shapes, partial(whole, stored))
        self.folder, self.shapes, self.origin = stored.folder, self._converted.shapes, self._converted.origin

    def read(self, name: str, box: Box) -> Tensor:
        if origin := self.origin(name):
            return self._stored.read(origin, box)
        return box.of(self._converted.read(name).reshape(Box.around(self.shapes[name]).shape))

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        return self._stored.others({source for name in used for source in self._converted.sources(name)})


class PretrainedWeights:
    """Stored weights as the start of a model. Their names and shapes are checked before anything is read.

    Adapters come from `fallback`. Rows added to the vocabulary start at the mean of the stored ones, which leaves the
    model's predictions nearly as they were (Hewitt, "Initializing New Word Embeddings for Pretrained Language Models").
    """

    def __init__(self, stored: StoredWeights, architecture: Architecture, fallback: WeightSource | None = None) -> None:
        self._stored = stored
        self._fallback = fallback
        self._tied, self._name_in_files = architecture.tied, architecture.name_in_files
        self._means: dict[str, Tensor] = {}
        self._embedding, self._head = architecture.tables[0], f"{architecture.head_name}.weight"
        parameters = parameters_of(declare_units(architecture))
        self._names = {parameter.name: self._locate(parameter) for parameter in parameters}
        self.unused = self._sort_unused()

    def carried(self) -> dict[str, Tensor]:
        """What the model doesn't use but its export must have, such as a vision tower or extra prediction heads."""
        return {name: read() for name, read in self.unused.items()}

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        if parameter.name not in self._names and self._fallback is not None:
            return self._fallback.read(parameter, box)
        name = self._names[parameter.name]
        kept = range(box.rows.start, min(box.rows.stop, len(Box.around(self._stored.shapes[name]).rows)))
        if box.size and len(kept) == len(box.rows):
            return self._stored.read(name, box)
        values = torch.empty(box.shape)
        if box.size:
            values[:] = self._mean_row(name)[box.columns.start : box.columns.stop]
        if box.size and kept:
            values[: len(kept)] = self._stored.read(name, Box(kept, box.columns))
        return values

    def _locate(self, parameter: Parameter) -> str:
        folder, shapes = self._stored.folder, self._stored.shapes
        name = next((name for name in self._spellings(parameter.name) if name in shapes), None)
        if name is None:
            raise BroadloomError(
                f"{folder} has no weight {parameter.name}, which this architecture needs. "
                "Check that model.architecture and the folder's config.json describe these weights."
            )
        shape, wanted = shapes[name], parameter.shape
        grows = parameter.split == "vocabulary" and shape[1:] == wanted[1:] and 0 < shape[0] < wanted[0]
        if shape != wanted and not grows:
            raise BroadloomError(
                f"{folder}: {name} has shape {list(shape)}, but this architecture needs {list(wanted)}. "
                "Check that model.architecture and the folder's config.json describe these weights."
            )
        if grows:
            logger.info("%s grows from %d to %d rows. New rows start at the mean.", parameter.name, shape[0], wanted[0])
        if parameter.role != "buffer" and len(shape) <= 2:
            kind = self._stored.read(name, Box(range(1), range(1))).dtype
            if not kind.is_floating_point:
                raise BroadloomError(f"{folder}: {name} is {kind}. Use the model's unquantised weights.")
        return name

    def _spellings(self, name: str) -> list[str]:
        # A tied weight is stored under either of its names, and a model saved without its head has no prefix.
        pair = [self._embedding, self._head]
        names = [name, *pair] if name in pair and self._stored_tied() else [name]
        return [
            spelling for each in names for spelling in (each, self._name_in_files(each), each.removeprefix("model."))
        ]

    def _stored_tied(self) -> bool:
        config = read_json(self._stored.folder / "config.json")
        return bool(config.get("tie_word_embeddings", self._tied))

    def _sort_unused(self) -> dict[str, Callable[[], Tensor]]:
        stored, used = self._stored, set(self._names.values())
        head = {self._head, self._name_in_files(self._head)} & stored.shapes.keys() if self._tied else set()
        if head - used and self._is_embedding(min(head)):
            used |= head
        elif head - used and self._stored_tied():
            raise BroadloomError(
                f"{stored.folder} has a head of its own, {self._head}, though its config.json sets "
                "tie_word_embeddings. Set that to false there, or under model.architecture."
            )
        unused = [name for name in stored.others(used) if not _DERIVED.search(name)]
        cut = _cut_layers(unused, stored.others(()))
        carried = {
            name: read for name, read in stored.others(used | head).items() if name in unused and name not in cut
        }
        if unused:
            fate = "The export keeps them as they are." if len(carried) == len(unused) else ""
            names, count = ", ".join(sorted(unused)[:3]), len(unused)
            logger.warning(
                f"This architecture leaves {count} weights of {stored.folder} unused, such as {names}. {fate}"
            )
        return carried

    def _is_embedding(self, head: str) -> bool:
        embedding, shapes = self._names[self._embedding], self._stored.shapes
        if shapes[embedding] != shapes[head]:
            return False
        sample = Box(range(min(shapes[embedding][0], 256)), range(shapes[embedding][1]))
        return torch.equal(self._stored.read(embedding, sample).float(), self._stored.read(head, sample).float())

    def _mean_row(self, name: str) -> Tensor:
        # Always over the full width, so that every layout rounds alike.
        if name not in self._means:
            rows, columns = map(range, self._stored.shapes[name])
            boxes = (Box(rows[start : start + _ROWS_AT_ONCE], columns) for start in rows[::_ROWS_AT_ONCE])
            sums = [self._stored.read(name, box).sum(0, dtype=torch.float64) for box in boxes]
            self._means[name] = (torch.stack(sums).sum(0) / len(rows)).float()
        return self._means[name]


def _cut_layers(unused: Collection[str], stored: Collection[str]) -> set[str]:
    """The tensors of layers that are like used ones, which a smaller model.architecture has cut off."""
    layers: defaultdict[str, set[str]] = defaultdict(set)
    for name in stored:
        if layer := re.match(r".*?\.\d+\.", name):
            layers[layer[0]].add(name)

    def pattern(names: set[str]) -> frozenset[str]:
        return frozenset(re.sub(r"\.\d+\.", ".", name, count=1) for name in names)

    used = {pattern(names) for names in layers.values() if not names.issubset(unused)}
    return {name for names in layers.values() if names.issubset(unused) and pattern(names) in used for name in names}
