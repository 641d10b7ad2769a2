"""Works out what a file's records are, and whether the objective can train on them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from broadloom.config.schema import Objective, RowFormat, Source
from broadloom.data.records.turns import RecordError, as_list, brief
from broadloom.errors import BroadloomError, suggestion

# The fields that mark each shape. Where a record has those of several, the earlier shape is taken.
MARKS: dict[RowFormat, tuple[str, ...]] = {
    "preference": ("chosen", "rejected"),
    "chat": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
    "tokenised": ("input_ids",),
}
OPTIONAL_FIELDS = ("system", "tools", "input", "history", "labels", "attention_mask", "role", "content")
FIELDS = (*(name for marks in MARKS.values() for name in marks), *OPTIONAL_FIELDS)

EXAMPLES: tuple[RowFormat, ...] = ("chat", "sharegpt", "alpaca", "completion")
ACCEPTED: dict[Objective, tuple[RowFormat, ...]] = {
    "pretrain": ("text", "tokenised"),
    "sft": (*EXAMPLES, "tokenised"),
    "dpo": ("preference",),
    "distill": (*EXAMPLES, "text", "tokenised"),
}
SPEAKER = re.compile(r"\.\*\.(role|from)$")
MISSING: Any = object()


class Fields:
    """A record's values under their usual names, through a source's mapping. A path like `a.0.b` reaches inside."""

    def __init__(self, record: Any, mapping: Mapping[str, str]) -> None:
        if not isinstance(record, dict):
            raise RecordError(f'a record must be an object, such as {{"text": "..."}}, not {brief(record)}.')
        self.record = record
        self.mapping = mapping

    def name(self, field: str) -> str:
        return self.mapping.get(field, field)

    def get(self, field: str, default: Any = None) -> Any:
        path, value = self.name(field), self.record
        if path in value:
            return value[path]
        for step in path.split("."):
            if isinstance(value, dict) and step in value:
                value = value[step]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return default
        return value

    def each(self) -> list["Fields"]:
        """The record itself, or one view of it for each item of the list that a path like `a.*.b` runs through."""
        field = next((field for field, path in self.mapping.items() if ".*" in path), None)
        if field is None:
            return [self]
        outer = self.name(field).partition(".*")[0]
        items = as_list(Fields(self.record, {}).require(outer) or [], outer)
        return [
            Fields(self.record, {field: path.replace(".*", f".{index}", 1) for field, path in self.mapping.items()})
            for index in range(len(items))
        ]

    def has(self, field: str) -> bool:
        return self.get(field, MISSING) is not MISSING

    def require(self, field: str) -> Any:
        if (value := self.get(field, MISSING)) is MISSING:
            raise RecordError(f"the record has no `{self.name(field)}`. Its fields are {self.listing()}.")
        return value

    def paths(self) -> list[str]:
        return [path for name, value in self.record.items() for path in _paths(name, value)]

    def listing(self) -> str:
        return ", ".join(f"`{path[:60]}`" for path in self.paths()[:20]) or "none"


def _paths(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        path, value = f"{path}.*", value[0]
    yield from (f"{path}.{key}" for key in value) if isinstance(value, dict) and value else [path]


def check_mapping(source: Source) -> None:
    for field in source.fields:
        if field not in FIELDS:
            raise BroadloomError(
                f"{source.path}: `fields` can't map `{field}`.{suggestion(field, FIELDS)} The usual name goes first "
                f"and the file's second, as in `{{text: content}}`. The usual names are {', '.join(FIELDS)}."
            )
    if len({path.partition(".*")[0] for path in source.fields.values() if ".*" in path}) > 1:
        raise BroadloomError(f"{source.path}: every `*` in `fields` must stand for the items of the same list.")


def column_names(source: Source) -> list[str]:
    return [source.fields.get(field, field).partition(".*")[0] for field in FIELDS]


def detect_shape(fields: Fields, source: Source, objective: Objective) -> RowFormat:
    """The shape of a file, from its first record."""
    for field in source.fields.keys() - {"role", "content"}:
        fields.require(field)
    present = [shape for shape, marks in MARKS.items() if all(map(fields.has, marks))]
    mapped = [shape for shape in present if source.fields.keys() & MARKS[shape]]
    candidates = [source.format] if source.format else mapped or present
    for shape in candidates:
        if shape in ACCEPTED[objective]:
            return shape
    if candidates:
        raise RecordError(_wrong_objective(candidates[0], objective))
    wanted = " or ".join("+".join(f"`{mark}`" for mark in MARKS[shape]) for shape in ACCEPTED[objective])
    raise RecordError(
        f"the record's fields are {fields.listing()}, and `objective: {objective}` needs {wanted}. "
        f"Map them, as in `{{path: {source.path}, fields: {{{_likely_mapping(fields, objective)}}}}}`."
    )


def _wrong_objective(shape: RowFormat, objective: Objective) -> str:
    suited = next(other for other, shapes in ACCEPTED.items() if shape in shapes)
    otherwise = {
        "pretrain": "name a field of plain text with `fields: {text: ...}`",
        "dpo": "give records with `chosen` and `rejected` answers",
    }.get(objective, "give records with `messages`, or with `prompt` and `completion`")
    if shape == "preference" and objective != "pretrain":
        otherwise = "train on the better answers with `fields: {completion: chosen}`"
    return f"this is {shape} data, and the objective is {objective}. Use the objective {suited}, or {otherwise}."


def _likely_mapping(fields: Fields, objective: Objective) -> str:
    """A guess for the user to confirm: nested fields that have a usual name, else the longest texts in order."""
    paths = fields.paths()
    nested = {last: path for path in paths if (last := path.rpartition(".")[2]) != path and last in FIELDS}
    if any(all(mark in nested or fields.has(mark) for mark in MARKS[shape]) for shape in ACCEPTED[objective]):
        return ", ".join(f"{field}: {path}" for field, path in nested.items())
    if objective in ("sft", "distill") and (turns := next(filter(SPEAKER.search, paths), None)):
        return f"messages: {turns.partition('.*.')[0]}"
    wanted = {"pretrain": ["text"], "dpo": ["prompt", "chosen", "rejected"]}.get(objective, ["prompt", "completion"])
    values = {path: Fields(fields.record, {}).get(path.replace(".*", ".0")) for path in paths}
    lengths = {path: len(value) for path, value in values.items() if isinstance(value, str)}
    longest = sorted(sorted(lengths, key=lengths.__getitem__)[-len(wanted) :], key=paths.index)
    return ", ".join(f"{field}: {path}" for field, path in zip(wanted, longest + ["..."] * len(wanted), strict=False))
