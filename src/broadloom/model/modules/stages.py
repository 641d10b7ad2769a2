"""A transformers model, run one stage at a time: what comes before its layers, each layer, and what comes after.

The model's own `forward` does all but the layers. It runs with stubs in their place, which record the arguments that
each layer would have been given: masks, rotations and whatever else its family has. A layer is later called with those.
"""

import copy
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from broadloom.model.batch import Batch, Documents
from broadloom.model.modules import attention
from broadloom.model.modules.attention import Mask, UnfitError
from broadloom.model.modules.sharing import Shared, publish

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Anatomy:
    """What the probe has found out about a model."""

    layers: tuple[str, ...]  # the names of its blocks, in the order in which they run
    outputs: tuple[tuple[bool, ...] | None, ...]  # of each: None for one tensor, else which of the further items are
    head: str  # the linear layer that makes the logits
    bias: str | None  # that layer's, by the first of its names
    attention: str = "eager"  # the name of an attention function
    packed: bool = False  # a micro-batch runs as one sequence; otherwise each document runs as one of its own
    random: bool = False  # it has dropout
    logit_scale: float = 1.0
    logit_cap: float | None = None


class _Call(NamedTuple):
    values: list[Any]  # a layer's arguments; the first is the hidden state, which is left out once they are recorded
    names: list[str]  # of the last of them, which are passed by keyword


@dataclass
class Sequences:
    """Tokens of a micro-batch that go through the model in one call, and what its layers are given for them."""

    span: slice
    shape: tuple[int, int]
    bounds: Tensor | None = None
    hidden_shape: torch.Size = field(default_factory=torch.Size)
    calls: list[_Call] = field(default_factory=list)
    further: list[dict[int, Shared]] = field(default_factory=list)  # of each layer's outputs, those that others read
    # What layers have put into mappings that they are all given: by layer, then by the mapping's place and the key.
    entries: dict[int, dict[tuple[int, Any], Any]] = field(default_factory=dict)


class _StopError(Exception):
    """The model's `forward` has come as far as is needed."""


class Stages:
    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        """This takes the model apart, so it must be a copy."""
        attention.register()
        model.config._attn_implementation = anatomy.attention
        self.model, self.anatomy = model, anatomy
        self.layers = [model.get_submodule(name) for name in anatomy.layers]
        for name, layer in zip(anatomy.layers, self.layers, strict=True):
            stub = copy.copy(layer)  # the model may look at a layer's class and attributes
            vars(stub).update(_forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict(), _compiled_call_impl=None)
            vars(stub).update(gradient_checkpointing=False, forward=partial(self._stub, anatomy.layers.index(name)))
            vars(layer).update(gradient_checkpointing=False)
            model.set_submodule(name, stub)
        model.get_submodule(anatomy.head).forward = self._stop
        self._calls: list[_Call] = []
        self._placeholders: dict[int, tuple[int, int, Tensor]] = {}
        self._hidden: Tensor | None = None  # as the last stub gave it back
        self._final: Tensor | None = None  # what the last layer's stub is to give
        self._features: Tensor | None = None

    def train(self, training: bool) -> None:
        if self.model.training != training:
            for module in (self.model, *self.layers):
                module.train(training)

    def before_layers(self, batch: Batch, tensors: Tensors) -> tuple[Tensor, list[Sequences]]:
        """The first layer's input as [tokens, width], and the other arguments of all layers."""
        groups, outputs = self._group(batch), []
        for group in groups:
            self._forward(batch, group, tensors)
            outputs.append(self._record(group).reshape(group.span.stop - group.span.start, -1))
        return _joined(outputs), groups

    def layer(self, index: int, stream: Tensor, groups: list[Sequences], tensors: Tensors) -> Tensor:
        parts = _split(stream, groups)
        return _joined([self._layer(index, part, group, tensors) for part, group in zip(parts, groups, strict=True)])

    def after_layers(self, stream: Tensor, batch: Batch, tensors: Tensors) -> Tensor:
        """The features that the head multiplies."""
        groups, outputs = self._group(batch), []
        for part, group in zip(_split(stream, groups), groups, strict=True):
            self._forward(batch, group, tensors, final=part)
            features, self._features, self._calls, self._placeholders = self._features, None, [], {}
            assert features is not None
            outputs.append(features.reshape(len(part), features.shape[-1]))
        features = _joined(outputs)
        return features if self.anatomy.logit_scale == 1 else features * self.anatomy.logit_scale

    def _group(self, batch: Batch) -> list[Sequences]:
        documents, total = batch.attend, len(batch.tokens)
        assert isinstance(documents, Documents)
        if self.anatomy.packed and documents.bounds is not None:
            return [Sequences(slice(0, total), (1, total), documents.bounds)]
        groups, end = [], 0
        for length, alike in groupby(documents.lengths):
            count = len(list(alike))
            groups.append(Sequences(slice(end, end := end + count * length), (count, length)))
        return groups

    def _forward(self, batch: Batch, group: Sequences, tensors: Tensors, final: Tensor | None = None) -> None:
        """Up to the last layer or, given that layer's output, on to the head."""
        tokens, positions = (x[group.span].view(group.shape) for x in (batch.tokens, batch.positions))
        self._calls, self._placeholders, self._final = [], {}, final
        try:
            with suppress(_StopError):
                inputs = model_inputs(tokens, positions if self.anatomy.packed else None)
                functional_call(self.model, dict(tensors), (), inputs)
        finally:
            self._hidden = self._final = None
        if len(self._calls) < len(self.layers):
            raise UnfitError("it leaves layers out")

    def _stub(self, index: int, *args: Any, **kwargs: Any) -> Any:
        call = _Call([*args, *kwargs.values()], list(kwargs))
        hidden = call.values[0]
        if index != len(self._calls) or (self._hidden is not None and not hidden.is_set_to(self._hidden)):
            raise UnfitError("a layer isn't given just the last one's output")
        self._calls.append(call)
        if index + 1 == len(self.layers):
            if self._final is None:
                raise _StopError
            hidden = self._final.reshape(hidden.shape)
        self._hidden = hidden
        if (further := self.anatomy.outputs[index]) is None:
            return hidden
        placeholders = [hidden.new_empty(0) if is_tensor else None for is_tensor in further]
        self._placeholders |= {id(x): (index, place, x) for place, x in enumerate(placeholders, 1) if x is not None}
        return hidden, *placeholders

    def _stop(self, features: Tensor) -> None:
        self._features = features
        raise _StopError

    def _record(self, group: Sequences) -> Tensor:
        """Keep the calls that the stubs saw, with a `Shared` for each tensor that a gradient must pass back through."""
        calls, placeholders, self._calls, self._placeholders = self._calls, self._placeholders, [], {}
        hidden = calls[0].values[0]
        made: dict[int, tuple[Shared, Tensor]] = {}
        group.hidden_shape, group.further = hidden.shape, [{} for _ in calls]

        def kept(value: Any) -> Any:
            if id(value) in placeholders:
                layer, place, _ = placeholders[id(value)]
                return group.further[layer].setdefault(place, Shared())
            if isinstance(value, Tensor) and (value.requires_grad or value is hidden):
                return made.setdefault(id(value), (Shared(), value))[0]
            return replace(value, bounds=group.bounds) if isinstance(value, Mask) else value

        group.calls = [call._replace(values=tree_map(kept, call.values[1:], is_leaf=_is_mapping)) for call in calls]
        return publish(hidden, made.values())

    def _layer(self, index: int, stream: Tensor, group: Sequences, tensors: Tensors) -> Tensor:
        hidden, call = stream.reshape(group.hidden_shape), group.calls[index]

        def read(value: Any) -> Any:
            return value.read(hidden) if isinstance(value, Shared) else value

        leaves, structure = tree_flatten(call.values, is_leaf=_is_mapping)
        mappings = {id(leaf): leaf for leaf in leaves if _is_mapping(leaf)}
        earlier = (entry for layer, own in group.entries.items() if layer < index for entry in own.items())
        given = {place: tree_map(read, value) for place, value in earlier if place[0] in mappings}
        for (mapping, key), value in given.items():
            mappings[mapping][key] = value

        values = [hidden, *tree_unflatten(list(map(read, leaves)), structure)]
        positional = len(values) - len(call.names)
        args, kwargs = tuple(values[:positional]), dict(zip(call.names, values[positional:], strict=True))
        output = functional_call(self.layers[index], dict(tensors), args, kwargs)

        made = [(shared, output[place]) for place, shared in group.further[index].items()]
        for number, mapping in mappings.items():
            for key in list(mapping):
                if (value := mapping.pop(key)) is not given.get((number, key)):
                    made += _shared_entry(group.entries.setdefault(index, {}), (number, key), value)
        return publish(output if isinstance(output, Tensor) else output[0], made).reshape(stream.shape)


def model_inputs(tokens: Tensor, positions: Tensor | None = None) -> dict[str, Any]:
    """Given no mask, transformers would look for packed documents itself, and make the host wait for the device."""
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    return inputs if positions is None else inputs | {"position_ids": positions}


def _is_mapping(value: Any) -> bool:
    """One in which layers may leave tensors for later ones. It is empty between their calls."""
    return isinstance(value, MutableMapping) and not value


def _shared_entry(
    entries: dict[tuple[int, Any], Any], place: tuple[int, Any], value: Any
) -> list[tuple[Shared, Tensor]]:
    """A recomputed layer finds its entry there already, with the gradients that its readers have left."""
    entry = entries.setdefault(place, tree_map(lambda x: Shared() if isinstance(x, Tensor) else x, value))
    pairs = zip(tree_flatten(entry)[0], tree_flatten(value)[0], strict=True)
    return [(shared, tensor) for shared, tensor in pairs if isinstance(shared, Shared)]


def _split(stream: Tensor, groups: list[Sequences]) -> tuple[Tensor, ...]:
    return stream.split([group.span.stop - group.span.start for group in groups]) if groups[1:] else (stream,)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]
