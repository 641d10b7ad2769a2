"""OpenAI-style messages, in the one form that Hugging Face templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from broadloom.errors import BroadloomError

Message = dict[str, Any]


class UnusableChat(BroadloomError):
    """This conversation can't be rendered faithfully, though others may be."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    prompt_turns: int = 0  # this many messages at the start are never targets


def normalise(message: Mapping[str, Any]) -> Message:
    """Content becomes a string, and each tool call `{"function": {"name", "arguments"}}` with parsed arguments."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UnusableChat("a message has no role")
    # Parquet fills in nulls for the keys of other messages, and templates test whether a key is there.
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = _text(message.get("content"))
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return result


def tool_name(tool: object) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else None


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise UnusableChat("a message has a part that isn't text, such as an image")
        return "".join(part["text"] for part in content)
    return json.dumps(content, ensure_ascii=False, default=str)


def _tool_call(call: Any) -> Message:
    if not tool_name(call):
        raise UnusableChat("a tool call has no name")
    function = dict(call.get("function", call))
    arguments = function.get("arguments") or {}
    try:
        function["arguments"] = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise UnusableChat("a tool call's arguments aren't valid JSON") from None
    if "function" not in call:
        function = {"name": function["name"], "arguments": function["arguments"]}
    rest = {key: value for key, value in call.items() if key not in function and value is not None}
    return {"type": "function", **rest, "function": function}
