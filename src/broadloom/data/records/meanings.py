"""What a field's name and value suggest that it is. This words reports and offers, and never decides a token."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from broadloom.data.findings import Kind
from broadloom.data.records.fields import Fields, is_blank, leaves
from broadloom.data.records.samples import MEDIA_FIELDS

# Words in a field's name. The first line that has one decides, so `system_prompt` is no question.
WORDS = {
    "system": "system persona",
    "reasoning_content": "reasoning thinking thought thoughts cot rationale",
    "tools": "tools functions",
    "history": "history",
    "rejected": "rejected dispreferred worse bad wrong incorrect loser losing negative neg",
    "chosen": "chosen preferred accepted better winner winning positive pos",
    "output": "output outputs response answer completion solution target reply assistant summary",
    "instruction": "instruction question prompt query problem user human",
    "input": "input inputs context passage",
    "text": "text content body document article code",
}
LETTERS = {"q": "instruction", "a": "output"}
BOOKKEEPING = {
    *("id", "idx", "index", "uuid", "hash", "url", "path", "file", "filename", "name", "version", "license", "author"),
    *("date", "time", "timestamp", "created", "updated", "at", "source", "origin", "dataset", "subset", "split"),
    *("category", "type", "topic", "domain", "tag", "tags", "lang", "language", "model"),
}
RECORD_KEEPING = {"meta", "metadata", "info", "stats"}  # whatever lies inside
FLAGS = {"mask", "masks", "masked", "weight", "weights", "loss", "train", "label", "labels"}
APPROVALS = {
    *("good", "ok", "correct", "valid", "accepted", "passed", "desirable", "label"),
    *("keep", "use", "include", "train", "trained", "loss", "target", "answer", "response"),
}
NEGATIONS = {"no", "not", "non", "skip", "ignore", "exclude", "drop"}
SWITCHES = {"is", "has", *APPROVALS, *NEGATIONS}
LONGEST_LABEL = 100  # characters
DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+[ T][\d:.+ -]+[A-Z]*")
UNSPACED_SCRIPT = re.compile(r"[^\W\x00-\u024f]{2}")


@lru_cache(maxsize=1024)
def _words(path: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", path.rpartition(".")[2])) or ("",)


@lru_cache(maxsize=1024)
def meaning_of(path: str) -> str | None:
    """The usual field that a name stands for."""
    words = _words(path)
    if words[-1] in BOOKKEEPING:
        return None
    named = (field for field, known in WORDS.items() if not set(known.split()).isdisjoint(words))
    meaning = next(named, LETTERS.get("".join(words)))
    return "rejected" if meaning == "chosen" and not NEGATIONS.isdisjoint(words) else meaning


def is_approval(path: str) -> bool:
    """Whether a flag of this name is likely to be true for what should be trained."""
    return not APPROVALS.isdisjoint(_words(path)) and NEGATIONS.isdisjoint(_words(path))


def is_sentence(text: str) -> bool:
    """Two words or more."""
    if len(text.split(maxsplit=1)) > 1:
        return not DATE.fullmatch(text)
    return not text.isascii() and bool(UNSPACED_SCRIPT.search(text))


def kind_of(path: str, value: Any) -> Kind:
    words = _words(path)
    if words[-1] in RECORD_KEEPING or is_blank(value):
        return Kind.BOOKKEEPING
    if words[-1] in MEDIA_FIELDS:
        return Kind.MEDIA
    if isinstance(value, dict):
        return max(_kind_of_all(key, list(leaves(item))) for key, item in value.items())
    return _kind_of_all(path, list(leaves(value))) if isinstance(value, list) else _kind_of_one(path, value)


def _kind_of_all(path: str, values: list[Any]) -> Kind:
    if values and all(type(value) is int for value in values):  # a mask, or tokens, or mere numbers
        is_telling = set(values) == {0, 1} or path.endswith("input_ids") or not FLAGS.isdisjoint(_words(path))
        return Kind.FLAG if is_telling else Kind.BOOKKEEPING
    return max((_kind_of_one(path, value) for value in values), default=Kind.BOOKKEEPING)


def _kind_of_one(path: str, value: Any) -> Kind:
    words, is_text = _words(path), isinstance(value, str)
    if isinstance(value, bool) or (is_text and value[:6].lower() in ("true", "false")):
        return Kind.FLAG
    if words[-1] in BOOKKEEPING and not (is_text and len(value) > LONGEST_LABEL):
        return Kind.BOOKKEEPING
    if is_text and is_sentence(value):
        return Kind.TEXT
    # One word or a number is text where the name says so: `answer`, but not `answer_score`.
    if meaning_of(path) and meaning_of(words[-1]) and isinstance(value, str | int):
        return Kind.TEXT
    is_switch = str(value)[:4].lower() in ("0", "1", "yes", "no") and not SWITCHES.isdisjoint(words)
    return Kind.FLAG if is_switch or not FLAGS.isdisjoint(words) else Kind.BOOKKEEPING


def unused_fields(fields: Fields) -> Iterator[tuple[str, Kind]]:
    """Once a record has been read. Text that only repeats what was used, as a `prompt` beside its chat, isn't lost."""
    for path, value in fields.unused():
        kind = kind_of(path, value)
        if kind == Kind.TEXT:
            texts = [str(leaf).strip() for leaf in leaves(value)]
            if all(_repeats(text, fields.used_text) for text in [*filter(is_sentence, texts)] or texts):
                kind = Kind.BOOKKEEPING
        yield path, kind


def _repeats(text: str, used: str) -> bool:
    return text in used and (is_sentence(text) or bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", used)))
