"""Rewrite the tables of config.md from the schema: `python docs/write_config_reference.py`."""

import json
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from broadloom.config.keys import all_keys, section_in
from broadloom.config.schema import Config
from broadloom.config.values import Section

PAGE = Path(__file__).with_name("config.md")
MARKER = "<!-- docs/write_config_reference.py writes the rest of this page from the schema. -->"

NOUNS = {int: "integer", float: "number", str: "text", bool: "true or false", Path: "path", dict: "mapping"}
NOUNS |= {date: "date"}


def page() -> str:
    sections = {Config: ("Top level", None)}
    for key, field in all_keys():
        if section := section_in(field.annotation):
            title = f"A {noun(section)}" if get_origin(field.annotation) is tuple else f"`{key}`"
            sections.setdefault(section, (title, field.description if "`" in title else None))
    tables = ["\n".join(table(section, *heading)) for section, heading in sections.items()]
    return "\n\n".join([PAGE.read_text().partition(MARKER)[0] + MARKER, *tables]) + "\n"


def table(section: type[Section], title: str, description: str | None) -> Iterator[str]:
    yield f"## {title}\n"
    if description:
        yield f"{description}\n"
    yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
    for name, field in section.model_fields.items():
        if not section_in(field.annotation) or get_origin(field.annotation) is tuple:
            meaning = " ".join((field.description or "").split()).replace("|", "\\|")
            yield f"| `{name}` | {kind(field.annotation)} | {default(field)} | {meaning} |"


def noun(section: type[Section]) -> str:
    return section.__name__.removesuffix("Config").lower()


def kind(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if plain := NOUNS.get(origin or annotation):
        return plain
    if origin is None:
        return f"[{noun(annotation)}](#a-{noun(annotation)})"
    if origin is Annotated:
        return kind(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is tuple:
        return f"list of {kind(arguments[0])}" if Ellipsis in arguments else f"{len(arguments)} {kind(arguments[0])}s"
    return " or ".join(kind(argument) for argument in arguments if argument is not NoneType)


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, (), {}):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


if __name__ == "__main__":
    PAGE.write_text(page())
