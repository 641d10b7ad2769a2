"""What a field's name and value suggest that it is. This words reports and offers, and never decides a token."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from broadloom.chat.messages import as_flag
from broadloom.data.findings import Kind
from broadloom.data.records.fields import Fields, leaves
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
BOOKKEEPING = set(
    "id ids idx index uuid hash url path file filename date time timestamp source origin dataset subset split "  # noqa: SIM905
    "category type topic domain tag tags lang language license model author name version".split()
)
RECORD_KEEPING = {"meta", "metadata", "info", "stats"}  # whatever lies inside
FLAGS = {"mask", "masks", "masked", "weight", "loss", "train", "label", "labels"}
LONGEST_LABEL = 100  # characters
SENTENCE = re.compile(r"[^\W\d]\S*\s.*[^\W\d]|[^\W\x00-\u024f]{2}", re.DOTALL)  # two words, or a script without spaces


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
    return next(named, LETTERS.get("".join(words)))


def is_sentence(text: str) -> bool:
    return bool(SENTENCE.search(text, 0, 1000))


def kind_of(path: str, value: Any) -> Kind:
    words = _words(path)
    if words[-1] in RECORD_KEEPING:
        return Kind.BOOKKEEPING
    if isinstance(value, dict):
        return max((kind_of(key, list(leaves(item))) for key, item in value.items()), default=Kind.BOOKKEEPING)
    values = list(leaves(value))
    texts = [one for one in values if isinstance(one, str)]
    if not values:
        return Kind.BOOKKEEPING
    if words[-1] in MEDIA_FIELDS:
        return Kind.MEDIA
    if any(len(text) > LONGEST_LABEL and is_sentence(text) for text in texts):
        return Kind.TEXT
    if any(str(one).lower() in ("true", "false") and as_flag(one) is not None for one in values[:100]):
        return Kind.FLAG
    if words[-1] in BOOKKEEPING and not (words[-1] == "ids" and len(set(map(str, values))) > 1 and not texts):
        return Kind.BOOKKEEPING
    if any(map(is_sentence, texts)) or (
        meaning_of(path) and any(not text.replace(".", "").isdecimal() for text in texts)
    ):
        return Kind.TEXT
    return (
        Kind.FLAG
        if FLAGS.intersection(words) or (len(values) > 1 and set(map(str, values)) == {"0", "1"})
        else Kind.BOOKKEEPING
    )


def unused_fields(fields: Fields) -> Iterator[tuple[str, Kind]]:
    """Once a record has been read. Text that only repeats what was used, as a `prompt` beside its chat, isn't lost."""
    for path, value in fields.unused():
        kind = kind_of(path, value)
        if kind == Kind.TEXT:
            texts = [leaf.strip() for leaf in leaves(value) if isinstance(leaf, str)]
            if all(_repeats(text, fields.used_text) for text in [*filter(is_sentence, texts)] or texts):
                kind = Kind.BOOKKEEPING
        yield path, kind


def _repeats(text: str, used: str) -> bool:
    return text in used and (is_sentence(text) or bool(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", used)))
