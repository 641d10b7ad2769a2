"""YAML read into plain values that remember their lines.

Scalars follow YAML 1.2, so `1e-4` is a number and `no` is text. Digits after a leading zero stay text, and the schema
decides whether they are a name or a decimal number.

PyYAML parses, and this module builds the values. ruamel.yaml knows lines too, but would need as much code around it: it
reads `007` as 7, sets no limit on nesting or aliases, lets unknown tags through, and names a repeated key only in part.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from broadloom.errors import BroadloomError

MAX_BYTES = 2**21
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded

KeyPath = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": (r"~|null|Null|NULL|", lambda _: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": (r"[-+]?(0|[1-9](_?[0-9]){0,99})", int),
    "float": (r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", float),
}


class _Composer(yaml.BaseLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _too_deep(self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Writer(yaml.SafeDumper):
    """Quotes whatever either version of YAML would take for something other than text."""


for _kind, (_pattern, _) in _SCALARS.items():
    for _reader in (_Composer, _Writer):
        _reader.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_pattern})\\Z"), None)


@dataclass
class Document:
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)  # list items are keyed by their index, as text


def read_yaml(path: Path, repeats: bool = False) -> Document:
    """With `repeats`, a key may be given twice and the last one counts, as other programs have it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BroadloomError(f"{path}: can't read the config: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise BroadloomError(f"{path}: a config may have {MAX_BYTES >> 20} MiB at most. Is this the right file?")
    return parse_yaml(content, str(path), repeats)


def parse_yaml(content: str | bytes, origin: str, repeats: bool = False) -> Document:
    try:
        root = yaml.compose(content, _Composer)
        builder = _Builder(repeats)
        return Document(builder.build(root, ()), builder.lines) if root else Document()
    except yaml.MarkedYAMLError as error:
        raise BroadloomError(_explain(error, origin)) from None
    except yaml.reader.ReaderError as error:
        raise BroadloomError(f"{origin}: isn't UTF-8 text: {error.reason} at position {error.position}.") from None


def parse_scalar(text: str) -> Any:
    """What `text` means as an unquoted value."""
    return next((convert(text) for pattern, convert in _SCALARS.values() if re.fullmatch(pattern, text)), text)


def write_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Writer, sort_keys=False, width=120)


class _Builder:
    def __init__(self, repeats: bool) -> None:
        self.repeats = repeats
        self.lines: dict[KeyPath, int] = {}
        self.values = 0

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise _problem(f"expands to more than {MAX_VALUES:,} values. Use fewer aliases", node.start_mark)
        if depth > MAX_DEPTH:
            raise _too_deep(node.start_mark)
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG + "map":
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG + "seq":
            self.lines |= {(*path, str(index)): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self.build(item, (*path, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and node.tag == _TAG + "str":
            return node.value
        if isinstance(node, yaml.ScalarNode) and node.tag.removeprefix(_TAG) in _SCALARS:
            return parse_scalar(node.value)
        raise _problem(f"the tag {node.tag} isn't allowed. Write a plain value", node.start_mark)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        seen: dict[str, int] = {}
        # A mapping's own keys win over those it merges in with `<<`, so they come last.
        for key, value in sorted(node.value, key=lambda entry: entry[0].value != "<<"):
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a key must be a word. Put text that starts with { or [ in quotes", key.start_mark)
            if key.value in seen and not self.repeats:
                name = ".".join((*path, key.value))
                raise _problem(f"{name}: given twice, first on line {seen[key.value]}. Keep one", key.start_mark)
            seen[key.value] = key.start_mark.line + 1
            if key.value == "<<":
                result |= self._merged(value, path, depth)
            else:
                self.lines[(*path, key.value)] = seen[key.value]
                result[key.value] = self.build(value, (*path, key.value), depth)
        return result

    def _merged(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for part in reversed(node.value if isinstance(node, yaml.SequenceNode) else [node]):
            if not isinstance(part, yaml.MappingNode):
                raise _problem("only mappings can be merged with <<", part.start_mark)
            result |= self.build(part, path, depth)
        return result


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _too_deep(mark: Any) -> yaml.MarkedYAMLError:
    return _problem(f"nested more than {MAX_DEPTH} levels deep, or an alias contains itself", mark)


def _explain(error: yaml.MarkedYAMLError, origin: str) -> str:
    mark = error.problem_mark or error.context_mark
    message = f"{origin}:{mark.line + 1 if mark else 1}: {error.problem}"
    if error.context and error.context_mark:
        message += f" ({error.context} on line {error.context_mark.line + 1})"
    if "'\\t'" in message:
        return f"{message}. Indent with spaces, not tabs."
    if "mapping values" in message or "<block mapping start>" in message:
        return f"{message}. Check the indentation, and that here and above a plain space follows each key's colon."
    if "alias" in (error.context or "") or "undefined alias" in message:
        return f"{message}. Put a path that starts with * in quotes."
    if "double-quoted" in (error.context or "") and "escape" in message:
        return f"{message}. Put text with backslashes in single quotes."
    return f"{message}."
