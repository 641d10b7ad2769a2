"""A model as the engine sees it: a list of units, with adapters added and frozen weights marked."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from broadloom.config.schema import LoraConfig, ModelConfig
from broadloom.errors import ConfigError
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Experts, Layer, Linear
from broadloom.spec.layers.experts import MULTIPLE
from broadloom.spec.parameters import Parameter
from broadloom.spec.quantization import quantized_names

ALL = ("*",)  # as `freeze`, for a model that only runs forward
EXPERTS = "experts"  # as a target of LoRA


@dataclass(frozen=True, eq=False)
class Unit:
    """What is gathered, run and reduced as one: the embedding at 0, block i at i + 1, and the head last."""

    index: int
    kind: Literal["embedding", "block", "head"]
    layer: Layer
    prefix: str  # of its parameters' names, before those that the layer gives them
    uses: tuple[Parameter, ...]  # what it computes with
    parameters: tuple[Parameter, ...]  # what it holds: the same, but a tied head's are all held by the embedding
    owner: int  # the unit that holds its weights
    exemplar: int  # the first unit that costs the same
    lora: LoraConfig | None

    @cached_property
    def trained(self) -> bool:
        return any(not parameter.frozen for parameter in self.parameters)

    @cached_property
    def by_name(self) -> dict[str, Parameter]:
        """What it uses, by the names that the layer gives them."""
        return {parameter.name.removeprefix(self.prefix): parameter for parameter in self.uses}


def declare_units(
    architecture: Architecture,
    lora: LoraConfig | None = None,
    freeze: tuple[str, ...] = (),
    quantized: Container[str] = (),
) -> tuple[Unit, ...]:
    """`quantized` names the weights that are kept in NF4 if they are frozen."""
    a = architecture
    layers, prefixes = (a.embedding, *a.blocks, a.head), ("", *(f"{name}." for name in a.block_names), "")
    if lora:
        _check_adapters(a, lora)
    uses = [
        tuple(_frozen_by(freeze, replace(p, name=prefix + p.name)) for p in _adapted(a, layer, index - 1, lora))
        for index, (layer, prefix) in enumerate(zip(layers, prefixes, strict=True))
    ]
    uses = [tuple(replace(p, quantized=True) if p.frozen and p.name in quantized else p for p in own) for own in uses]
    _check_patterns(freeze, uses, a.tied)

    held, last, first_names = list(uses), len(layers) - 1, {parameter.name for parameter in uses[0]}
    shared = any(parameter.name in first_names for parameter in uses[last])
    if shared:
        held[0], held[last] = (*uses[0], *(p for p in uses[last] if p.name not in first_names)), ()
    units: list[Unit] = []
    exemplars: dict[object, int] = {}
    for index, layer in enumerate(layers):
        kind: Literal["embedding", "block", "head"] = "embedding" if index == 0 else "block" if index < last else "head"
        owner = 0 if shared and index == last else index
        exemplar = exemplars.setdefault((layer, *((p.shape, p.frozen, p.quantized) for p in uses[index])), index)
        units.append(Unit(index, kind, layer, prefixes[index], uses[index], held[index], owner, exemplar, lora))
    return tuple(units)


def configured_units(architecture: Architecture, model: ModelConfig, float8: bool = False) -> tuple[Unit, ...]:
    """FP8 matmuls take no NF4 weights, so under them a `bnb-4bit` model is dequantised as it loads."""
    quantized = () if float8 else quantized_names(architecture, asked=model.quantize is not None)
    units = declare_units(architecture, model.lora, model.freeze, quantized)
    if model.quantize and not any(parameter.quantized for parameter in parameters_of(units)):
        raise ConfigError("model.quantize", "no matrix of a block is frozen. Add model.lora, or remove this key.")
    return units


def parameters_of(units: Iterable[Unit]) -> tuple[Parameter, ...]:
    return tuple(parameter for unit in units for parameter in unit.parameters)


def first_trained(units: tuple[Unit, ...]) -> int:
    """The first unit that uses a trained weight. No gradient flows further back."""
    return next((unit.index for unit in units if any(not p.frozen for p in unit.uses)), len(units) - 1)


def _adapted(architecture: Architecture, layer: Layer, block: int, lora: LoraConfig | None) -> Iterator[Parameter]:
    """Under LoRA, a layer's own weights are frozen and its linear layers get adapters."""
    for parameter in layer.parameters():
        stays = lora is None or (lora.train_embeddings and parameter.name in architecture.tables)
        yield parameter if stays else replace(parameter, frozen=True)
    if lora and block in (range(architecture.layers) if lora.layers is None else lora.layers):
        for linear in layer.find(Linear):
            if lora.targets is None or any(_is_named(linear, target) for target in lora.targets):
                yield from linear.adapters(lora.rank)
        for experts in layer.find(Experts) if EXPERTS in (lora.targets or ()) else ():
            yield from experts.adapters(lora.rank)


def _is_named(linear: Linear, target: str) -> bool:
    return f".{linear.name}".endswith(f".{target}")


def _check_adapters(architecture: Architecture, lora: LoraConfig) -> None:
    linears, stacks = list(architecture.find(Linear)), [EXPERTS] * architecture.has_experts
    for target in lora.targets or ():
        if target in stacks and lora.rank % MULTIPLE:
            raise ConfigError("model.lora.rank", f"must be a multiple of {MULTIPLE} for adapters on experts.")
        if target in stacks and lora.dropout:
            raise ConfigError("model.lora.dropout", "must be 0 for adapters on experts, as in peft.")
        if target not in stacks and not any(_is_named(linear, target) for linear in linears):
            choices = ", ".join([*dict.fromkeys(linear.name.rpartition(".")[2] for linear in linears), *stacks])
            problem = f"this model has no linear layer {target!r}. Choose from {choices}."
            raise ConfigError("model.lora.targets", problem)
    for layer in lora.layers or ():
        if layer >= architecture.layers:
            raise ConfigError("model.lora.layers", f"there is no layer {layer}. Use 0 to {architecture.layers - 1}.")


def _matches(parameter: Parameter, pattern: str) -> bool:
    return fnmatchcase(parameter.name, pattern) or fnmatchcase(parameter.name, f"{pattern}.*")


def _frozen_by(patterns: tuple[str, ...], parameter: Parameter) -> Parameter:
    return replace(parameter, frozen=True) if any(_matches(parameter, each) for each in patterns) else parameter


def _check_patterns(patterns: tuple[str, ...], uses: list[tuple[Parameter, ...]], tied: bool) -> None:
    for pattern in patterns:
        if not any(_matches(parameter, pattern) for parameters in uses for parameter in parameters):
            examples = ", ".join(parameters[-1].name for parameters in uses[:2])
            hint = " The head is tied, so it goes by the embedding's name." if tied else ""
            raise ConfigError("model.freeze", f"{pattern!r} matches no weight. Names look like {examples}.{hint}")
