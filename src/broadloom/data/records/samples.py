"""Turns a record of a known format into what the tokenizer takes."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from broadloom.chat.messages import Message, as_flag
from broadloom.config.schema import RowFormat
from broadloom.data.readers.decoding import first_surrogate
from broadloom.data.readers.record import DEEPEST_NESTING, TOO_DEEP
from broadloom.data.records.fields import Fields, RecordError, brief, is_blank
from broadloom.data.records.tokenised import to_examples
from broadloom.data.records.turns import as_list, holds_turns, to_messages, to_tools, to_variables
from broadloom.text import Completion, Conversation, Example, Refusal

EMPTY = Refusal("empty text or answer")
MEDIA_FIELDS = ("image", "images", "video", "videos", "audio", "audios")
MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)")
CHAT_FIELDS = ("system", "tools", "reasoning_content", "chat_template_kwargs")  # which only a template can place
# Where a prompt to sample from may be, in each format or in any.
PROMPT_FIELDS: dict[RowFormat | None, tuple[str, ...]] = {
    None: ("prompt", "messages", "conversations", "instruction", "question", "text", "chosen"),
    "text": ("text",),
    "chat": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction",),
    "completion": ("prompt",),
    "preference": ("prompt", "instruction", "conversations", "messages", "question", "chosen"),
}

Exchange = Conversation | Completion
Pair = tuple[Exchange, Exchange]  # chosen, rejected


@dataclass(frozen=True)
class Document:
    blocks: Iterator[str]


Sample = Document | Exchange | Pair | Example | Refusal


def to_samples(fields: Fields, format: RowFormat, templated: bool = False) -> Sequence[Sample]:
    """One, unless the record packs several. With `templated`, plain strings get the chat template too."""
    if format == "tokenised":
        return to_examples(fields)
    sample = _CONVERTERS[format](fields, templated)
    if isinstance(sample, Exchange) and _is_unwanted(fields):
        label = fields.name("label")
        return [Refusal(f"`{label}` is false, which marks an unwanted answer. If it doesn't, set `ignore: [{label}]`")]
    if (media := [name for name in MEDIA_FIELDS if fields.peek(name)]) and MEDIA_PLACEHOLDER.search(fields.used_text):
        for name in media:
            fields.take(name)
        return [
            Refusal(f"the text refers to `{media[0]}`, and only text can be trained. To go on without, `ignore` it")
        ]
    return [sample]


def to_prompt(fields: Fields, format: RowFormat | None, templated: bool) -> tuple[str | Conversation, Any]:
    """What a record asks, and the answer with which its chat ends, if it does."""
    names = sorted(PROMPT_FIELDS.get(format, ()), key=lambda name: name not in fields.mapping)
    filled = [name for name in names if not is_blank(fields.peek(name))]
    field = next(filter(fields.has, filled or names), None)
    if format == "tokenised":
        raise RecordError("a prompt is text or a chat, since the rewards read it. Remove `format: tokenised`.")
    if field is None:
        wanted = ", ".join(f"`{name}`" for name in names)
        raise RecordError(
            f"the record's fields are {fields.listing()}, and a prompt is one of {wanted}. Map one in `fields`."
        )
    if field in ("messages", "conversations", "chosen"):
        turns = _turns(fields, field)
    else:
        turns = _history(fields) + _question(fields, field)
    checked_size(turns)
    if field in ("prompt", "text") and not templated and _is_plain(fields, field, "history"):
        return turns[-1]["content"] if turns else "", None
    answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    return _conversation(fields, turns, []) if any(turn["content"] for turn in turns) else "", answer


def checked_size(value: Any, depth: int = 0) -> int:
    """Roughly how many characters a value holds. Refuses what would break a template or a tokenizer."""
    if isinstance(value, str):
        if first_surrogate(value) >= 0:
            raise RecordError("the text has a \\u escape that is only half of a character. Mend or remove it.")
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 1
    if depth > DEEPEST_NESTING:
        raise RecordError(f"the record {TOO_DEEP}")
    size = 1
    for item in [*value, *value.values()] if isinstance(value, dict) else value:
        size += len(item) if type(item) is str and item.isascii() else checked_size(item, depth + 1)
    return size


def _is_unwanted(fields: Fields) -> bool:
    """A 0 may be a class's number, so it counts only where the mapping asks for it."""
    label = fields.peek("label")
    if as_flag(label) is None or not ("label" in fields.mapping or str(label).strip().lower() in ("true", "false")):
        return False
    return not as_flag(fields.take("label"))


def _text(fields: Fields, field: str, required: bool = False) -> str:
    value = fields.take(field, required)
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    raise RecordError(f"`{fields.name(field)}` must be text, not {brief(value)}.")


def _turns(fields: Fields, field: str, role: str | None = None) -> list[Message]:
    """A field's turns. Given a role, the field may also be one turn's plain text."""
    value = fields.take(field, required=True)
    if role and not holds_turns(value, fields):
        return [{"role": role, "content": text}] if (text := _text(fields, field)) else []
    return to_messages(value, fields.name(field), fields)


def _conversation(fields: Fields, prompt: list[Message], rest: list[Message]) -> Conversation:
    """Adds what the record has beside its turns. No turn of `prompt` is trained."""
    has_system = any(turn["role"] == "system" for turn in [*prompt, *rest][:1])
    if not has_system and (system := _text(fields, "system")):
        prompt = [{"role": "system", "content": system}, *prompt]
    return Conversation([*prompt, *rest], to_tools(fields), len(prompt), to_variables(fields))


def _with_reasoning(fields: Fields, turns: list[Message]) -> list[Message]:
    """Reasoning that lies beside the turns belongs to the last answer."""
    is_free = turns and turns[-1]["role"] == "assistant" and "reasoning_content" not in turns[-1]
    if is_free and isinstance(fields.peek("reasoning_content"), str):
        return [*turns[:-1], turns[-1] | {"reasoning_content": fields.take("reasoning_content")}]
    return turns


def _document(fields: Fields, templated: bool) -> Sample:
    if isinstance(blocks := fields.take("text", required=True), Iterator):
        return Document(blocks)
    text = _text(fields, "text")
    return Document(iter([text])) if checked_size(text) else EMPTY


def _chat(fields: Fields, field: str) -> Sample:
    turns = _with_reasoning(fields, _turns(fields, field))
    return _conversation(fields, [], turns) if turns else EMPTY


def _history(fields: Fields) -> list[Message]:
    """Earlier rounds, as turns or as Alpaca's pairs."""
    name = fields.name("history")
    rounds = as_list(fields.take("history"), name)
    if all(isinstance(turn, dict) for turn in rounds):
        return to_messages(rounds, name, fields)
    if not all(isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in rounds):
        raise RecordError(f"each entry of `{name}` must be a list of a question and its answer.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in rounds for role, text in zip(roles, pair, strict=True)]


def _question(fields: Fields, field: str) -> list[Message]:
    """A field's turns, or its text and the record's `input` as one turn."""
    if holds_turns(fields.peek(field), fields):
        return _turns(fields, field)
    text = _text(fields, field, required=field == "instruction")
    given = fields.peek("input")
    # A `prompt` is often made from the record's other fields, and then holds the input already.
    if field == "instruction" or (type(given) in (str, int) and not (" " in str(given) and str(given) in text)):
        text = "\n\n".join(filter(None, [text, _text(fields, "input")]))
    return [{"role": "user", "content": text}] if text or field == "instruction" else []


def _alpaca(fields: Fields, templated: bool) -> Sample:
    turns = _history(fields) + _question(fields, "instruction")
    answer = _with_reasoning(fields, _turns(fields, "output", "assistant"))
    return _conversation(fields, [], turns + answer) if answer else EMPTY


def _is_plain(fields: Fields, *names: str) -> bool:
    """Whether these fields are bare strings, which take no chat template."""
    if not all(is_blank(fields.peek(name)) for name in CHAT_FIELDS):
        return False
    return not any(holds_turns(fields.peek(name), fields) for name in names)


def _completion(fields: Fields, templated: bool) -> Sample:
    fields.require("prompt")
    prompt, turns = _question(fields, "prompt"), _turns(fields, "completion", "assistant")
    if not turns:
        return EMPTY
    if not templated and _is_plain(fields, "prompt", "completion"):
        return Completion(prompt[0]["content"] if prompt else "", turns[0]["content"])
    rest = turns[len(prompt) :] if turns[: len(prompt)] == prompt else turns
    return _conversation(fields, prompt, _with_reasoning(fields, rest))


def _preference(fields: Fields, templated: bool) -> Sample:
    answers = [_turns(fields, field, "assistant") for field in ("chosen", "rejected")]
    places = ("prompt", "instruction", "conversations", "messages", "question", "input")
    place = next((field for field in places if not is_blank(fields.peek(field))), "prompt")
    # Some data sets repeat the prompt, or have a fuller one, at the start of each answer's list.
    opens_itself = [bool(turns) and turns[0]["role"] in ("system", "user") for turns in answers]
    prompt = [] if all(opens_itself) else _preference_prompt(fields, place)
    if not all(answers):
        return EMPTY
    if answers[0] == answers[1]:
        return Refusal("chosen and rejected are the same")
    if not templated and place == "prompt" and _is_plain(fields, "prompt", "chosen", "rejected"):
        return _plain_preference(prompt[0]["content"] if prompt else "", *(turns[0]["content"] for turns in answers))

    chosen, rejected = (turns if whole else prompt + turns for turns, whole in zip(answers, opens_itself, strict=True))
    shared = next((i for i, turn in enumerate(chosen) if rejected[i : i + 1] != [turn]), len(chosen))
    if not shared or any(not turns[shared:] or turns[shared]["role"] != "assistant" for turns in (chosen, rejected)):
        return Refusal("chosen and rejected aren't two answers to one prompt")
    prompt = chosen[:shared]
    return _conversation(fields, prompt, chosen[shared:]), _conversation(fields, prompt, rejected[shared:])


def _preference_prompt(fields: Fields, field: str) -> list[Message]:
    if field in ("conversations", "messages"):
        return _turns(fields, field)
    if field == "input":
        return _turns(fields, field, "user")
    return (_history(fields) if field == "instruction" else []) + _question(fields, field)


def _plain_preference(prompt: str, chosen: str, rejected: str) -> Sample:
    if not prompt:
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
        # Ending the prompt before a space keeps a word that both answers begin with in one piece.
        last_space = re.match(r"(?s).*\S(?=\s)", shared)
        prompt = last_space.group() if last_space else shared
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt:
        return Refusal("no prompt, and no shared start to serve as one")
    return Completion(prompt, chosen), Completion(prompt, rejected)


_CONVERTERS: dict[RowFormat, Callable[[Fields, bool], Sample]] = {
    "text": _document,
    "chat": lambda fields, _: _chat(fields, "messages"),
    "sharegpt": lambda fields, _: _chat(fields, "conversations"),
    "alpaca": _alpaca,
    "completion": _completion,
    "preference": _preference,
}
