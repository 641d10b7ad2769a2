"""A model's shape and mathematics, whatever its family: an embedding, blocks that may all differ, and a head."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from broadloom.config.adapters import STACKS
from broadloom.config.schema import SparseAttentionConfig
from broadloom.spec.layers import Experts, Layer, Linear, Module
from broadloom.spec.layers.base import Kind


@dataclass(frozen=True)
class Architecture:
    model_type: str
    embedding: Layer
    blocks: tuple[Layer, ...]
    head: Layer
    block_names: tuple[str, ...]  # what the names of each block's parameters start with
    vocab_size: int
    hidden_size: int  # values that a token carries from one unit to the next
    max_positions: int  # as its config.json declares them
    context_length: int  # the most that it is meant for, which YaRN stretches beyond `max_positions`
    sparse: SparseAttentionConfig | None = None
    head_name: str = "lm_head"  # of the head's linear layer, even if it is tied
    file_prefixes: tuple[tuple[str, str], ...] = ()  # how names start, where a Hugging Face folder has another start
    # Keys of its config.json: those that make the layers above, all spelt out, and the file as it came.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    source: Mapping[str, Any] = field(default_factory=dict, compare=False)
    outer: Mapping[str, Any] | None = field(default=None, compare=False)  # if those are its `text_config`, the rest
    modules: Any = field(default=None, compare=False)  # if it isn't native, what `model.modules` runs it with

    @property
    def is_native(self) -> bool:
        return not isinstance(self.head, Module)

    @property
    def is_given(self) -> bool:
        """It is a Python user's own model, which brings its weights."""
        return bool(self.modules and self.modules.is_given)

    @property
    def may_have_dropout(self) -> bool:
        """Native layers have none but in their adapters."""
        return not self.is_native

    @property
    def can_recompute_activations(self) -> bool:
        """Only our own ops know how to make their inputs again."""
        return self.is_native

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @cached_property
    def distinct(self) -> tuple[Layer, ...]:
        """The embedding, one block of each kind, and the head."""
        return tuple(dict.fromkeys((self.embedding, *self.blocks, self.head)))

    @cached_property
    def tables(self) -> tuple[str, str]:
        """The names of the embedding's matrix and of the head's, which is the same if they are tied."""
        first, last = (next(end.parameters()).name for end in (self.embedding, self.head))
        return first, last

    @cached_property
    def feature_size(self) -> int:
        """The width of what the head's matrix multiplies."""
        return next(self.head.parameters()).shape[1]

    @property
    def tied(self) -> bool:
        return self.tables[0] == self.tables[1]

    @cached_property
    def has_experts(self) -> bool:
        """On native layers. Those inside transformers' layers are a block's weights like any other."""
        return any(self.find(Experts))

    @cached_property
    def transposed(self) -> frozenset[str]:
        """The layers that LoRA can adapt whose matrices are [inputs, outputs]."""
        names: set[str] = set()
        for prefix, block in zip(self.block_names, self.blocks, strict=True):
            names |= {f"{prefix}.{linear.name}" for linear in block.find(Linear) if linear.transposed}
            stacks = (experts.name for experts in block.find(Experts) if experts.limit)
            names |= {f"{prefix}.{name}.{part}" for name in stacks for part in STACKS}
        return frozenset(names)

    def name_in_files(self, name: str) -> str:
        own, stored = next((pair for pair in self.file_prefixes if name.startswith(pair[0])), ("", ""))
        return stored + name.removeprefix(own)

    def find(self, kind: type[Kind]) -> Iterator[Kind]:
        """The layers of one kind. Of blocks that are alike, only the first is looked at."""
        for layer in self.distinct:
            yield from layer.find(kind)


_MODULES = TypeAdapter(tuple[Module, ...])
_SIZES = ("model_type", "block_names", "vocab_size", "hidden_size", "max_positions", "context_length")


def outline(architecture: Architecture) -> dict[str, Any] | None:
    """Its specs as JSON, so that reading them needs no torch. None if its config.json alone gives them."""
    if architecture.is_native:
        return None
    distinct = architecture.distinct
    units = [distinct.index(layer) for layer in (architecture.embedding, *architecture.blocks, architecture.head)]
    layers = _MODULES.dump_python(distinct, mode="json", exclude_defaults=True)  # type: ignore[arg-type]
    return {key: getattr(architecture, key) for key in _SIZES} | {"layers": layers, "units": units}


def from_outline(saved: Mapping[str, Any]) -> Architecture:
    embedding, *blocks, head = map(_MODULES.validate_python(saved["layers"]).__getitem__, saved["units"])
    return Architecture(embedding=embedding, blocks=tuple(blocks), head=head, **{key: saved[key] for key in _SIZES})
