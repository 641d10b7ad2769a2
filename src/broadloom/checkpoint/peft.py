"""The weights of a peft adapter, checked against the model that they are for."""

from pathlib import Path

import torch
from torch import Tensor

from broadloom.config.adapters import check_agreement, is_low_rank, is_stack, read_adapter
from broadloom.config.hub import ADAPTER_WEIGHTS
from broadloom.errors import BroadloomError, ConfigError
from broadloom.model.sources.tensorfile import TensorFile
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Parameter
from broadloom.spec.units import EXPERTS, Unit, declare_units, parameters_of


class AdapterFile:
    """Its low-rank weights, and the whole ones that take the place of the base model's."""

    def __init__(self, name: str | Path, architecture: Architecture) -> None:
        self.settings = read_adapter(name)
        self._file, self._keys = TensorFile(self.settings.folder / ADAPTER_WEIGHTS), dict(self.settings.keys)
        if architecture.tied:
            self._tie(architecture.tables[0], f"{architecture.head_name}.weight")
        self.shapes = {own: self._file.shapes[key] for own, key in self._keys.items()}
        wanted, stacks = self._shapes_for(architecture, None), [own for own in self.shapes if is_stack(own)]
        if stacks and architecture.has_experts:
            wanted |= self._shapes_for(architecture, (EXPERTS,))
            self.shapes |= {own: wanted[own] for own in stacks if self.shapes[own] == _joined(own, wanted.get(own))}
        for own, shape in self.shapes.items():
            pair = {own.replace(".lora_A.", ".lora_B."), own.replace(".lora_B.", ".lora_A.")}
            if wanted.get(own) != shape or not pair <= self.shapes.keys():
                raise BroadloomError(
                    f"{self._file.path} has {own} of shape {list(shape)}, which doesn't fit this model, or lacks its "
                    "other half. Check that the base model is the one that the adapter was trained on."
                )

    def read(self, name: str, box: Box) -> Tensor:
        key, shape = self._keys[name], self.shapes[name]
        if len(shape) < 3:
            return self._file.read(key, box)
        joined = self._file.read(key, Box.around(self._file.shapes[key]))
        stack = joined if ".lora_A." in name else joined.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
        return box.of(stack.reshape(shape[0], -1))

    def _shapes_for(self, architecture: Architecture, targets: tuple[str, ...] | None) -> dict[str, tuple[int, ...]]:
        lora = self.settings.lora.model_copy(update={"targets": targets, "layers": None})
        return {parameter.name: parameter.shape for parameter in parameters_of(declare_units(architecture, lora))}

    def _tie(self, embedding: str, head: str) -> None:
        """peft trains a copy of each of the modules_to_save, which parts a tied pair unless it is told not to."""
        if not (keys := [self._keys.pop(name) for name in (embedding, head) if name in self._keys]):
            return
        first, last = (self._file.read(key, Box.around(self._file.shapes[key])) for key in (keys[0], keys[-1]))
        if not torch.equal(first, last) or (len(keys) == 1 and self.settings.unties):
            raise BroadloomError(
                f"{self.settings.folder}: its modules_to_save part the embedding from the head, which this model ties. "
                "Merge the adapter with peft's merge_and_unload, and use the model that this gives."
            )
        self._keys[embedding] = keys[0]


def _joined(name: str, stack: tuple[int, ...] | None) -> tuple[int, int] | None:
    """The shape of a stack in peft, which joins the experts along the rank."""
    if stack is None:
        return None
    experts, rows, columns = stack
    return (experts * rows, columns) if ".lora_A." in name else (rows, experts * columns)


class ContinuedAdapter:
    """The start of a run with `model.adapter`. It trains just what the adapter holds."""

    def __init__(self, name: str, units: tuple[Unit, ...], architecture: Architecture, base: WeightSource) -> None:
        self._file, self._base, lora = AdapterFile(name, architecture), base, units[0].lora
        assert lora is not None
        check_agreement(self._file.settings, lora)
        held, used = self._file.shapes.keys(), {parameter.name: parameter for parameter in parameters_of(units)}
        for own in sorted(held):
            if own not in used or not (is_low_rank(own) or own in architecture.tables):
                problem = f"{name} holds {own}, which this run wouldn't train."
                raise ConfigError("model.adapter", f"{problem} To merge it, give the adapter as model.pretrained.")
        for own in (own for own, parameter in used.items() if not parameter.frozen and own not in held):
            remedy = (
                "To merge it, give the adapter as model.pretrained" if is_low_rank(own) else "Add it to model.freeze"
            )
            raise ConfigError("model.adapter", f"{name} has no {own}, which this run would train. {remedy}.")

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        is_own = parameter.name in self._file.shapes
        return self._file.read(parameter.name, box) if is_own else self._base.read(parameter, box)
