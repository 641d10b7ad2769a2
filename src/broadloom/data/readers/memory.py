"""Rows that a program holds in memory, read as a file's records are."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from broadloom.data.readers.record import DEEPEST_NESTING, TOO_DEEP, Record
from broadloom.errors import BroadloomError

RowData = Collection[Mapping[str, Any]]  # a list of dicts, or a `datasets.Dataset`


@dataclass(frozen=True)
class MemoryRows:
    name: str  # the argument that gave them, which stands where a file's path would
    rows: RowData

    def __post_init__(self) -> None:
        # They are read twice, for their hash and for their tokens, which a generator wouldn't survive.
        if isinstance(self.rows, str | Mapping) or not (
            isinstance(self.rows, Sized) and isinstance(self.rows, Iterable)
        ):
            raise BroadloomError(
                f"{self.name} must be a list of dicts or a `datasets.Dataset`, not a {type(self.rows).__name__}. "
                "Pick one split of a `DatasetDict`, call `list` on a generator, and put a path in the config."
            )

    def records(self) -> Iterator[Record]:
        is_table = hasattr(self.rows, "column_names")  # whose nested objects have a null for each key that they lack
        for index, row in enumerate(self.rows):
            place = f"{self.name}[{index}]"
            yield Record(_plain(row, place, is_table), place)

    def digest(self) -> str:
        content = hashlib.sha256()
        for record in self.records():
            content.update(json.dumps(record.fields, default=str).encode())
        return content.hexdigest()


def _plain(value: Any, place: str, is_table: bool, depth: int = 0) -> Any:
    """What the same row would be in a JSON file: arrays, tensors and tuples become lists."""
    if depth > DEEPEST_NESTING:
        raise BroadloomError(f"{place}: the record {TOO_DEEP}")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return str.__str__(value)  # the value of an enum's member
    if isinstance(value, Mapping):
        items = [(key, item) for key, item in value.items() if not (is_table and depth and item is None)]
        return {str(key): _plain(item, place, is_table, depth + 1) for key, item in items}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _plain(item, place, is_table, depth + 1) for item in value]
    return value
