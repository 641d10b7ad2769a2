"""OpenAI-style messages, the turns that they mean, and what a template makes of them."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from broadloom.errors import BroadloomError

Message = dict[str, Any]
Span = tuple[int, int]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
TRAINING_FLAGS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
PART_TEXT_KEYS = ("text", "value", "content", "thinking", "refusal")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
MEDIA = re.compile("image|audio|video|file|document")
# Reasoning that opens an answer. Some data sets leave the opening tag to the template.
INLINE_REASONING = re.compile(r"(?s).*?(</[\w:]*(think|thought|reason)\w*>|\[/THINK\])\s*")
LOST_REASONING = "the chat template leaves out reasoning"


class UnusableChat(BroadloomError):
    """This conversation can't be rendered faithfully, though others may be."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    prompt_turns: int = 0  # this many messages at the start are never targets
    variables: Mapping[str, Any] | None = None  # for the template, such as `enable_thinking`
    reasoning: Literal["template", "keep", "drop"] = "template"  # `keep` puts back what the template leaves out
    date: datetime.date | None = None  # for a template that writes it; by default today

    @classmethod
    def asking(cls, question: str) -> "Conversation":
        return cls([{"role": "user", "content": question}])


@dataclass(frozen=True)
class Rendering:
    text: str
    spans: list[Span]  # characters to train on
    losses: tuple[str, ...] = ()  # each kind of text that the template left out, with its remedy
    unused: Mapping[str, Any] = field(default_factory=dict)  # keys of turns, parts and calls that had no effect


@dataclass(frozen=True)
class Refusal:
    reason: str  # the same for every row with the same fault, so that they can be counted


@dataclass(slots=True)
class Turn:
    role: str
    content: str = ""
    reasoning: str = ""  # that was given apart from the content
    calls: list[Message] = field(default_factory=list)  # each with a `function` of `name` and `arguments`
    trained: bool = False
    extra: Message = field(default_factory=dict)  # other keys, which the template may read
    unused: Message = field(default_factory=dict)  # keys that it never sees

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.calls or self.reasoning)

    def split_content(self) -> tuple[str, str]:
        """The reasoning that opens an answer, tags included, and the rest."""
        found = INLINE_REASONING.match(self.content) if self.role == "assistant" else None
        return (found.group(), self.content[found.end() :]) if found else ("", self.content)


def read_turns(conversation: Conversation) -> list[Turn]:
    turns = [_read_turn(message) for message in conversation.messages]
    for index, turn in enumerate(turns):
        if conversation.reasoning == "drop":
            turn.content, turn.reasoning = turn.split_content()[1], ""
        turn.trained = turn.trained and index >= max(1, conversation.prompt_turns) and not turn.is_empty
    return turns


def as_flag(value: object) -> bool | None:
    """True or false, as JSON or a table's cell writes it. None for anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False, "1": True, "0": False}.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def tool_name(tool: object) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else None


def _read_turn(message: Mapping[str, Any]) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UnusableChat("a message has no role")
    # Parquet fills in nulls for the keys of other messages, and templates test whether a key is there.
    extra = {key: value for key, value in message.items() if value is not None}
    role = extra.pop("role")
    turn = Turn(role, trained=role == "assistant", extra=extra)
    _read_content(turn, extra.pop("content", ""))
    if not extra:
        return turn
    for key in ("tool_calls", "function_call"):
        _add_calls(turn, extra.pop(key, None))
    for key in REASONING_KEYS:
        if role == "assistant" and isinstance(extra.get(key), str) and turn.reasoning in ("", extra[key].strip()):
            turn.reasoning = extra.pop(key).strip()
    for key in TRAINING_FLAGS:
        # Only the assistant's turns can be trained, so a flag that asks for another stays behind, as unused.
        if (flag := as_flag(extra.get(key))) is False or (flag and role == "assistant"):
            turn.trained &= flag
            del extra[key]
    if (masked := as_flag(extra.get("masked"))) or (masked is False and role == "assistant"):
        turn.trained &= not masked
        del extra["masked"]
    return turn


def _read_content(turn: Turn, content: object) -> None:
    if isinstance(content, str):
        turn.content = content
        return
    listed: list[Any] = list(content) if isinstance(content, list | tuple) else [content]
    if not all(_is_part(part, turn.role, alone=part is content) for part in listed):
        turn.content = json.dumps(content, ensure_ascii=False, default=str)  # a tool's result, or a structured answer
        return
    parts = [{"text": part} if isinstance(part, str) else dict(part) for part in listed]
    for key in TRAINING_FLAGS:  # a flag on which all parts agree is the turn's
        if key not in turn.extra and {as_flag(part.get(key)) for part in parts} in ({True}, {False}):
            for part in parts:
                turn.extra[key] = part.pop(key)
    for part in parts:
        kind = part.pop("type", None) or "text"
        text = next((part.pop(key) for key in PART_TEXT_KEYS if isinstance(part.get(key), str)), None)
        if text is not None and kind in TEXT_PARTS:
            turn.content += text
        elif text is not None and kind in REASONING_KEYS and turn.role == "assistant":
            turn.reasoning = f"{turn.reasoning}\n\n{text}".strip()
        elif text is not None and kind == "tool_call":
            _add_calls(turn, text)
        else:
            example = "such as an image" if MEDIA.search(kind) else f"of type `{kind[:30]}`"
            raise UnusableChat(f"a message has a part that isn't text, {example}")
        turn.unused |= part


def _is_part(part: object, role: str, alone: bool) -> bool:
    """Tools and assistants also write plain JSON, which may have a `type` or a `text` of its own."""
    if not isinstance(part, Mapping):
        return isinstance(part, str) and role in ("system", "user")
    kind = part.get("type")
    if alone or kind is None:
        has_only_text = part.keys() <= {"type", "text"} or not (alone or role == "tool")
        return kind in (None, "text") and isinstance(part.get("text"), str) and has_only_text
    if not isinstance(kind, str):
        return False
    is_known = kind in (*TEXT_PARTS, *REASONING_KEYS) or kind.startswith("tool_") or bool(MEDIA.search(kind))
    return is_known or role in ("system", "user")


def _add_calls(turn: Turn, calls: Any) -> None:
    if isinstance(calls, str) and calls:
        calls = _parsed(calls, "a tool call isn't valid JSON")
    for call in calls if isinstance(calls, list | tuple) else [calls] if calls else []:
        if not tool_name(call):
            raise UnusableChat("a tool call has no name")
        rest = {key: value for key, value in call.items() if value is not None}
        if "function" in rest:
            function = dict(rest.pop("function"))
        else:
            function = {key: rest.pop(key) for key in ("name", "arguments", "parameters", "args") if key in rest}
        if not function.get("arguments"):
            function["arguments"] = function.pop("parameters", None) or function.pop("args", None) or {}
        parsed_arguments(function)
        turn.calls.append({"type": "function", **rest, "function": function})


def parsed_arguments(function: Message) -> Any:
    arguments = function["arguments"]
    return _parsed(arguments, "a tool call's arguments aren't valid JSON") if isinstance(arguments, str) else arguments


def _parsed(text: str, problem: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise UnusableChat(problem) from None
