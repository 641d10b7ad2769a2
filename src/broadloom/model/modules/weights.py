"""The weights that a transformers model starts from, where they don't come from files."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from broadloom.errors import BroadloomError
from broadloom.model.hashing import key_of
from broadloom.model.modules.architecture import Modules
from broadloom.model.modules.skeleton import stored_tensors, with_tensors
from broadloom.model.sources.initial import InitialWeights
from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import Parameter


class ModuleWeights:
    """The user's own model's, or else those that its family's initialiser makes, one layer at a time."""

    def __init__(self, modules: Modules, seed: int, used: Iterable[str]) -> None:
        self._modules, self._seed, self._used = modules, seed, set(used)
        self._tensors = stored_tensors(modules.model)
        self._made: dict[str, Tensor] = {}

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        if parameter.role == "adapter":
            return InitialWeights(self._seed).read(parameter, box)
        return box.of(self._whole(parameter.name).reshape(parameter.matrix))

    def unused(self) -> dict[str, Tensor]:
        """What the text never passes through, such as a vision tower, by its names in the files."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items() if name not in self._used}
        files = self._modules.conversion().save(shapes, self._whole)
        return {name: files.read(name).cpu().contiguous() for name in files.shapes}

    def _whole(self, name: str) -> Tensor:
        if not self._tensors[name].is_meta:
            return self._tensors[name].detach()
        if name not in self._made:
            self._made = {}
            self._made = self._initialised(self._part_of(name))
        if self._made[name].isnan().any():
            raise BroadloomError(f"transformers gives {name} no initial value. Start from model.pretrained.")
        return self._made[name]

    def _part_of(self, name: str) -> str:
        """Its layer, or nothing for all that lies outside the layers."""
        return next(
            (layer for layer in self._modules.findings.anatomy.layers if f"{name}.".startswith(f"{layer}.")), ""
        )

    def _initialised(self, part: str) -> dict[str, Tensor]:
        def blank(name: str, tensor: Tensor) -> Tensor:
            return (
                torch.full(tensor.shape, torch.nan)
                if tensor.is_meta and self._part_of(name) == part
                else tensor.clone()
            )

        model = with_tensors(self._modules.model, blank)
        for name, module in model.named_modules():
            module._is_hf_initialized = self._part_of(name) not in (part, "")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(key_of(self._seed, part))
            model.initialize_weights()
        return {name: tensor.detach() for name, tensor in stored_tensors(model).items() if not tensor.is_meta}


def fingerprint(model: Any) -> str:
    """Tells two models apart by their modules' kinds, and by the start of each tensor."""
    crc = zlib.crc32(repr([(name, type(module).__name__) for name, module in model.named_modules()]).encode())
    for tensor in stored_tensors(model).values():
        if not tensor.is_meta:
            crc = zlib.crc32(tensor.detach().flatten()[: 2**16].float().cpu().numpy().tobytes(), crc)
    return f"{crc:08x}"
