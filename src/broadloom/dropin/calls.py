"""Look into a module's call: what it takes, what it returns, and whether it is still running."""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_map_only


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype != dtype and value.is_floating_point() else value
    if type(value) not in (tuple, list, dict):
        return value
    items = list(value.values() if isinstance(value, dict) else value)
    cast = [cast_floats(item, dtype) for item in items]
    if all(new is old for new, old in zip(cast, items, strict=True)):
        return value  # the module may be meant to fill this very container
    return dict(zip(value, cast, strict=True)) if isinstance(value, dict) else type(value)(cast)


def copy_out_of(slot: Tensor, output: Any) -> Any:
    """Copy what a block returns of its own weights, because their slot will soon be another block's."""

    def in_slot(tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and torch._C._is_alias_of(tensor, slot)  # type: ignore[attr-defined]

    if not any(map(in_slot, _tensors_in(output))):
        return output
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if in_slot(tensor) else tensor, output)


def nodes_of(output: Any, newer_than: int) -> Iterator[Node]:
    """The nodes through which autograd can enter a call, given its output and the number of its first node."""
    for tensor in _tensors_in(output):
        # Changing a view in place cuts its own node out of the graph, but not its base's.
        for source in (tensor, tensor._base):
            node = None if source is None else source.grad_fn
            if node is not None and node._sequence_nr() >= newer_than:
                yield node


def calls_on_the_stack(module: nn.Module) -> int:
    frames = (
        frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "_call_impl"
    )
    return sum(frame.f_locals.get("self") is module for frame in frames)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in fields(value)])
