"""Chat turns and tools in any of the usual spellings, as OpenAI-style messages."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from broadloom.chat.messages import Message
from broadloom.data.records.fields import Fields, RecordError, as_paths, brief, is_blank

USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}
# The start of a turn, or of a list of them, that a table's cell holds as text.
WRITTEN_TURNS = re.compile(r"""\s*\[?\s*\{\s*["']""")
WRITTEN_ROLE = rf"""["']\s*:\s*["'](?i:{"|".join([*USUAL_ROLES, *ROLES])})["']"""


def parsed(text: str, name: str) -> Any:
    """JSON, or the Python literal that pandas writes in its place."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    raise RecordError(f"`{name}` must be valid JSON, not {brief(text)}.")


def as_list(value: Any, name: str) -> list[Any]:
    """A list, also where a table's cell holds it as text."""
    if is_blank(value):
        return []
    if isinstance(value, str):
        value = parsed(value, name)
    if not isinstance(value, list):
        raise RecordError(f"`{name}` must be a list, not {brief(value)}.")
    return value


def holds_turns(value: Any, fields: Fields) -> bool:
    """Whether a field that may be plain text is turns instead."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not WRITTEN_TURNS.match(value):
        return False
    role, content = (re.escape(_key(fields, field)) for field in ("role", "content"))
    signs = (f"""["']({role}|from){WRITTEN_ROLE}""", rf"""["']({content}|value|tool_calls)["']\s*:""")
    return all(re.search(sign, value) for sign in signs) and not re.match(r"""\s*\{\s*["']messages""", value)


def to_messages(turns: Any, name: str, fields: Fields) -> list[Message]:
    """Takes a list of turns, a single turn, or an object of equally long lists, as `datasets` once stored them."""
    if isinstance(turns, str) and turns:
        turns = parsed(turns, name)
    if isinstance(turns, dict) and turns:
        is_columns = all(isinstance(column, list) for column in turns.values())
        is_columns = is_columns and len({len(column) for column in turns.values()}) == 1
        rows = zip(*turns.values(), strict=True) if is_columns else [turns.values()]
        turns = [dict(zip(turns, row, strict=True)) for row in rows]
    renamed = {_key(fields, field): field for field in ("weight", "reasoning_content") if field in fields.mapping}
    ignored = {path.rpartition(".*.")[2] for path in fields.ignore}
    keys = _key(fields, "role"), _key(fields, "content")
    return [_to_message(turn, name, *keys, renamed, ignored) for turn in as_list(turns, name)]


def _key(fields: Fields, field: str) -> str:
    return as_paths(fields.mapping.get(field, field))[0]


def _to_message(
    turn: Any, name: str, role_key: str, content_key: str, renamed: dict[str, str], ignored: set[str]
) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):  # how Arrow stores turns of differing types
        turn = parsed(turn, name)
    if not isinstance(turn, dict):
        raise RecordError(f"each turn of `{name}` must be an object with `role` and `content`, not {brief(turn)}.")
    message = dict(turn)
    role = message.pop(role_key if role_key in turn else "from", None)
    content_key = content_key if content_key in turn else "value"
    has_content = content_key in turn or turn.get("tool_calls") or turn.get("function_call")
    if not (role and isinstance(role, str) and has_content):
        found = ", ".join(filter(turn.get, turn)) or "empty fields"
        raise RecordError(
            f"a turn of `{name}` has only {found}. It needs `role` and `content`, or `from` and `value`, "
            "unless the source's `fields` maps other names to `role` and `content`."
        )
    content = message.pop(content_key, None)
    if message:
        kept = [(key, value) for key, value in message.items() if key not in ignored and not is_blank(value)]
        message = {renamed.get(key, key): value for key, value in kept}
    role = role.strip().lower()
    if role == "function_call":
        return message | {"role": "assistant", "content": "", "tool_calls": _tool_calls(content)}
    return message | {"role": ROLES.get(role, role), "content": content if content == content else None}


def _tool_calls(content: Any) -> list[Message]:
    calls = parsed(content, "function_call") if isinstance(content, str) else content
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise RecordError("a `function_call` turn must hold JSON with `name` and `arguments`.")
    return calls


def to_tools(fields: Fields) -> list[Message] | None:
    name = fields.name("tools")
    tools = [parsed(tool, name) if isinstance(tool, str) else tool for tool in as_list(fields.take("tools"), name)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RecordError(f"each entry of `{name}` must be an object.")
    return [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None


def to_variables(fields: Fields) -> dict[str, Any] | None:
    value, name = fields.take("chat_template_kwargs"), fields.name("chat_template_kwargs")
    variables = {} if is_blank(value) else parsed(value, name) if isinstance(value, str) else value
    if not isinstance(variables, dict):
        raise RecordError(f"`{name}` must be an object, not {brief(variables)}.")
    return {key: item for key, item in variables.items() if f"{name}.{key}" not in fields.ignore} or None
