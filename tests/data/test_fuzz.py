"""Whatever is in a file, the result is usable rows or a BroadloomError."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.data import IGNORED
from broadloom.data.records.formats import FIELDS, MARKS
from broadloom.errors import BroadloomError
from tests.data.fixtures import prepare, write_lines
from tests.data.test_containers import FILES
from tests.data.test_token_files import write_megatron

WORDS = st.sampled_from(
    ["user", "assistant", "system", "tool", "gpt", "function_call", "text", "", "[]", "{", "\ud800"]
)
KEYS = st.sampled_from([*FIELDS, "from", "value", "tool_calls", "function", "name", "arguments", "type", "weight"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=5)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6)
TURNS = st.lists(st.fixed_dictionaries({"role": WORDS, "content": VALUES}, optional={"tool_calls": VALUES}), max_size=3)
CELLS = st.text(max_size=5) | TURNS | st.lists(st.integers(-100, 300), max_size=4) | VALUES


def check(path, objective="pretrain"):
    with suppress(BroadloomError):
        rows = prepare(path, objective, length=96).train.read(0, 4)
        assert rows.tokens.min() >= 0
        assert ((rows.labels == IGNORED) | (rows.labels >= 0)).all()
        assert ((np.diff(rows.positions) == 1) | (rows.positions[:, 1:] == 0)).all()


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
        check(tmp_path / name)


def test_damaged_megatron_indices(tmp_path):
    random = np.random.default_rng(0)
    for _ in range(200):
        index = write_megatron(tmp_path / "corpus").with_suffix(".idx")
        index.write_bytes(damaged(index.read_bytes(), random))
        check(index)


@pytest.mark.parametrize("shape", MARKS)
@settings(max_examples=40, deadline=None)
@given(st.data())
def test_records_of_any_content(tmp_path_factory, shape, data):
    record = data.draw(st.dictionaries(KEYS, CELLS, max_size=2)) | {mark: data.draw(CELLS) for mark in MARKS[shape]}
    path = write_lines(tmp_path_factory.getbasetemp() / "fuzzed.jsonl", [record])
    check(path, "dpo" if shape == "preference" else "distill")
