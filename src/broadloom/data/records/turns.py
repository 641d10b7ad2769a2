"""Chat turns in any of the usual spellings, as OpenAI-style messages."""

import json
import logging
from functools import lru_cache
from typing import Any

from broadloom.data.readers.decoding import first_surrogate
from broadloom.data.readers.record import DEEPEST_NESTING, TOO_DEEP

logger = logging.getLogger(__name__)

Message = dict[str, Any]

USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


class RecordError(Exception):
    """A fault in one record. Whoever catches it adds the place."""


def as_list(value: Any, name: str) -> list[Any]:
    """A list, also where a table's cell holds it as JSON text."""
    if isinstance(value, str):
        value = parsed(value, name)
    if not isinstance(value, list):
        raise RecordError(f"`{name}` must be a list, not {brief(value)}.")
    return value


def parsed(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise RecordError(f"`{name}` must be JSON, with double quotes, not {brief(text)}.") from None


def brief(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return repr(value)[:60]


def to_messages(turns: Any, name: str, role_key: str = "role", content_key: str = "content") -> list[Message]:
    """Takes a list of turns, a single turn, or an object of equally long lists, as `datasets` once stored them."""
    if isinstance(turns, dict):
        is_columns = all(isinstance(column, list) for column in turns.values())
        is_columns = is_columns and len({len(column) for column in turns.values()}) == 1
        rows = zip(*turns.values(), strict=True) if is_columns else [turns.values()]
        turns = [dict(zip(turns, row, strict=True)) for row in rows]
    return [_to_message(turn, name, role_key, content_key) for turn in as_list(turns, name)]


def _to_message(turn: Any, name: str, role_key: str, content_key: str) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):  # how Arrow stores turns of differing types
        turn = parsed(turn, name)
    if not isinstance(turn, dict):
        raise RecordError(f"each turn of `{name}` must be an object with `role` and `content`, not {brief(turn)}.")
    message = dict(turn)
    role = message.pop(role_key if role_key in turn else "from", None)
    content_key = content_key if content_key in turn else "value"
    if not (role and isinstance(role, str)) or not (content_key in turn or turn.get("tool_calls")):
        found = ", ".join(filter(turn.get, turn)) or "empty fields"
        raise RecordError(
            f"a turn of `{name}` has only {found}. It needs `role` and `content`, or `from` and `value`. "
            "Map other names with `fields: {role: ..., content: ...}`."
        )
    content = message.pop(content_key, None)
    role = role.strip().lower()
    if role == "function_call":
        return message | {"role": "assistant", "content": "", "tool_calls": _tool_calls(content)}
    return message | {"role": _usual_role(role), "content": content}


@lru_cache(maxsize=1024)  # so that each is reported once
def _usual_role(role: str) -> str:
    if role not in ROLES and role not in USUAL_ROLES:
        logger.warning("The role %s is unknown. Its turns go to the template as they are, untrained.", brief(role))
    return ROLES.get(role, role)


def _tool_calls(content: Any) -> list[Message]:
    calls = parsed(content, "function_call") if isinstance(content, str) else content
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise RecordError("a `function_call` turn must hold JSON with `name` and `arguments`.")
    return calls


def to_tools(value: Any) -> list[Message] | None:
    tools = as_list(value, "tools") if value else []
    tools = [parsed(tool, "tools") if isinstance(tool, str) else tool for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RecordError("each entry of `tools` must be an object.")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None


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
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + sum(checked_size(item, depth + 1) for item in items)
