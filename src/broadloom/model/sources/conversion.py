"""How a model's tensors lie in the files that transformers' `save_pretrained` writes.

Names and shapes may differ between the two: a layer's experts are one tensor in the module, and one each in the files.
The rules are transformers' own. They run once on meta tensors, which gives every name and shape, and then on one group
of real tensors at a time. A module that isn't a transformers model has no rules, and keeps its names.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from broadloom.errors import BroadloomError

Shapes = Mapping[str, tuple[int, ...]]
Reader = Callable[[str], Tensor]


@dataclass(eq=False)
class _Group:
    """Tensors that are converted together. Without `convert`, it is one tensor that only has other names."""

    sources: list[str]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    convert: Callable[[Reader], dict[str, Tensor]] | None = None


class Converted:
    """Tensors under their new names, read on demand. In `shapes`, those of one group are adjacent."""

    def __init__(self, groups: list[_Group], given: Iterable[str], read: Reader) -> None:
        self.shapes = {name: shape for group in groups for name, shape in group.shapes.items()}
        taken = {source for group in groups for source in group.sources}
        self.unused = [name for name in given if name not in taken]
        self._groups = {name: group for group in groups for name in group.shapes}
        self._read = read
        self._last: dict[str, Tensor] = {}

    def origin(self, name: str) -> str | None:
        """The tensor's old name, if nothing else about it changes."""
        group = self._groups[name]
        return None if group.convert else group.sources[0]

    def sources(self, name: str) -> list[str]:
        return list(self._groups[name].sources)

    def read(self, name: str) -> Tensor:
        """The whole tensor. Its group is kept until a tensor of another one is read."""
        if name not in self._last:
            group, self._last = self._groups[name], {}
            self._last = group.convert(self._read) if group.convert else {name: self._read(group.sources[0])}
        return self._last[name]


class Conversion:
    """The model's values are never read, and its shapes only here, so it may be sharded afterwards."""

    def __init__(self, model: nn.Module) -> None:
        tensors = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        names: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            names.setdefault(id(tensor), []).append(name)
        self.tied = {name: names[id(tensor)] for name, tensor in tensors.items()}
        self.never_saved = frozenset(getattr(model, "_keys_to_ignore_on_save", None) or ())
        modeling = sys.modules.get("transformers.modeling_utils")
        self._model = (
            _Unsharded(model, self.shapes) if modeling and isinstance(model, modeling.PreTrainedModel) else None
        )

    def load(self, shapes: Shapes, read: Reader) -> Converted:
        """The module's tensors that the files supply, in the shapes that the files give them."""
        groups = self._groups_in_files(shapes)
        found = {name for group in groups for name in group.shapes}
        for group in groups:
            ties = {tied: name for name in group.shapes for tied in self.tied[name] if tied not in found}
            found.update(ties)
            group.shapes |= {tied: group.shapes[name] for tied, name in ties.items()}
            if ties and group.convert:
                group.convert = partial(_with_ties, group.convert, ties)
        return Converted(groups, shapes, read)

    def save(self, shapes: Shapes, read: Reader) -> Converted:
        """The files' tensors, given the module's. They come in the order of the tensors that they are made from."""
        if self._model is None:
            return Converted([_Group([name], {name: tuple(shape)}) for name, shape in shapes.items()], shapes, read)
        names = [name for name in shapes if name not in self.never_saved]
        stand_ins = {name: _meta(shapes[name]) for name in names}
        origins = {id(tensor): name for name, tensor in stand_ins.items()}
        written = self._revert(names, stand_ins.__getitem__)
        groups = [_Group([origins[id(t)]], {key: tuple(t.shape)}) for key, t in written.items() if id(t) in origins]
        # transformers doesn't say which tensors it converted together, but loading them again does.
        converted = {key: tuple(tensor.shape) for key, tensor in written.items() if id(tensor) not in origins}
        for loaded in self._groups_in_files(converted):
            sources = [next((tied for tied in self.tied[name] if tied in shapes), name) for name in loaded.shapes]
            group_shapes = {key: converted.pop(key) for key in loaded.sources}
            groups.append(_Group(sources, group_shapes, partial(self._revert, sources)))
        if odd := [*converted, *(name for group in groups for name in group.sources if name not in shapes)]:
            raise BroadloomError(
                f"{odd[0]} can't be written so that transformers loads it again. Save all of the model's tensors."
            )
        positions = {name: position for position, name in enumerate(shapes)}
        return Converted(sorted(groups, key=lambda group: min(map(positions.__getitem__, group.sources))), shapes, read)

    def _groups_in_files(self, shapes: Shapes) -> list[_Group]:
        if self._model is None:
            return [_Group([key], {key: tuple(shape)}) for key, shape in shapes.items() if key in self.shapes]
        groups = []
        for name, (converter, patterns) in self._match(shapes).items():
            if converter is None:
                key = next(iter(patterns))
                groups.append(_Group([key], {name: tuple(shapes[key])}))
                continue
            convert = partial(self._convert, converter, name, patterns)
            try:
                made = convert(lambda key: _meta(shapes[key]))
            except (RuntimeError, ValueError, IndexError) as error:
                raise BroadloomError(
                    f"{name} can't be made from the {len(patterns)} tensors like {next(iter(patterns))} in the files "
                    f"({error}). Some are missing or are another model's: fetch or copy the model again."
                ) from error
            made_shapes = {name: tuple(tensor.shape) for name, tensor in made.items() if name in self.shapes}
            groups.append(_Group(list(patterns), made_shapes, convert))
        return groups

    def _match(self, keys: Iterable[str]) -> dict[str, tuple[Any, dict[str, str | None]]]:
        """By the first module tensor of each group: its converter, and the pattern that each of its keys matched."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

        assert self._model is not None
        rules = get_model_conversion_mapping(self._model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        matches: dict[str, tuple[Any, dict[str, str | None]]] = {}
        for key in sorted(keys, key=dot_natural_key):  # experts are stacked in this order
            name, pattern = rename_source_key(key, renamings, converters, self._model.base_model_prefix, self.shapes)
            if name not in self.shapes:
                name, pattern = key, None
            if name in self.shapes:
                converter, patterns = matches.setdefault(name, (by_pattern.get(pattern), {}))
                if (converter is None) == (pattern is None):
                    patterns[key] = pattern
        return matches

    def _convert(self, converter: Any, name: str, patterns: dict[str, str | None], read: Reader) -> dict[str, Tensor]:
        assert self._model is not None
        converter = deepcopy(converter)
        for key, pattern in patterns.items():
            converter.add_tensor(name, key, pattern, partial(read, key))
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _revert(self, names: list[str], read: Reader) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return revert_weight_conversion(self._model, {self._stored_name(name): read(name) for name in names})

    def _stored_name(self, name: str) -> str:
        """Of a tied weight's names, the one that transformers keeps."""
        kept = getattr(self._model, "all_tied_weights_keys", {}).get(name, name)
        return kept if kept in self.tied.get(name, ()) else name


class _Unsharded:
    """The model as transformers' rules see it. Some of them ask for a parameter's whole shape."""

    def __init__(self, model: nn.Module, shapes: Shapes) -> None:
        self._model, self._shapes = model, shapes

    def get_parameter(self, name: str) -> Tensor:
        return _meta(self._shapes[name])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _with_ties(convert: Callable[[Reader], dict[str, Tensor]], ties: dict[str, str], read: Reader) -> dict[str, Tensor]:
    made = convert(read)
    return made | {tied: made[name] for tied, name in ties.items()}


def _meta(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")
