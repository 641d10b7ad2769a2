"""Another trainer's config on its way to being ours.

Each of its keys is taken, or dropped because it can't change the result here. Whatever is left at the end is named, so
a key that nobody thought of is never lost in silence.
"""

import json
import re
from collections.abc import Iterator
from copy import copy
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from broadloom.config.schema import Config, ModelConfig
from broadloom.errors import BroadloomError, ConfigError
from broadloom.model.opening import open_architecture
from broadloom.spec.architecture import Architecture

_LONGEST_SHOWN = 60
_SEPARATOR = re.compile(r",(?!\d*})")


class Translation:
    """Keys are dotted on both sides, and a list of sections is keyed by its indices."""

    def __init__(self, values: dict[str, Any], path: Path, ranks: int) -> None:
        self.path, self.ranks = path, ranks
        self._given = dict(_leaves(values))
        self._left = dict(self._given)
        self._ours: dict[str, Any] = {"output": f"runs/{path.stem}"}
        self._notes: list[str] = []
        self.model_problem = ""  # a sentence for the notes, if `model` turns out to be None

    @cached_property
    def model(self) -> Architecture | None:
        """Once it has been put. It may be gated, or on another machine, and most of a config can do without it."""
        return self.native or self._open("auto")

    @cached_property
    def native(self) -> Architecture | None:
        """The same if it has native layers. That needs no torch, and takes no time."""
        return self._open("native")

    def assume(self, defaults: dict[str, Any]) -> None:
        """The other trainer's values for keys that the file leaves out."""
        self._given = defaults | self._given

    def take(self, keys: str, kind: Any = str, default: Any = None) -> Any:
        """The value of the first of these keys that is set. They are one setting's names in several versions."""
        found = [key for key in keys.split() if key in self._given]
        if not found:
            return default
        self._left.pop(found[0], None)
        value = self._given[found[0]]
        try:
            return TypeAdapter(kind, config={"coerce_numbers_to_str": True}).validate_python(value)
        except ValidationError as error:
            expected = error.errors()[0]["msg"].removeprefix("Input ").partition(", unable")[0]
            raise ConfigError(found[0], f"{expected}, not {_shown(value)}.") from None

    def require(self, keys: str, kind: Any = str) -> Any:
        if (value := self.take(keys, kind)) is None:
            raise ConfigError(keys.split()[0], "is missing, and the run can't be described without it.")
        return value

    def take_list(self, keys: str, kind: Any = str) -> list[Any]:
        """A list may also be written as one text with commas. Those in a pattern's `{1,2}` separate nothing."""
        value = self.take(keys, Any, [])
        if not isinstance(value, list):
            key = next(key for key in keys.split() if key in self._given)
            self._given[key] = [item.strip() for item in _SEPARATOR.split(str(value)) if item.strip()]
        return self.take(keys, list[kind], [])

    def sections(self, key: str) -> list[str]:
        """The keys directly under this one."""
        below = (name.removeprefix(f"{key}.") for name in self._given if name.startswith(f"{key}."))
        return list(dict.fromkeys(f"{key}.{name.partition('.')[0]}" for name in below))

    def drop(self, patterns: str, when: tuple[Any, ...] | None = None) -> None:
        """Drop the keys that match, with all that is under them. With `when`, only if they have one of its values."""
        for key, value in list(self._left.items()):
            named = any(fnmatchcase(f"{key}.", f"{pattern}.*") for pattern in patterns.split())
            if named and (when is None or value in when):
                del self._left[key]

    def note(self, key: str, instead: str) -> None:
        """Say what happens in place of what this key asks for, or its default does."""
        self._left.pop(key, None)
        setting = f"{key}: {_shown(self._given[key])}" if key in self._given else key
        self._notes.append(" ".join(f"{setting}. {instead}".split()))

    def put(self, key: str, value: Any) -> None:
        if value is not None and value != []:
            self._ours[key] = value

    def get(self, key: str) -> Any:
        return self._ours.get(key)

    def carry(self, key: str, theirs: str, kind: Any, default: Any = None) -> None:
        self.put(key, self.take(theirs, kind, default))

    def data_ranks(self, expert: int = 1, **splits: int) -> int:
        """Keep the splits of the model that can run here, and return how many ranks they left for the data."""
        ranks, samples = self.ranks, self.get("objective") == "grpo"
        for name, size in splits.items():
            if size > 1 and ranks % size == 0:
                ranks //= size
                if (name == "context" or not samples) and (self.native or not self.model):
                    self.put(f"parallel.{name}", size)
        if expert > 1 and ranks % expert == 0 and not samples and self.native and self.native.has_experts:
            self.put("parallel.expert", expert)
        return ranks

    def finish(self) -> tuple[dict[str, Any], list[str]]:
        for key in list(self._left):
            self.note(key, "Broadloom has no counterpart, and trains without it.")
        return self._nested(), ["".join(filter(str.isprintable, note)) for note in dict.fromkeys(self._notes)]

    def _open(self, implementation: str) -> Architecture | None:
        own = {key: value for key, value in self._nested()["model"].items() if key in ("pretrained", "architecture")}
        try:
            return open_architecture(ModelConfig.model_validate(own | {"implementation": implementation}))
        except (BroadloomError, ValidationError) as error:
            self.model_problem = f"The model couldn't be read: {error}"
            return None

    def _nested(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        sections = list(Config.model_fields)
        for key in sorted(self._ours, key=lambda key: sections.index(key.partition(".")[0])):
            *parents, name = key.split(".")
            section = config
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = copy(self._ours[key])
        return config


def source(path: str, **keys: Any) -> dict[str, Any]:
    """One of `data.train`, without the keys that say nothing."""
    keys["fields"] = {usual: own for usual, own in keys.get("fields", {}).items() if own not in (None, "", usual)}
    return {"path": path} | {key: value for key, value in keys.items() if value}


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A key that is left empty is as good as absent."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else name)
    elif value not in (None, "", []):
        yield key, value


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."
