"""From a file or a dict, plus overrides, to a checked `Config`. Later settings win: defaults, file, overrides."""

import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from broadloom.config.adapters import with_adapter
from broadloom.config.checks import contradictions, idle_settings
from broadloom.config.document import KeyPath, parse_scalar, parse_yaml, read_yaml, write_yaml
from broadloom.config.keys import advice_for_unknown, other_trainer
from broadloom.config.schema import Config, Source
from broadloom.config.values import named_sources, source_list
from broadloom.errors import BroadloomError, ConfigError

logger = logging.getLogger(__name__)

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_MAX_PROBLEMS_SHOWN = 10
_SOURCE_LISTS = {"train": source_list, "validation": named_sources}


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read and check a config. Each override is `KEY=VALUE`, with a dotted key."""
    with open_config(source, overrides) as config:
        return config


@contextmanager
def open_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Iterator[Config]:
    """Load a config, and add the file and line to any `ConfigError` raised while it is in use."""
    draft = _read(source)
    for override in overrides:
        draft.override(override)
    config = _validate(draft)
    if not isinstance(source, Config):
        for idle in idle_settings(config):
            logger.warning(draft.describe(idle))
    try:
        yield config
    except ConfigError as error:
        if draft.describe(error) == str(error):
            raise
        raise BroadloomError(draft.describe(error)) from None


def load_source(text: str) -> Source:
    """A source as given on the command line: a path, or its keys in YAML, such as `{path: a, format: chat}`."""
    values = parse_yaml(text, "DATA").value if text.startswith("{") else {"path": text}
    try:
        return Source.model_validate(values)
    except ValidationError as error:
        problem = _problems(error.errors(), within=("data", "validation"))[0]
        raise BroadloomError(f"DATA: {problem}") from None


def dump_config(config: Config) -> str:
    """YAML with every key spelt out, which loads back as the same config."""
    return write_yaml(config.model_dump(mode="json"))


@dataclass
class _Draft:
    """Settings that aren't checked yet, and where each came from."""

    values: dict[str, Any]
    places: dict[KeyPath, str] = field(default_factory=dict)

    def override(self, override: str) -> None:
        key, equals, text = override.partition("=")
        path = tuple(key.strip().split("."))
        if not equals or not all(path):
            raise BroadloomError(f"{override!r} isn't an override. Write KEY=VALUE, such as optimizer.lr=1e-4.")
        place = "command line"
        # Only lists, mappings and quoted text go through YAML, so a path may hold * or #.
        value = parse_yaml(text, f"{place}: {key}").value if text.startswith(tuple("[{'\"")) else parse_scalar(text)
        try:
            self.values = _replaced(_with_sources_spelt_out(self.values, path), path, value)
        except LookupError as error:
            raise BroadloomError(f"{place}: {key}: {error.args[0]}") from None
        self.places = {known: where for known, where in self.places.items() if known[: len(path)] != path}
        for length in range(1, len(path) + 1):
            self.places.setdefault(path[:length], place)

    def describe(self, error: ConfigError) -> str:
        # A shorthand leaves out levels of the full key, so parts that the source lacks are passed over.
        path: KeyPath = ()
        for part in error.key.split("."):
            if (*path, part) in self.places:
                path = (*path, part)
        place = self.places.get((error.key,)) or self.places.get(path)
        return f"{place}: {error}" if place else str(error)


def _read(source: ConfigSource) -> _Draft:
    if isinstance(source, Config | Mapping):
        return _Draft(_plain(source))
    document = read_yaml(Path(source))
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "isn't a mapping of keys to values"
        raise BroadloomError(f"{source}:1: the config {found}. It needs output, model, data and training.")
    if trainer := other_trainer(document.value):
        command = shlex.join(["broadloom", "import", str(source)])
        raise BroadloomError(f"{source} is a config for {trainer}. Translate it first: {command} > run.yaml")
    places = {path: f"{source}:{line}" for path, line in document.lines.items()}
    return _Draft(document.value, {(): str(source)} | places)


def _plain(value: Any) -> Any:
    """A copy made of what YAML would give."""
    if isinstance(value, BaseModel):
        return _plain(dict(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _with_sources_spelt_out(values: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    """Rewrites the sources that `path` leads into, so that it reaches them under any shorthand."""
    data = values.get("data")
    if len(path) < 3 or path[0] != "data" or path[1] not in _SOURCE_LISTS or not isinstance(data, dict):
        return values
    given = data.get(path[1])
    sources: Any = _SOURCE_LISTS[path[1]](given)
    if path[2].isdecimal():
        return _replaced(values, path[:2], sources)
    if path[1] == "validation" and isinstance(given, dict) and "path" not in given:
        return _replaced(values, path[:2], dict(zip(given, source_list(list(given.values())), strict=True)))
    return _replaced(values, path[:2], sources[0]) if len(sources) == 1 and path[2] in Source.model_fields else values


def _replaced(holder: Any, path: KeyPath, value: Any) -> Any:
    if not path:
        return value
    part, rest = path[0], path[1:]
    if isinstance(holder, list):
        if not part.isdecimal() or int(part) >= len(holder):
            raise LookupError(f"{part} isn't an index of this list, which has {len(holder)} items counted from 0.")
        return [_replaced(item, rest, value) if index == int(part) else item for index, item in enumerate(holder)]
    if holder is not None and not isinstance(holder, dict):
        if part == "0":  # a list of one may be written as just that one
            return _replaced([holder], path, value)
        raise LookupError(f"can't set {part} inside the single value {holder!r}. Replace that value as a whole.")
    holder = holder or {}
    return holder | {part: _replaced(holder.get(part), rest, value)}


def _validate(draft: _Draft) -> Config:
    # With these sections present, what is missing is named by its full key.
    required: dict[str, Any] = {name: {} for name in ("model", "data", "training") if draft.values.get(name) is None}
    try:
        config = Config.model_validate(draft.values | required)
        config = config.model_copy(update={"model": with_adapter(config.model)})
    except ValidationError as error:
        problems = _problems(error.errors())
    except ConfigError as error:
        problems = [error]
    else:
        problems = list(contradictions(config))
    if problems:
        raise BroadloomError("\n".join(draft.describe(problem) for problem in problems[:_MAX_PROBLEMS_SHOWN]))
    return config


def _problems(details: list[ErrorDetails], within: KeyPath = ()) -> list[ConfigError]:
    # A misspelt key also leaves the right one missing, which would only repeat the news.
    details = [detail for detail in details if detail["type"] != "missing"] or details
    paths = [tuple(map(str, detail["loc"])) for detail in details]
    return [
        ConfigError(".".join(path), _explain(detail, within + path))
        for detail, path in zip(details, paths, strict=True)
    ]


def _explain(detail: ErrorDetails, path: KeyPath) -> str:
    kind, found = detail["type"], detail["input"]
    if kind == "extra_forbidden":
        return f"unknown key. {advice_for_unknown(path[:-1], path[-1])}"
    if kind == "missing":
        return "this is required."
    if kind == "value_error":
        return f"{detail['ctx']['error']}."
    if kind in ("string_type", "path_type"):
        return f"should be text, not {_shown(found)}." + (" Put it in quotes." if found is not None else "")
    expected = {
        "model_type": "should hold keys and values",
        "dict_type": "should hold keys and values",
        "tuple_type": "should be a list",
        "too_long": "should have fewer items",
        "int_parsing": "should be a whole number",
        "int_type": "should be a whole number",
        "int_from_float": "should be a whole number",
        "float_parsing": "should be a number",
        "float_type": "should be a number",
        "bool_parsing": "should be true or false",
        "bool_type": "should be true or false",
    }.get(kind, detail["msg"].removeprefix("Input ").removeprefix("String "))
    return f"{expected}, not {_shown(found)}."


def _shown(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
