"""Turns a record of a known shape into what the tokenizer takes."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.config.schema import RowFormat
from broadloom.data.records.formats import Fields
from broadloom.data.records.turns import Message, RecordError, as_list, brief, checked_size, to_messages, to_tools
from broadloom.data.rows import IGNORED
from broadloom.text import Completion, Conversation, Example, Refusal

LARGEST_TOKEN = 2**31 - 1
LARGEST_EXAMPLE = 2**22  # characters, about a million tokens. An example is tokenised whole, at 200 bytes a token.

EMPTY = Refusal("empty text or answer")
NO_TARGET = Refusal("no token to train on")

Exchange = Conversation | Completion
Pair = tuple[Exchange, Exchange]  # chosen, rejected


@dataclass(frozen=True)
class Document:
    blocks: Iterator[str]


Sample = Document | Exchange | Pair | Example | Refusal


def to_sample(fields: Fields, shape: RowFormat) -> tuple[Sample, int]:
    """The record's sample, and its size in characters or tokens. A document's size shows only as it is read."""
    sample = _CONVERTERS[shape](fields)
    if isinstance(sample, Document | Refusal):
        return sample, 0
    if isinstance(sample, Example):
        return sample, len(sample.ids)
    size = sum(map(_size, sample if isinstance(sample, tuple) else [sample]))
    return (sample, size) if size <= LARGEST_EXAMPLE else (Refusal(f"over {LARGEST_EXAMPLE:,} characters"), 0)


def _size(exchange: Exchange) -> int:
    if isinstance(exchange, Completion):
        return checked_size([exchange.prompt, exchange.completion])
    return checked_size([exchange.messages, exchange.tools])


def _text(fields: Fields, field: str, required: bool = True) -> str:
    value = fields.require(field) if required else fields.get(field)
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    raise RecordError(f"`{fields.name(field)}` must be text, not {brief(value)}.")


def _turns(fields: Fields, field: str, role: str | None = None) -> list[Message]:
    """A field's turns. Given a role, the field may also be one turn's plain text."""
    value = fields.require(field)
    if role and not isinstance(value, list | dict):
        return [{"role": role, "content": text}] if (text := _text(fields, field)) else []
    return to_messages(value or [], fields.name(field), fields.name("role"), fields.name("content"))


def _conversation(fields: Fields, prompt: list[Message], rest: list[Message]) -> Conversation:
    """Adds the record's `system` and `tools`. No turn of `prompt` is trained."""
    has_system = any(turn["role"] == "system" for turn in [*prompt, *rest][:1])
    if not has_system and (system := _text(fields, "system", required=False)):
        prompt = [{"role": "system", "content": system}, *prompt]
    return Conversation([*prompt, *rest], to_tools(fields.get("tools")), len(prompt))


def _document(fields: Fields) -> Sample:
    if isinstance(blocks := fields.require("text"), Iterator):
        return Document(blocks)
    text = _text(fields, "text")
    return Document(iter([text])) if checked_size(text) else EMPTY


def _chat(fields: Fields, field: str) -> Sample:
    turns = _turns(fields, field)
    return _conversation(fields, [], turns) if turns else EMPTY


def _instruction(fields: Fields) -> list[Message]:
    """Alpaca's earlier rounds, then its instruction and input as one turn."""
    turns = []
    for exchange in as_list(fields.get("history") or [], fields.name("history")):
        if not (isinstance(exchange, list) and len(exchange) == 2 and all(isinstance(part, str) for part in exchange)):
            raise RecordError(f"each entry of `{fields.name('history')}` must be a list of a question and its answer.")
        turns += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    parts = (_text(fields, "instruction"), _text(fields, "input", required=False))
    return [*turns, {"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _alpaca(fields: Fields) -> Sample:
    answer = _turns(fields, "output", "assistant")
    return _conversation(fields, [], _instruction(fields) + answer) if answer else EMPTY


def _is_plain(fields: Fields, *names: str) -> bool:
    """Whether these fields are bare strings, which take no chat template."""
    needs_template = fields.get("system") or fields.get("tools")
    return not needs_template and not any(isinstance(fields.get(name), list | dict) for name in names)


def _after_prompt(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Some data sets repeat the prompt, or have a fuller one, at the start of the answer's list."""
    return answer if answer[0]["role"] in ("system", "user") else prompt + answer


def _completion(fields: Fields) -> Sample:
    if _is_plain(fields, "prompt", "completion"):
        answer = _text(fields, "completion")
        return Completion(_text(fields, "prompt"), answer) if answer else EMPTY
    prompt, turns = _turns(fields, "prompt", "user"), _turns(fields, "completion", "assistant")
    if not turns:
        return EMPTY
    return _conversation(fields, prompt, turns[len(prompt) :] if turns[: len(prompt)] == prompt else turns)


def _preference(fields: Fields) -> Sample:
    chosen, rejected = _turns(fields, "chosen", "assistant"), _turns(fields, "rejected", "assistant")
    if not (chosen and rejected):
        return EMPTY
    if chosen == rejected:
        return Refusal("chosen and rejected are the same")
    if fields.get("prompt") or not any(map(fields.get, ("conversations", "messages", "instruction"))):
        if _is_plain(fields, "prompt", "chosen", "rejected"):
            return _plain_preference(_text(fields, "prompt", False), chosen[0]["content"], rejected[0]["content"])
        prompt = _turns(fields, "prompt", "user") if fields.has("prompt") else []
    elif fields.get("instruction"):
        prompt = _instruction(fields)
    else:
        prompt = _turns(fields, "conversations" if fields.get("conversations") else "messages")

    chosen, rejected = _after_prompt(prompt, chosen), _after_prompt(prompt, rejected)
    shared = next((i for i, turn in enumerate(chosen) if rejected[i : i + 1] != [turn]), len(chosen))
    if not shared or any(not turns[shared:] or turns[shared]["role"] != "assistant" for turns in (chosen, rejected)):
        return Refusal("chosen and rejected aren't two answers to one prompt")
    prompt = chosen[:shared]
    return _conversation(fields, prompt, chosen[shared:]), _conversation(fields, prompt, rejected[shared:])


def _plain_preference(prompt: str, chosen: str, rejected: str) -> Sample:
    if not prompt:
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
        # Ending the prompt before a space keeps a word that both answers begin with in one piece.
        last_space = re.match(r"(?s).*\S(?=\s)", shared)
        prompt = last_space.group() if last_space else shared
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt:
        return Refusal("no prompt, and no shared start to serve as one. Name it with `fields: {prompt: ...}`")
    return Completion(prompt, chosen), Completion(prompt, rejected)


def _integers(value: Any, name: str) -> NDArray[np.int64]:
    values = as_list(value or [], name)
    if not set(map(type, values)) <= {int} or (values and not IGNORED <= min(values) <= max(values) <= LARGEST_TOKEN):
        raise RecordError(f"`{name}` must be a flat list of whole numbers from 0 to {LARGEST_TOKEN:,}.")
    return np.array(values, dtype=np.int64)


def _tokenised(fields: Fields) -> Sample:
    ids = _integers(fields.require("input_ids"), fields.name("input_ids"))
    labels = ids if fields.get("labels") is None else _integers(fields.get("labels"), fields.name("labels"))
    if (ids < 0).any():
        raise RecordError(f"`{fields.name('input_ids')}` holds the negative id {ids.min()}.")
    targets = labels != IGNORED
    if len(labels) != len(ids) or (labels != ids)[targets].any():
        raise RecordError(f"each of `{fields.name('labels')}` must be its own token's id, unshifted, or {IGNORED}.")
    if fields.get("attention_mask") is not None:
        real = _integers(fields.get("attention_mask"), fields.name("attention_mask")) != 0
        if len(real) != len(ids):
            raise RecordError(f"`{fields.name('attention_mask')}` must have one entry for each token.")
        ids, targets = ids[real], targets[real]
    targets[:1] = False
    return Example(ids.astype(np.uint32), targets) if targets.any() else NO_TARGET


_CONVERTERS: dict[RowFormat, Callable[[Fields], Sample]] = {
    "text": _document,
    "chat": lambda fields: _chat(fields, "messages"),
    "sharegpt": lambda fields: _chat(fields, "conversations"),
    "alpaca": _alpaca,
    "completion": _completion,
    "preference": _preference,
    "tokenised": _tokenised,
}
