"""Prompts for a model to answer, each with its record's other fields for the rewards. They are held in memory."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.config.schema import Source
from broadloom.data.cache import digest
from broadloom.data.findings import Findings
from broadloom.data.order import InOrder
from broadloom.data.readers.containers import read_records
from broadloom.data.readers.files import container_of, find_files
from broadloom.data.readers.record import Record
from broadloom.data.records.fields import TURN_FIELDS, Fields, RecordError, check_mapping, column_names
from broadloom.data.records.samples import to_prompt
from broadloom.data.rows import Rows, RowSet
from broadloom.data.tokens.corpus import CorpusLoader
from broadloom.errors import BroadloomError
from broadloom.text import Conversation

RESERVED = ("prompts", "completions", "completion_ids")  # the keywords that every reward function is given


@dataclass(frozen=True)
class Prompt:
    tokens: NDArray[np.int64]
    content: str | list[dict[str, Any]]  # a text, or messages
    fields: dict[str, Any]
    place: str

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.content, str)


class Prompts:
    """A layout with a row for each prompt, in which it is a document of its own."""

    pairs = 0

    def __init__(self, prompts: Sequence[Prompt], end_token: int) -> None:
        self.prompts, self._end_token, self.findings = prompts, end_token, Findings()
        self.length, self.tokens = len(prompts), sum(len(prompt.tokens) for prompt in prompts)
        self.field_names = {name for prompt in prompts for name in prompt.fields}
        contents = (digest([one.tokens.tolist(), json.dumps(one.fields, default=str)]) for one in prompts)
        self.fingerprint = digest(list(contents))

    def fill(self, index: int, rows: Rows, row: int, first_pair: int) -> int:
        tokens = self.prompts[index].tokens
        span = row, slice(len(tokens))
        rows.tokens[span], rows.positions[span] = tokens, np.arange(len(tokens))
        rows.labels[span] = np.append(tokens[1:], self._end_token)
        return len(tokens)


def prompts_at(rows: RowSet, span: range) -> list[Prompt]:
    """Those of the span that lie before the end. Each has every field of the whole set, with None for one it lacks."""
    assert isinstance(rows, InOrder)
    layouts = [layout for layout in rows.layouts if isinstance(layout, Prompts)]
    blank = dict.fromkeys(sorted({name for layout in layouts for name in layout.field_names}))
    found = (
        layouts[source].prompts[index] for source, index in map(rows.locate, range(rows.length)[span.start : span.stop])
    )
    return [replace(prompt, fields=blank | prompt.fields) for prompt in found]


def read_prompts(source: Source, loader: CorpusLoader, longest: int, chat: bool) -> tuple[list[Prompt], Findings]:
    """Those of at most `longest` tokens. With `chat`, a plain text becomes the user's message."""
    check_mapping(source)
    prompts, findings = [], Findings()
    for prompt in itertools.islice(_prompts(source, loader, chat), source.limit):
        if not prompt.content or not len(prompt.tokens):
            findings.drop("the prompt is empty", prompt.place)
        elif len(prompt.tokens) > longest:
            remedy = "Raise data.sequence_length, or lower grpo.max_new_tokens"
            findings.drop(f"over {longest:,} tokens, which leaves no room for the answer. {remedy}", prompt.place)
        else:
            prompts.append(prompt)
    return prompts, findings


def _prompts(source: Source, loader: CorpusLoader, chat: bool) -> Iterator[Prompt]:
    for record, place in _records(source, loader):
        try:
            views = Fields(record, source.fields, source.ignore).each()
            yield from [_prompt(fields, place, source, loader, chat) for fields in views]
        except (RecordError, BroadloomError) as error:
            raise BroadloomError(f"{place}: {error}") from None


def _prompt(fields: Fields, place: str, source: Source, loader: CorpusLoader, chat: bool) -> Prompt:
    request, answer = to_prompt(fields, source.format, chat)
    others = {name: value for name, value in fields.record.items() if name not in (*fields.used, *source.ignore)}
    for name in source.fields.keys() - TURN_FIELDS:
        fields.require(name)
        if not fields.used.keys() >= set(fields.paths_of(name)):
            others[name] = fields.peek(name)
    if taken := [name for name in RESERVED if name in others]:
        raise RecordError(f"rewards are given their own `{taken[0]}`. Rename this field, or set `ignore: {taken}`.")
    others = others if answer is None else {"answer": answer} | others
    if not isinstance(request, Conversation):
        return Prompt(np.array(loader.tokenizer.encode(request), np.int64), request, others, place)
    request = replace(request, reasoning=source.reasoning or "template", date=loader.date)
    tokens = loader.tokenizer.encode_chat(request) if request.messages else []
    return Prompt(np.array(tokens, np.int64), [dict(turn) for turn in request.messages], others, place)


def _records(source: Source, loader: CorpusLoader) -> Iterator[Record]:
    if source.path in loader.in_memory:
        yield from loader.in_memory[source.path].records()
        return
    try:
        for path in find_files(source):
            if container_of(path) in ("text", "tokens"):
                raise BroadloomError(f"{path} has no records. Give prompts as JSON Lines, JSON, CSV or Parquet.")
            with path.open("rb") as file:
                yield from read_records(file, path, source, column_names(source))
    except OSError as error:
        raise BroadloomError(f"{error.filename or source.path} can't be read: {error.strerror}.") from None
