"""One entry of a data file, and the limits on it."""

from typing import Any, NamedTuple

LARGEST_RECORD = 2**26  # characters; a long novel has about 3 million
DEEPEST_NESTING = 64

TOO_LARGE = f"is over the limit of {LARGEST_RECORD:,} characters. Split it, or save it as a text file of its own."
TOO_DEEP = f"is nested more deeply than the limit of {DEEPEST_NESTING} levels."


class Record(NamedTuple):
    fields: Any  # a dict, unless the file is at fault
    place: str  # for messages, such as "chats.jsonl, line 7"
