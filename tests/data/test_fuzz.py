"""Whatever is in a file, the result is usable rows or a BroadloomError."""

import copy
import json
import math

import numpy as np
import pytest

from broadloom.data import IGNORED
from broadloom.errors import BroadloomError
from tests.data.fixtures import everything, prepare, write_lines
from tests.data.test_containers import FILES
from tests.data.test_examples import answer, sharegpt, turns
from tests.data.test_findings import TOOL_CHAT
from tests.data.test_token_files import write_megatron

pytestmark = pytest.mark.slow

BESIDE = {"system": "Be brief", "tools": [{"name": "add"}], "chat_template_kwargs": {"a": 1}, "label": True, "id": 7}
PARTS = [{"type": "reasoning", "text": "Hm"}, {"type": "text", "text": "Yes", "weight": 1}]
RECORDS = {
    "text": {"text": "Some words", "meta": {"tags": ["a", "b"]}},
    "chat": {"messages": TOOL_CHAT, **BESIDE},
    "sharegpt": {"conversations": sharegpt("Why?", PARTS), **BESIDE},
    "alpaca": {"instruction": "Add", "input": "1", "output": "2", "history": [["a", "b"]], **BESIDE},
    "completion": {"prompt": turns("Why?"), "completion": "So", "reasoning_content": "Hm", **BESIDE},
    "preference": {"prompt": "Why?", "chosen": [answer(PARTS)], "rejected": turns("Why?", "No"), **BESIDE},
    "tokenised": {"input_ids": [1, 2, 3, 4], "loss_mask": [0, 1, 1, 1], "position_ids": [0, 1, 0, 1], "id": 7},
}
TEXTS = ["", " ", "user", "function_call", "[]", "{", "\ud800", "<|im_end|>", "</think>", "~@^1^@~", "<image>"]
OTHERS = [None, True, 0, 1, -100, 2**70, 0.5, math.nan, [], {}, [[]], [None], {"text": 1}, {"type": []}, [{"role": 1}]]


def gives_rows(path, objective="pretrain"):
    try:
        rows = everything(prepare(path, objective, length=512).train)
    except BroadloomError as error:
        assert path.stem in str(error)
        return False
    assert rows.tokens.min() >= 0 and (rows.labels != IGNORED).any()
    assert (
        (rows.labels[:, :-1] == IGNORED) | (rows.labels[:, :-1] == rows.tokens[:, 1:]) | (rows.positions[:, 1:] == 0)
    ).all()
    assert ((np.diff(rows.positions) == 1) | (rows.positions[:, 1:] == 0)).all()
    return True


def damaged(content, random):
    content = bytearray(content)
    for _ in range(random.integers(1, 4)):
        start = random.integers(len(content) + 1)
        removed, added = [(1, 1), (1, 1), (0, 2), (3, 0), (len(content), 0)][random.integers(5)]
        content[start : start + removed] = random.choice([*b'"\\,\n[{0\0\xff', random.integers(256)], added).tolist()
    return content


@pytest.mark.parametrize("name", FILES)
def test_damaged_containers(tmp_path, name):
    random = np.random.default_rng(0)
    for _ in range(25):
        (tmp_path / name).write_bytes(damaged(FILES[name], random))
        gives_rows(tmp_path / name)


def test_damaged_megatron_indices(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(200):
        index = write_megatron(tmp_path / "corpus").with_suffix(".idx")
        index.write_bytes(damaged(index.read_bytes(), random))
        gives_rows(index)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def altered(record, random):
    """With one value, at any depth, gone or written as JSON or replaced: mostly by one of its own type."""
    record = copy.deepcopy(record)
    holders = list(places(record))
    holder, key = holders[random.integers(len(holders))]
    way = random.integers(8)
    if way == 0:
        del holder[key]
    elif way == 1:
        holder[key] = json.dumps(holder[key])
    else:
        values = {str: TEXTS, int: [0, 1, 2, 255]}.get(type(holder[key]), OTHERS) if way > 2 else OTHERS
        holder[key] = values[random.integers(len(values))]
    return record


@pytest.mark.parametrize("format", RECORDS)
def test_altered_records(tmp_path, format):
    random, objective = np.random.default_rng(0), "dpo" if format == "preference" else "distill"
    outcomes = []
    for _ in range(30):
        records = [RECORDS[format], altered(RECORDS[format], random)][:: random.choice([1, -1])]
        outcomes.append(gives_rows(write_lines(tmp_path / "fuzzed.jsonl", records), objective))
    assert sum(outcomes) > len(outcomes) / 2  # or the checks on the rows would seldom run
