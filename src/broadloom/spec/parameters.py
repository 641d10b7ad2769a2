"""Each parameter of a model, declared once. Buffers, the gradient norm, checkpoints and the export all read this."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from broadloom.config.schema import LoraConfig
from broadloom.errors import ConfigError
from broadloom.spec.architecture import Architecture

Split = Literal["rows", "columns", "vocabulary"]


@dataclass(frozen=True)
class Parameter:
    name: str  # as in the family's Hugging Face files; an adapter's is `<layer>.lora_A.weight` or `lora_B`
    shape: tuple[int, ...]
    init: Literal["normal", "uniform", "constant"]
    scale: float  # the standard deviation, the bound or the value
    split: Split | None = None  # over tensor ranks; None gives each a copy
    most_parts: int | None = None  # a KV head isn't cut: beyond this many tensor ranks, parts are copied
    joined: bool = False  # lies right after the one before it, so that one product serves both
    frozen: bool = False

    @property
    def decays(self) -> bool:
        return len(self.shape) > 1

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and columns. A vector is one column."""
        return self.shape[0], math.prod(self.shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Unit:
    """What is gathered, run and reduced as one: the embedding at 0, block i at i + 1, and the head last."""

    index: int
    kind: Literal["embedding", "block", "head"]
    parameters: tuple[Parameter, ...]
    owner: int  # the unit that holds its weights: itself, but 0 for a tied head, whose norm lives there too

    @property
    def trained(self) -> bool:
        return any(not parameter.frozen for parameter in self.parameters)


@dataclass(frozen=True)
class Linear:
    """One linear layer of a block."""

    name: str
    outputs: int
    inputs: int
    split: Literal["rows", "columns"]
    bias: bool
    most_parts: int | None = None


def block_products(architecture: Architecture) -> tuple[tuple[Linear, ...], ...]:
    """A block's four products: QKV, output, up and down. The layers of one product share their input."""
    a, names = architecture, architecture.names
    queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
    widening = (names.gate, names.up) if a.activation == "swiglu" else (names.up,)
    return (
        (
            Linear(names.query, queries, a.hidden_size, "rows", a.qkv_bias),
            Linear(names.key, keys, a.hidden_size, "rows", a.qkv_bias, a.kv_heads),
            Linear(names.value, keys, a.hidden_size, "rows", a.qkv_bias, a.kv_heads),
        ),
        (Linear(names.output, a.hidden_size, queries, "columns", a.output_bias),),
        tuple(Linear(name, a.intermediate_size, a.hidden_size, "rows", a.feed_forward_bias) for name in widening),
        (Linear(names.down, a.hidden_size, a.intermediate_size, "columns", a.feed_forward_bias),),
    )


def declare_units(
    architecture: Architecture, lora: LoraConfig | None = None, freeze: tuple[str, ...] = ()
) -> tuple[Unit, ...]:
    a, names = architecture, architecture.names
    if lora:
        _check_adapters(a, lora)
    table = Parameter(f"{names.embedding}.weight", (a.vocab_size, a.hidden_size), "normal", a.init_std, "vocabulary")
    table = replace(table, frozen=lora is not None and not lora.train_embeddings)
    norm = tuple(replace(p, frozen=lora is not None) for p in _norm(a, names.final_norm))
    last = a.layers + 1
    if a.tied:
        embedding, head = Unit(0, "embedding", (table, *norm), 0), Unit(last, "head", (), 0)
    else:
        embedding = Unit(0, "embedding", (table,), 0)
        head = Unit(last, "head", (replace(table, name=f"{names.head}.weight"), *norm), last)
    blocks = (Unit(layer + 1, "block", _block(a, layer, lora), layer + 1) for layer in range(a.layers))
    return _freeze((embedding, *blocks, head), freeze)


def parameters_of(units: tuple[Unit, ...]) -> tuple[Parameter, ...]:
    return tuple(parameter for unit in units for parameter in unit.parameters)


def _norm(architecture: Architecture, name: str) -> Iterator[Parameter]:
    yield Parameter(f"{name}.weight", (architecture.hidden_size,), "constant", 1.0)
    if architecture.norm == "layer":
        yield Parameter(f"{name}.bias", (architecture.hidden_size,), "constant", 0.0)


def _block(a: Architecture, layer: int, lora: LoraConfig | None) -> tuple[Parameter, ...]:
    names = a.names
    own = [*_norm(a, names.attention_norm), *_norm(a, names.feed_forward_norm)]
    if a.qk_norm:
        own += [
            Parameter(f"{name}.weight", (a.head_dim,), "constant", 1.0) for name in (names.query_norm, names.key_norm)
        ]
    adapters: list[Parameter] = []
    for product in block_products(a):
        for place, linear in enumerate(product):
            own += _linear(linear, a.init_std, joined=place > 0)
            if lora and (lora.layers is None or layer in lora.layers) and _is_target(linear.name, lora.targets):
                adapters += _adapter(linear, lora.rank)
    prefix = names.block.format(layer)
    declared = [replace(parameter, frozen=lora is not None) for parameter in own] + adapters
    return tuple(replace(parameter, name=f"{prefix}.{parameter.name}") for parameter in declared)


def _linear(linear: Linear, std: float, joined: bool) -> Iterator[Parameter]:
    name, split, parts = linear.name, linear.split, linear.most_parts
    yield Parameter(f"{name}.weight", (linear.outputs, linear.inputs), "normal", std, split, parts, joined)
    if linear.bias:
        yield Parameter(f"{name}.bias", (linear.outputs,), "constant", 0.0, _only(split, "rows"), parts, joined)


def _adapter(linear: Linear, rank: int) -> Iterator[Parameter]:
    name, split, parts = linear.name, linear.split, linear.most_parts
    bound = linear.inputs**-0.5
    yield Parameter(f"{name}.lora_A.weight", (rank, linear.inputs), "uniform", bound, _only(split, "columns"))
    yield Parameter(f"{name}.lora_B.weight", (linear.outputs, rank), "constant", 0.0, _only(split, "rows"), parts)


def _only(split: Split, wanted: Split) -> Split | None:
    return split if split == wanted else None


def _is_target(name: str, targets: tuple[str, ...] | None) -> bool:
    return targets is None or any(f".{name}".endswith(f".{target}") for target in targets)


def _check_adapters(architecture: Architecture, lora: LoraConfig) -> None:
    names = [linear.name for product in block_products(architecture) for linear in product]
    for target in lora.targets or ():
        if not any(_is_target(name, (target,)) for name in names):
            choices = ", ".join(name.rpartition(".")[2] for name in names)
            raise ConfigError(
                "model.lora.targets", f"this model has no linear layer {target!r}. Choose from {choices}."
            )
    for layer in lora.layers or ():
        if layer >= architecture.layers:
            raise ConfigError("model.lora.layers", f"there is no layer {layer}. Use 0 to {architecture.layers - 1}.")


def _freeze(units: tuple[Unit, ...], patterns: tuple[str, ...]) -> tuple[Unit, ...]:
    def matches(parameter: Parameter, pattern: str) -> bool:
        return fnmatchcase(parameter.name, pattern) or fnmatchcase(parameter.name, f"{pattern}.*")

    def marked(parameter: Parameter) -> Parameter:
        return replace(parameter, frozen=True) if any(matches(parameter, p) for p in patterns) else parameter

    for pattern in patterns:
        if not any(matches(parameter, pattern) for parameter in parameters_of(units)):
            examples = ", ".join(unit.parameters[-1].name for unit in (units[0], units[1]))
            tied = " The head is tied, so it goes by the embedding's name." if units[-1].owner == 0 else ""
            raise ConfigError("model.freeze", f"{pattern!r} matches no weight. Names look like {examples}.{tied}")
    return tuple(replace(unit, parameters=tuple(map(marked, unit.parameters))) for unit in units)
