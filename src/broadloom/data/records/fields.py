"""A record's values under their usual names, and a note of which of them were read."""

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

from broadloom.config.schema import RowFormat, Source
from broadloom.errors import BroadloomError, suggestion

# The fields that mark each format. Where a record has those of several, the earlier format is taken.
MARKS: dict[RowFormat, tuple[str, ...]] = {
    "preference": ("chosen", "rejected"),
    "chat": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
    "tokenised": ("input_ids",),
}
MARKING_FIELDS = tuple(name for marks in MARKS.values() for name in marks)
TURN_FIELDS = ("role", "content", "weight", "reasoning_content")
FIELDS = (
    *MARKING_FIELDS,
    *("system", "tools", "input", "history", "question", "label", "chat_template_kwargs"),
    *("labels", "loss_mask", "attention_mask", "position_ids", "seq_lengths"),
    *TURN_FIELDS,
)
OTHER_SPELLINGS = {"tools": ("functions",), "question": ("query", "problem"), "label": ("kto_tag",)}
MISSING: Any = object()

FieldMap = Mapping[str, str | tuple[str, ...]]  # from a usual name to a path, or to several whose texts are joined


class RecordError(Exception):
    """A fault in one record. Whoever catches it adds the place."""


def brief(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return repr(value)[:60]


def is_blank(value: Any) -> bool:
    """pandas writes NaN, which alone differs from itself, for an empty cell."""
    return not value if isinstance(value, (str, list, dict)) else value is None or value != value


def leaves(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict | list | tuple):
            waiting += item.values() if isinstance(item, dict) else item
        elif not is_blank(item):
            yield item


def as_paths(paths: str | tuple[str, ...]) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths


def check_mapping(source: Source) -> None:
    for field, paths in source.fields.items():
        if field not in FIELDS:
            raise BroadloomError(
                f"{source.path}: `fields` can't map `{field}`.{suggestion(field, FIELDS)} The usual name goes first "
                f"and the file's second, as in `{{text: content}}`. The usual names are {', '.join(FIELDS)}."
            )
        if both := set(as_paths(paths)) & set(source.ignore):
            raise BroadloomError(f"{source.path}: `{both.pop()}` is in both `fields` and `ignore`. Remove one.")
    paths = tuple(path for paths in source.fields.values() for path in as_paths(paths))
    if len({path.partition(".*")[0] for path in paths if ".*" in path}) > 1:
        raise BroadloomError(f"{source.path}: every `*` in `fields` must stand for the items of the same list.")


def column_names(source: Source) -> list[str]:
    """The names that show a table's header."""
    usual = [field for field in FIELDS if field not in source.fields]
    return usual + [path.partition(".*")[0] for paths in source.fields.values() for path in as_paths(paths)]


class Fields:
    """A view of a record through a source's mapping. A path like `a.0.b` reaches inside it."""

    def __init__(self, record: Any, mapping: FieldMap, ignore: Collection[str] = ()) -> None:
        if not isinstance(record, dict):
            raise RecordError(f'a record must be an object, such as {{"text": "..."}}, not {brief(record)}.')
        self.record = record
        self.mapping = mapping
        self.ignore = ignore
        self.used: dict[str, Any] = {}  # by path
        self._places = _places(tuple(record), tuple(mapping.items()), tuple(ignore))

    def paths_of(self, field: str) -> tuple[str, ...]:
        paths = self._places.get(field, ())
        if len(paths) < 2 or field in self.mapping:
            return paths
        return (next((key for key in paths if not is_blank(self.record[key])), paths[0]),)

    def name(self, field: str) -> str:
        return "` and `".join(self.paths_of(field)) or field

    def has(self, field: str) -> bool:
        return field in self._places and any(self.at(path) is not MISSING for path in self._places[field])

    def require(self, field: str) -> None:
        if not self.has(field):
            raise RecordError(f"the record has no `{self.name(field)}`. Its fields are {self.listing()}.")

    def peek(self, field: str) -> Any:
        """A field's value, or None. Looking doesn't count as using it."""
        return self._value(field, {}) if field in self._places else None

    def take(self, field: str, required: bool = False) -> Any:
        value = self._value(field, self.used) if field in self._places else None
        if value is None and required:
            self.require(field)
        return value

    def take_usual(self) -> None:
        """For a record that is dropped, perhaps before all of its fields came to be read."""
        self.used |= {path: self.at(path) for field in FIELDS for path in self.paths_of(field)}

    def _value(self, field: str, used: dict[str, Any]) -> Any:
        values = []
        for path in self.paths_of(field):
            if (value := self.at(path)) is not MISSING and value is not None and value == value:
                values.append(used.setdefault(path, value))
        if len(values) < 2:
            return values[0] if values else None
        if not all(type(value) in (str, int) for value in values):
            raise RecordError(f"`{self.name(field)}` can only be joined if each is text.")
        return "\n\n".join(filter(None, map(str, values)))

    def at(self, path: str) -> Any:
        value = self.record
        if path in value:
            return value[path]
        for step in path.split("."):
            if isinstance(value, dict) and step in value:
                value = value[step]
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return MISSING
        return value

    def each(self) -> list["Fields"]:
        """The record itself, or one view of it for each item of the list that a path like `a.*.b` runs through."""
        if not self.mapping:
            return [self]
        mapping = {field: as_paths(paths) for field, paths in self.mapping.items()}
        outer = next((path.partition(".*")[0] for paths in mapping.values() for path in paths if ".*" in path), None)
        if outer is None:
            return [self]
        items = self.at(outer)
        if items is MISSING or not (is_blank(items) or isinstance(items, list)):
            raise RecordError(f"the record has no list `{outer}`. Its fields are {self.listing()}.")
        views = []
        for index in range(0 if is_blank(items) else len(items)):
            own = {
                field: tuple(path.replace(".*", f".{index}", 1) for path in paths) for field, paths in mapping.items()
            }
            views.append(Fields(self.record, own, self.ignore))
            views[-1].used = self.used
        return views

    def unused(self) -> Iterator[tuple[str, Any]]:
        """What holds something and wasn't taken, by a path in which `*` stands for any item of a list."""
        return self._unused(self.record, "", "")

    def _unused(self, value: Any, path: str, shown: str) -> Iterator[tuple[str, Any]]:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            inner, name = f"{path}{key}", f"{shown}{key}" if isinstance(value, dict) else f"{shown}*"
            if inner in self.used or name in self.ignore or is_blank(item):
                continue
            if self.mapping and isinstance(item, dict | list) and inner in self._entered:
                yield from self._unused(item, f"{inner}.", f"{name}.")
            else:
                yield name, item

    @cached_property
    def _entered(self) -> set[str]:
        """The objects and lists of which a part was taken."""
        return {path[:at] for path in self.used for at, character in enumerate(path) if character == "."}

    @cached_property
    def used_text(self) -> str:
        return "\n".join(leaf for leaf in leaves(self.used) if isinstance(leaf, str))

    def paths(self) -> list[str]:
        """The record's keys, and those one level down."""
        return [path for name, value in self.record.items() if name not in self.ignore for path in _paths(name, value)]

    def listing(self) -> str:
        return ", ".join(f"`{path[:60]}`" for path in self.paths()[:20]) or "none"


@lru_cache(maxsize=256)  # a file's records mostly have the same keys
def _places(
    keys: tuple[str, ...], mapping: tuple[tuple[str, str | tuple[str, ...]], ...], ignore: tuple[str, ...]
) -> dict[str, tuple[str, ...]]:
    """Where each field may be: at its mapped paths, or else at a key that spells its name in any case."""
    mapped = {field: as_paths(paths) for field, paths in mapping}
    # A key that the mapping gives another meaning has only that one.
    taken = {*ignore, *(path for field, paths in mapped.items() if field not in TURN_FIELDS for path in paths)}
    free = [key for key in keys if key not in taken]
    places: dict[str, tuple[str, ...]] = {key.strip().lower(): (key,) for key in free} | {key: (key,) for key in free}
    for field, others in OTHER_SPELLINGS.items():
        if found := tuple(key for name in (field, *others) for key in places.get(name, ())):
            places[field] = found
    return places | mapped


def _paths(path: str, value: Any) -> Iterator[str]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        path, value = f"{path}.*", value[0]
    yield from (f"{path}.{key}" for key in value) if isinstance(value, dict) and value else [path]
