"""The JSON files that describe a model, which often come from strangers."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from broadloom.errors import BroadloomError

MAX_BYTES = 2**26
MAX_DEPTH = 32


def read_json(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """The object that a file holds."""
    if path.exists() and not path.is_file():
        raise BroadloomError(f"{path} should be a JSON file, but isn't a file.")
    try:
        if path.stat().st_size > max_bytes:
            raise BroadloomError(f"{path} is larger than {max_bytes >> 20} MiB. Is this the right file?")
        content = path.read_bytes()
    except OSError as error:
        raise BroadloomError(f"{path}: can't be read: {error.strerror}.") from None
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        raise BroadloomError(f"{path}:{error.lineno}: isn't valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise BroadloomError(f"{path}: isn't valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BroadloomError(f"{path} should hold one JSON object.")
    if _is_too_deep(value):
        raise BroadloomError(f"{path} is nested more than {MAX_DEPTH} levels deep.")
    return value


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True) + "\n"


def first_problem(errors: ValidationError) -> str:
    """The first key of a file that its model refuses, and why."""
    first = errors.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
    return bool(level)
