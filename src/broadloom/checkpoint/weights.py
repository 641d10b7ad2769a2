"""The weights of any MODEL: a hub name, a Hugging Face folder, a peft adapter, a run folder or a checkpoint."""

import math
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from broadloom.checkpoint.manifest import read_manifest
from broadloom.checkpoint.peft import AdapterFile
from broadloom.checkpoint.reading import Checkpoint, find_checkpoint, is_checkpoint
from broadloom.comm.group import ALONE, Group
from broadloom.config.adapters import is_low_rank, read_adapter
from broadloom.config.hub import ADAPTER_WEIGHTS, holds_model, is_adapter_folder, model_folder
from broadloom.config.schema import LoraConfig
from broadloom.disk import checksum
from broadloom.errors import BroadloomError
from broadloom.model.precision import DTYPES
from broadloom.model.sources.initial import InitialWeights
from broadloom.model.sources.layouts import as_in_the_model
from broadloom.model.sources.pretrained import (
    PretrainedWeights,
    SafetensorsFolder,
    StoredWeights,
    whole,
)
from broadloom.model.sources.quantized import BitsAndBytesWeights, read_rounded
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import read_config
from broadloom.spec.parameters import Parameter
from broadloom.spec.quantization import quantized_names
from broadloom.spec.units import ALL, Unit, declare_units, parameters_of

_SAMPLED_ELEMENTS = 2**14  # at each end of a weight


@dataclass(frozen=True)
class StoredModel:
    weights: StoredWeights  # with its adapters apart
    lora: LoraConfig | None
    quantized: frozenset[str]  # the weights whose values are NF4's

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        return self.weights.read(parameter.name, box)


def open_weights(
    name: str | Path, architecture: Architecture, fallback: WeightSource | None = None, host: Group = ALONE
) -> PretrainedWeights:
    """A model's weights, with its adapters merged. New adapters come from `fallback`.

    The ranks of `host` must all call this, and share the work of checking a checkpoint.
    """
    return PretrainedWeights(MergedWeights(open_stored(name, architecture, host), architecture), architecture, fallback)


def open_frozen(name: str | Path, architecture: Architecture) -> tuple[tuple[Unit, ...], WeightSource]:
    """For inference. NF4 weights stay so, with their adapters beside them, and other weights have theirs merged."""
    model = open_stored(name, architecture)
    if model.quantized:
        units = declare_units(architecture, model.lora, ALL, model.quantized)
        adapters = {parameter.name for parameter in parameters_of(units) if parameter.role == "adapter"}
        if adapters == set(filter(is_low_rank, model.weights.shapes)):
            return units, PretrainedWeights(MergedWeights(replace(model, lora=None), architecture), architecture, model)
    return declare_units(architecture, freeze=ALL), PretrainedWeights(MergedWeights(model, architecture), architecture)


def open_stored(name: str | Path, architecture: Architecture, host: Group = ALONE) -> StoredModel:
    if checkpoint := find_checkpoint(Path(name).expanduser(), host):
        return stored_in(checkpoint, architecture)
    folder = model_folder(name, weights=True)
    if is_adapter_folder(folder):
        adapted = _AdaptedWeights(AdapterFile(folder, architecture), architecture, host)
        base = replace(architecture, source=read_config(adapted.folder), outer=None)
        return StoredModel(adapted, adapted.file.settings.lora, quantized_names(base))
    stored: StoredWeights = SafetensorsFolder(folder)
    if any(".quant_state." in weight for weight in stored.shapes):
        stored = BitsAndBytesWeights(stored)
    return StoredModel(as_in_the_model(stored, architecture), None, quantized_names(architecture))


def stored_in(checkpoint: Checkpoint, architecture: Architecture) -> StoredModel:
    quantized = frozenset(name for name, each in checkpoint.manifest.parameters.items() if each.quantized)
    return StoredModel(_CheckpointWeights(checkpoint, architecture), checkpoint.manifest.setup.lora, quantized)


def weights_fingerprint(name: str) -> str:
    """Tells two models apart from a sample of each weight, and stays the same when a model's folder is moved.

    Older checkpoints recorded only the part before the dash, so compare with `startswith`.
    """
    folder = model_folder(name, weights=True)
    if is_checkpoint(folder):
        return read_manifest(folder).fingerprint
    if is_adapter_folder(folder):
        base = weights_fingerprint(read_adapter(folder).require_base())
        return f"{checksum(folder / ADAPTER_WEIGHTS)[1]:08x}-{base}"
    stored, first_rows, samples = SafetensorsFolder(folder), 0, 0
    for weight, shape in sorted(stored.shapes.items()):
        if not (weight.endswith((".weight", ".bias")) and 0 < len(shape) <= 2 and all(shape)):
            continue
        rows, columns = range(shape[0]), range(math.prod(shape[1:]))
        height = max(1, _SAMPLED_ELEMENTS // len(columns))
        top, bottom = (
            stored.read(weight, Box(end, columns)).float().numpy() for end in (rows[:height], rows[-height:])
        )
        samples = zlib.crc32(top.tobytes() + bottom.tobytes(), samples)
        if weight.endswith(".weight") and len(shape) == 2:
            first_rows = zlib.crc32(top[0].tobytes(), first_rows)
    return f"{first_rows:08x}-{samples:08x}"


class MergedWeights:
    """A model's weights, each with its adapter added in fp32."""

    def __init__(self, model: StoredModel, architecture: Architecture) -> None:
        self._stored, self._lora, self.folder = model.weights, model.lora, model.weights.folder
        self.shapes = {name: shape for name, shape in model.weights.shapes.items() if not is_low_rank(name)}
        self._transposed = architecture.transposed

    def read(self, name: str, box: Box) -> Tensor:
        weight, layer, lora = self._stored.read(name, box), name.removesuffix(".weight"), self._lora
        if not lora or f"{layer}.lora_A.weight" not in self._stored.shapes:
            return weight
        transposed = layer in self._transposed
        if len(self.shapes[name]) == 3:
            return weight.float() + lora.scale * self._expert_products(layer, box, lora.rank, transposed)
        outputs, inputs = (box.columns, box.rows) if transposed else (box.rows, box.columns)
        down = self._stored.read(f"{layer}.lora_A.weight", Box(range(lora.rank), inputs)).float()
        up = self._stored.read(f"{layer}.lora_B.weight", Box(outputs, range(lora.rank))).float()
        return torch.addmm(weight.float(), *((down.T, up.T) if transposed else (up, down)), alpha=lora.scale)

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        return self._stored.others({*used, *self._stored.shapes.keys() - self.shapes.keys()})

    def _expert_products(self, layer: str, box: Box, rank: int, transposed: bool) -> Tensor:
        down, up = (
            self._stored.read(name, Box(box.rows, Box.around(self._stored.shapes[name]).columns)).float()
            for name in (f"{layer}.lora_A.weight", f"{layer}.lora_B.weight")
        )
        products = up.unflatten(1, (-1, rank)) @ down.unflatten(1, (rank, -1))
        return (products.mT if transposed else products).flatten(1)[:, box.columns.start : box.columns.stop]


class _CheckpointWeights:
    """In fp32. Those that it leaves out are read from the run's base model, and rounded as the run had them."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._checkpoint, self._architecture, self.folder = checkpoint, architecture, checkpoint.folder
        self.shapes = {name: each.shape for name, each in checkpoint.manifest.parameters.items() if not each.carried}

    def read(self, name: str, box: Box) -> Tensor:
        stored, dtype = self._checkpoint.manifest.parameters[name], DTYPES[self._checkpoint.manifest.setup.precision]
        if not stored.borrowed:
            return self._checkpoint.read_into(torch.zeros(box.shape), name, box)
        base, parameter = self._base, self._parameters[name]
        return read_rounded(base, parameter, box) if stored.quantized else base.read(parameter, box).to(dtype).float()

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        unused = {name: partial(whole, self, name) for name in self.shapes if name not in used}
        return {**unused, **self._checkpoint.carried()}

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in parameters_of(declare_units(self._architecture))}

    @cached_property
    def _base(self) -> WeightSource:
        setup = self._checkpoint.manifest.setup
        if setup.base is None:
            return InitialWeights(setup.config["seed"])
        for name in filter(holds_model, (setup.base, setup.model["pretrained"])):
            if weights_fingerprint(name) == setup.fingerprints["model.pretrained"]:
                return open_weights(name, self._architecture)
        raise BroadloomError(
            f"{self.folder} leaves its frozen weights to {setup.base}, which is gone or has changed. Put that model "
            "back, or name its new place as base_model_name_or_path in the run's model/adapter and use that folder."
        )


class _AdaptedWeights:
    """A peft adapter's tensors, and its base model's wherever it has none."""

    def __init__(self, file: AdapterFile, architecture: Architecture, host: Group) -> None:
        name = file.settings.require_base()
        self.file, self.folder, self._base = file, model_folder(name), open_weights(name, architecture, None, host)
        self._parameters = {parameter.name: parameter for parameter in parameters_of(declare_units(architecture))}
        self.shapes = {name: parameter.shape for name, parameter in self._parameters.items()} | file.shapes

    def read(self, name: str, box: Box) -> Tensor:
        return self.file.read(name, box) if name in self.file.shapes else self._base.read(self._parameters[name], box)

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        return dict(self._base.unused)
