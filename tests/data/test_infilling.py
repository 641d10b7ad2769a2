import re

import numpy as np
import pytest

from broadloom.data import IGNORED
from broadloom.errors import BroadloomError
from tests.data.fixtures import BYTES, everything, pieces, prepare, write_texts
from tests.text.folders import load, write_folder

MARKERS = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
MOVED = re.compile("<s><fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)</s>")
TEXT = "the user asks the assistant 日本語 and the answer is four"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(write_folder(tmp_path_factory.mktemp("tokenizer")), special_tokens=MARKERS)


def infilled(tmp_path, tokenizer, texts, length=1024, seed=0, **fim):
    source = {"path": write_texts(tmp_path / "a.jsonl", texts), "fim": fim}
    return prepare(
        source, tokenizer=tokenizer, length=length, seed=seed, training={"steps": 200, "batch_size": 1}
    ).train


def test_a_share_of_documents_is_moved_in_both_orders_and_keeps_its_text(tmp_path, tokenizer):
    documents = pieces(everything(infilled(tmp_path, tokenizer, [TEXT] * 2, rate=0.75, suffix_first=0.25)))
    assert all(labels == [*ids[1:], IGNORED] for ids, labels in documents)
    texts = [tokenizer.decode(ids) for ids, _ in documents]
    moved = [found.groups() for found in map(MOVED.fullmatch, texts) if found]
    assert all(prefix + middle + suffix == TEXT for prefix, suffix, middle in moved)
    assert texts.count(f"<s>{TEXT}</s>") == 400 - len(moved) == pytest.approx(100, abs=25)
    assert sum(not prefix for prefix, _, _ in moved) / len(moved) == pytest.approx(0.25, abs=0.08)
    assert any(re.fullmatch(r"[ist]+ant .*", suffix) for _, suffix, _ in moved)  # inside the one token " assistant"


def test_a_long_document_is_moved_within_each_row(tmp_path, tokenizer):
    text = " ".join(map(str, range(999)))
    rows = everything(infilled(tmp_path, tokenizer, [text], length=64, rate=1, suffix_first=0))
    full = [row for row in range(200) if rows.positions[row, -1] == 63 and rows.labels[row, -1] == tokenizer.end_token]
    assert len(full) > 150 and np.array_equal(rows.labels[full, :-1], rows.tokens[full, 1:])
    for row in full:
        _, prefix, suffix, middle = re.split("|".join(MARKERS), tokenizer.decode(rows.tokens[row]))
        assert prefix + middle + suffix in text


def test_a_row_depends_only_on_the_seed_and_its_number(tmp_path, tokenizer):
    first, again, other = (infilled(tmp_path, tokenizer, [TEXT] * 9, seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.read(0, 8).tokens[5:], again.read(5, 8).tokens)
    assert not np.array_equal(first.read(0, 1).tokens, first.read(1, 2).tokens)
    assert not np.array_equal(first.read(0, 1).tokens, other.read(0, 1).tokens)
    assert first.fingerprint != infilled(tmp_path, tokenizer, [TEXT] * 9, rate=0.4).fingerprint


def test_missing_markers_and_marked_answers_are_refused(tmp_path, tokenizer):
    with pytest.raises(BroadloomError, match=r"lacks the markers <fim_prefix>.*model\.special_tokens"):
        infilled(tmp_path, BYTES, [TEXT])
    with pytest.raises(BroadloomError, match="fim: is for plain text"):
        prepare({"path": "random", "limit": 1, "fim": {}}, "sft", tokenizer)
