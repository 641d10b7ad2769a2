"""Prompts and haystacks, read with the same readers as training data."""

import glob
import sysconfig
from collections.abc import Iterator
from typing import Any

from broadloom.config.schema import Source
from broadloom.data.readers.containers import read_records
from broadloom.data.readers.files import find_files
from broadloom.data.records.fields import MISSING, Fields, RecordError, brief
from broadloom.data.records.turns import to_messages, to_tools, to_variables
from broadloom.errors import BroadloomError
from broadloom.text import Conversation

LONGEST_HAYSTACK = 2**23  # characters


def read_prompts(path: str, field: str | None = None) -> list[str | Conversation]:
    """A prompt for each line of a text file, or for each record's `prompt` or `messages`."""
    prompts: list[str | Conversation] = []
    for record, place in _records(path, [field] if field else ["prompt", "messages"]):
        if (text := _whole_file(record)) is not None:
            prompts += [line for line in text.replace("\r\n", "\n").split("\n") if line.strip()]
            continue
        try:
            prompts.append(record if isinstance(record, str) else _prompt(Fields(record, {}), field))
        except RecordError as error:
            raise BroadloomError(f"{place}: {error}") from None
    if not prompts:
        raise BroadloomError(f"{path} holds no prompts.")
    return prompts


def read_haystack(path: str | None) -> str:
    """The start of a corpus as one text. By default, the sources of Python's own library."""
    texts, size = [], 0
    for record, place in _records(path or f"{glob.escape(sysconfig.get_path('stdlib'))}/[a-z]*.py", ["text"]):
        text = record.get("text") if isinstance(record, dict) else None
        if not isinstance(text, str | Iterator):
            raise BroadloomError(f"{place}: the record has no `text`. Give text files, or records with that field.")
        for block in [text] if isinstance(text, str) else text:
            texts.append(block)
            size += len(block)
            if size >= LONGEST_HAYSTACK:
                return "".join(texts)[:LONGEST_HAYSTACK]
        texts.append("\n")
    return "".join(texts)


def _records(path: str, names: list[str]) -> Iterator[tuple[Any, str]]:
    source = Source(path=path)
    for file in find_files(source):
        with file.open("rb") as handle:
            yield from read_records(handle, file, source, names)


def _whole_file(record: Any) -> str | None:
    """A text file comes as one record, whose text is an iterator of blocks."""
    return "".join(record["text"]) if isinstance(record, dict) and isinstance(record.get("text"), Iterator) else None


def _prompt(fields: Fields, field: str | None) -> str | Conversation:
    name = field or ("messages" if fields.peek("messages") else "prompt")
    if (value := fields.at(fields.name(name))) is MISSING:
        raise RecordError(f"the record has no `{name}`. Name one of its fields with --field: {fields.listing()}.")
    if isinstance(value, list):
        return Conversation(to_messages(value, name, fields), to_tools(fields), variables=to_variables(fields))
    if not isinstance(value, str):
        raise RecordError(f"`{name}` must be text or a list of messages, not {brief(value)}.")
    return value
