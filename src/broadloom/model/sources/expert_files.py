"""Experts as their families' files have them: a matrix for each expert, or all in MXFP4. A model has one stack."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.errors import BroadloomError
from broadloom.model.sources.pretrained import StoredWeights, whole
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Parameter
from broadloom.spec.units import declare_units

_FP4 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_BLOCK = 32  # FP4 values that share a power of two, by the OCP's Microscaling specification


class _Part(NamedTuple):
    """A tensor of the files, which is a box of a parameter."""

    name: str
    shape: tuple[int, ...]
    box: Box


def _parts_in_files(architecture: Architecture) -> Iterator[tuple[Parameter, list[_Part]]]:
    for unit in declare_units(architecture):
        for parameter in unit.parameters:
            names = [architecture.name_in_files(unit.prefix + name) for name in parameter.stored_as]
            if parameter.split != "experts" or not names:
                yield parameter, [_Part(name, parameter.shape, Box.whole(parameter)) for name in names]
                continue
            experts, rows, columns = parameter.shape
            shape, size = (rows // len(names), columns), rows // len(names) * columns
            parts = [
                _Part(name.format(expert), shape, Box(range(expert, expert + 1), range(n * size, (n + 1) * size)))
                for expert in range(experts)
                for n, name in enumerate(names)
            ]
            yield parameter, parts


class StackedExperts:
    """A folder's weights as the model has them. Files that already hold a stack are read as they are."""

    def __init__(self, stored: StoredWeights, architecture: Architecture) -> None:
        self._stored, self.folder, self.shapes = stored, stored.folder, dict(stored.shapes)
        self._sources: dict[str, list[str]] = {}
        self._packed: set[str] = set()
        for parameter, parts in _parts_in_files(architecture):
            name, sources = parameter.name, {part.name: part.shape for part in parts}
            if parameter.split == "experts" and f"{name}_blocks" in stored.shapes:
                experts, inputs, outputs = parameter.shape
                scales = experts, outputs, inputs // _BLOCK
                sources = {f"{name}_blocks": (*scales, _BLOCK // 2), f"{name}_scales": scales}
                self._packed.add(name)
            if sources.keys() & stored.shapes.keys():
                self._check(sources)
                self._sources[name], self.shapes[name] = list(sources), parameter.shape

    def read(self, name: str, box: Box) -> Tensor:
        if name not in self._sources:
            return self._stored.read(name, box)
        if len(self.shapes[name]) < 3:
            return self._stored.read(self._sources[name][0], box)
        read = self._unpacked if name in self._packed else self._joined
        return torch.stack([read(name, expert)[box.columns.start : box.columns.stop] for expert in box.rows])

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        return self._stored.others({source for name in used for source in self._sources.get(name, [name])})

    def _joined(self, name: str, expert: int) -> Tensor:
        count = len(self._sources[name]) // self.shapes[name][0]
        matrices = [whole(self._stored, each) for each in self._sources[name][expert * count : (expert + 1) * count]]
        if not all(matrix.is_floating_point() for matrix in matrices):
            raise BroadloomError(f"{self.folder}: {name} is quantised. Use the model's unquantised weights.")
        return torch.cat(matrices).flatten()

    def _unpacked(self, name: str, expert: int) -> Tensor:
        """A byte holds two values, the first in its low bits. The files have [outputs, inputs]."""
        pairs, exponents = (
            self._stored.read(each, Box(range(expert, expert + 1), range(math.prod(self.shapes[each][1:])))).int()
            for each in self._sources[name]
        )
        values = _FP4[torch.stack([pairs & 15, pairs >> 4], dim=2)].view(-1, _BLOCK)
        return values.ldexp_(exponents.view(-1, 1) - 127).view(self.shapes[name][2], -1).T.flatten()

    def _check(self, sources: dict[str, tuple[int, ...]]) -> None:
        for name, shape in sources.items():
            if (found := self._stored.shapes.get(name)) != shape:
                raise BroadloomError(
                    f"{self.folder}: {name} {f'has shape {list(found)}' if found else 'is missing'}, but this "
                    f"architecture needs {list(shape)}. Check that model.architecture and the folder's config.json "
                    "describe these weights."
                )


class SplitExperts:
    """A model's weights as its family's files have them, for an export."""

    def __init__(self, stored: StoredWeights, architecture: Architecture) -> None:
        self._stored, self.folder, self.others, self.shapes = stored, stored.folder, stored.others, dict(stored.shapes)
        self._homes: dict[str, tuple[str, Box]] = {}
        for parameter, parts in _parts_in_files(architecture):
            for part in parts:
                self.shapes.pop(parameter.name, None)
                self.shapes[part.name], self._homes[part.name] = part.shape, (parameter.name, part.box)

    def read(self, name: str, box: Box) -> Tensor:
        if name not in self._homes:
            return self._stored.read(name, box)
        return box.of(self._stored.read(*self._homes[name]).view(self.shapes[name]))
