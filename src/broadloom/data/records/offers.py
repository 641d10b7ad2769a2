"""Mappings to offer the user. Each is tried on the records first, and one that fails there isn't offered."""

import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from broadloom.chat.messages import REASONING_KEYS, TRAINING_FLAGS, as_flag
from broadloom.config.schema import RowFormat, Source
from broadloom.data.findings import Kind
from broadloom.data.records.fields import MARKS, MISSING, TURN_FIELDS, FieldMap, Fields, RecordError, as_paths
from broadloom.data.records.meanings import is_approval, is_sentence, kind_of, meaning_of, unused_fields
from broadloom.data.records.samples import Sample, to_samples
from broadloom.data.records.turns import ROLES, USUAL_ROLES, WRITTEN_TURNS, parsed
from broadloom.text import Conversation, Refusal

MOST_TRIALS = 64
PURPOSES = {
    "system": "To make it the system prompt",
    "reasoning_content": "To train it as the answer's reasoning",
    "tools": "To give the model these tools",
    "history": "To put these rounds first",
    "instruction": "To make it the prompt",
    "input": "To add it to the prompt",
    "output": "To add it to the answer",
    "completion": "To add it to the answer",
    "text": "To add it to the text",
    "label": "If it is false for unwanted answers",
    "loss_mask": "If it is 1 for the tokens to train on",
    "weight": "If it is false for turns that shouldn't be trained",
}


def written(value: Mapping[str, Any]) -> str:
    """As the user would type it."""
    plain = json.loads(json.dumps(value))
    return yaml.safe_dump(plain, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf).strip()


def _offer(field: str, mapping: FieldMap) -> str:
    return f"{PURPOSES[field]}, set `fields: {written(mapping)}`."


def offer_for_field(record: Any, source: Source, format: RowFormat, path: str, kind: Kind) -> str:
    """A sentence with the mapping that would use an unused field of a record, or nothing."""
    before = {name for name, _ in _unused(record, source, source.fields, format) or []}
    fields = Fields(record, source.fields, source.ignore)
    if meaning_of(path) == "chosen" and format in ("chat", "sharegpt"):
        found = offer_for_source([record], source, ["completion"])
        return f"To train on these answers, set `fields: {written(found)}`." if found else ""
    for field in _uses(format, path, kind):
        # A usual field that is taken already is joined with this one, in the record's order.
        taken = [one for one in fields.paths_of(field) if fields.at(one) is not MISSING or ".*" in one]
        paths = (path, *taken) if field == "text" and _comes_first(record, path, taken) else (*taken, path)
        mapping = {**source.fields, field: paths if taken else path}
        after = _unused(record, source, mapping, format)
        if after is not None and {name for name, _ in after} <= before - {path}:
            return _offer(field, mapping)
    return ""


def offer_for_turn_key(source: Source, key: str, value: Any) -> str:
    """As `offer_for_field`. A key that has a usual name already was tried under it."""
    if isinstance(value, str) and meaning_of(key) == "reasoning_content" and key not in REASONING_KEYS:
        return _offer("reasoning_content", {**source.fields, "reasoning_content": key})
    if as_flag(value) is not None and is_approval(key) and key not in TRAINING_FLAGS:
        return _offer("weight", {**source.fields, "weight": key})
    return ""


def _uses(format: RowFormat, path: str, kind: Kind) -> list[str]:
    meaning = meaning_of(path)
    if kind == Kind.FLAG and is_approval(path):
        return ["loss_mask" if format == "tokenised" else "label"]
    if kind != Kind.TEXT or meaning in ("chosen", "rejected"):
        return []
    if format == "text":
        return ["text"]
    if meaning in ("system", "reasoning_content", "tools", "history"):
        return [meaning]
    if meaning == "output":
        return [MARKS[format][-1]] if format in ("alpaca", "completion") else []
    return ["input", "system"]


def _comes_first(record: dict[str, Any], path: str, others: Sequence[str]) -> bool:
    return next((key for key in record if key == path or key in others), None) == path


def offer_for_source(records: Sequence[Any], source: Source, formats: Sequence[RowFormat]) -> FieldMap | None:
    """A mapping under which the first records are of one of these formats, with none of their text left over."""
    fields = Fields(records[0], source.fields, source.ignore)
    for format in formats:
        for guess in itertools.islice(_guesses(fields, format), MOST_TRIALS):
            guess = {field: path for field, path in guess.items() if path != field}
            mapping = {**source.fields, **guess}
            trials = [_unused(record, source, mapping, format) for record in records]
            left = [name for trial in trials for name, kind in trial or [] if kind == Kind.TEXT]
            # A document's title may go, and so may the worse answers where the better ones are trained.
            is_whole = format == "text" or all(meaning_of(name) == "rejected" for name in left)
            if guess and is_whole and 2 * trials.count(None) < len(trials):
                return mapping
    return None


def _unused(record: Any, source: Source, mapping: FieldMap, format: RowFormat) -> list[tuple[str, Kind]] | None:
    """The fields that a mapping leaves unused. None if the record gives nothing under it."""
    try:
        fields = Fields(record, mapping, source.ignore)
        views = fields.each()
        if not all(view.has(mark) for view in views for mark in MARKS[format]):
            return None
        samples = [sample for view in views for sample in to_samples(view, format)]
    except RecordError:
        return None
    is_useful = "label" in mapping or any(map(_has_target, samples))
    return list(unused_fields(fields)) if is_useful else None


def _has_target(sample: Sample) -> bool:
    if isinstance(sample, Conversation):
        return any(turn["role"] == "assistant" for turn in sample.messages[max(1, sample.prompt_turns) :])
    return not isinstance(sample, Refusal)


def _guesses(fields: Fields, format: RowFormat) -> Iterator[dict[str, str]]:
    """Ways to fill a format's fields with those that the record has."""
    values = {
        path: fields.at(path.replace(".*", ".0"))
        for path in [*fields.record, *fields.paths()]
        if path not in fields.ignore
    }
    turn_keys = {path: keys for path, value in values.items() if ".*" not in path and (keys := _turn_keys(value))}
    texts = {path: value for path, value in values.items() if type(value) in (str, int)}
    texts = {path: value for path, value in texts.items() if path.partition(".")[0] not in turn_keys}

    def named(*meanings: str, among: Collection[str] = (*texts, *turn_keys)) -> list[str]:
        return [path for meaning in meanings for path in among if meaning_of(path) == meaning]

    questions, answers = named("instruction") or named("input"), named("output", "chosen")
    sentences = [path for path, text in texts.items() if kind_of(path, text) == Kind.TEXT and is_sentence(str(text))]
    chats = [path for path in turn_keys if not meaning_of(path)]
    asked = {"instruction": questions} if questions else {"prompt": chats} if chats else {}
    asked = {} if any(map(fields.has, ("prompt", "question", "messages", "conversations"))) else asked
    candidates: dict[RowFormat, dict[str, list[str]]] = {
        "text": {"text": named("text", among=texts) or (sentences if len(sentences) == 1 else [])},
        "chat": {"messages": [path for path in turn_keys if meaning_of(path) != "rejected"]},
        "alpaca": {"instruction": [*filter(texts.get, questions)], "output": named("output", "chosen", among=texts)},
        "completion": {
            "prompt": [*questions, *chats],
            "completion": answers,
        },
        "preference": asked | {"chosen": named("chosen", "output"), "rejected": named("rejected")},
    }
    choices = candidates.get(format, {})
    choices |= {field: [as_paths(fields.mapping[field])[0]] for field in choices if field in fields.mapping}
    optional = () if format == "text" else ("system", "input", "reasoning_content")
    for paths in itertools.product(*choices.values()):
        if paths and len(set(paths)) == len(paths):
            guess = dict(zip(choices, paths, strict=True))
            guess |= {field: path for field in optional for path in named(field)[:1] if path not in paths}
            in_order = {field: path for path in values for field in guess if guess[field] == path}
            yield in_order | next((turn_keys[path] for path in paths if path in turn_keys), {})


def _turn_keys(value: Any) -> dict[str, str] | None:
    """If a value is turns, the keys of their roles and their contents."""
    if isinstance(value, str) and WRITTEN_TURNS.match(value):
        with suppress(RecordError):
            value = parsed(value, "")
    turns = value if isinstance(value, list) else [value]
    if not turns or not all(isinstance(turn, dict) for turn in turns):
        return None
    speakers = {*ROLES, *USUAL_ROLES, "function_call"}
    roles = [key for key in turns[0] if all(str(turn.get(key)).strip().lower() in speakers for turn in turns)]
    others = [key for key, item in turns[0].items() if key not in roles and isinstance(item, str | list)]
    contents = [key for key in others if key in ("content", "value")] or [
        key for key in others if len(others) == 1 or any(kind_of(key, turn.get(key)) == Kind.TEXT for turn in turns)
    ]
    if len(roles) != 1 or len(contents) != 1:
        return None
    spelt = zip(TURN_FIELDS, (roles[0], contents[0]), ("from", "value"), strict=False)
    return {field: field if key == other else key for field, key, other in spelt}
