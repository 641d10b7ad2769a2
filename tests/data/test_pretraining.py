from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.config.schema import ModelConfig, Source
from broadloom.data import IGNORED, evaluation_rows
from broadloom.data.order import Interleaving, permute
from broadloom.data.tokens import long_text
from broadloom.errors import BroadloomError
from broadloom.text import load_tokenizer
from tests.data.fixtures import BYTES, END, everything, pieces, prepare, texts_of, write_lines, write_texts
from tests.text.folders import write_folder

DOCUMENTS = [f"document {number} " + "x" * (number % 23) for number in range(200)]


def test_a_cut_document_restarts_its_positions_and_keeps_its_target(tmp_path):
    rows = everything(prepare(write_texts(tmp_path / "a.jsonl", ["ab", "cdef"]), length=5).train_once)
    a, b, c, d, e, f = b"abcdef"
    assert rows.tokens.tolist() == [[a, b, END, c, d], [e, f, END, 0, 0]]
    assert rows.labels.tolist() == [[b, END, IGNORED, d, e], [f, END, IGNORED, IGNORED, IGNORED]]
    assert rows.positions.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 0, 1]]
    assert rows.sequences is None


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text("abcé", min_size=1, max_size=20), min_size=1, max_size=8), st.integers(2, 12))
def test_every_target_is_scored_once(tmp_path_factory, texts, length):
    path = write_texts(tmp_path_factory.mktemp("texts") / "a.jsonl", texts)
    rows = everything(evaluation_rows(Source(path=str(path)), BYTES, "pretrain", length, BYTES.vocab_size))
    scored = rows.labels != IGNORED
    documents = [[*text.encode(), END] for text in texts]
    assert rows.tokens[scored].tolist() == [token for ids in documents for token in ids[:-1]]
    assert rows.labels[scored].tolist() == [token for ids in documents for token in ids[1:]]
    assert scored.any(axis=1).all()
    assert all(END not in tokens[:-1] for tokens, _ in pieces(rows))


def test_each_epoch_holds_every_row_once_in_a_new_order(tmp_path):
    data = prepare(write_texts(tmp_path / "a.jsonl", DOCUMENTS), training={"epochs": 3})
    size = data.rows_per_epoch
    epochs = [data.train.read(size * epoch, size * (epoch + 1)).tokens.tolist() for epoch in range(3)]
    assert data.train.length == 3 * size
    assert all(sorted(epoch) == sorted(everything(data.train_once).tokens.tolist()) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_rows_depend_on_the_seed_and_their_number_only(tmp_path):
    path = write_texts(tmp_path / "a.jsonl", DOCUMENTS)
    short = prepare(path, training={"steps": 10, "batch_size": 3}).train
    moved = prepare(path.rename(tmp_path / "b.jsonl"), training={"steps": 50, "batch_size": 7}, cache=tmp_path).train
    reseeded = prepare(tmp_path / "b.jsonl", seed=1).train
    assert (short.length, moved.length) == (30, 350)
    assert short.fingerprint == moved.fingerprint != reseeded.fingerprint
    assert np.array_equal(short.read(11, 17).tokens, moved.read(0, 30).tokens[11:17])
    assert not np.array_equal(short.read(0, 30).tokens, reseeded.read(0, 30).tokens)


def test_rows_past_the_end_are_fillers(tmp_path):
    rows = prepare(write_texts(tmp_path / "a.jsonl", ["abc"]), length=8).train.read(0, 3)
    assert (rows.labels != IGNORED).sum(axis=1).tolist() == [3, 0, 0]
    assert rows.positions[1:].tolist() == [list(range(8))] * 2


@pytest.mark.parametrize(("weight", "expected"), [(3, [120, 40]), (None, [32, 128])])
def test_sources_mix_by_weight_or_else_by_size(tmp_path, weight, expected):
    small, large = write_texts(tmp_path / "a.jsonl", ["a" * 63] * 2), write_texts(tmp_path / "b.jsonl", ["b" * 63] * 8)
    data = prepare([{"path": small, "weight": weight}, {"path": large}], training={"steps": 20, "batch_size": 8})
    firsts = everything(data.train).tokens[:, 0].tolist()
    assert [firsts.count(token) for token in b"ab"] == expected


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=9))
def test_interleaving_counts_each_source_through_and_keeps_the_shares(weights):
    interleaving, given_so_far = Interleaving(weights), Counter()
    for row in range(200):
        source, count = interleaving.locate(row)
        assert count == given_so_far[source]
        given_so_far[source] += 1
    assert all(abs(given_so_far[source] - 200 * weight / sum(weights)) <= 2 for source, weight in enumerate(weights))


@given(st.integers(1, 300), st.integers(0, 2**70))
@settings(max_examples=40, deadline=None)
def test_permute_is_a_permutation(length, seed):
    assert sorted(permute(index, length, (seed,)) for index in range(length)) == list(range(length))


def test_permute_leaves_no_trace_of_the_order():
    places = np.array([permute(index, 10**9, (0, 0, 0)) for index in range(4000)])
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.05
    assert np.histogram(places, bins=10, range=(0, 10**9))[0].min() > 330


def test_the_held_out_share_is_whole_documents_from_all_over(tmp_path):
    data = prepare(write_texts(tmp_path / "a.jsonl", DOCUMENTS), validation_share=0.1)
    kept, held = texts_of(data.train_once), texts_of(data.validation["held_out"])
    assert sorted(kept + held) == sorted(DOCUMENTS)
    assert [DOCUMENTS.index(text) // 10 for text in held] == list(range(20))


def test_one_document_shares_its_targets_between_training_and_validation(tmp_path):
    (tmp_path / "book.txt").write_text("word " * 200)
    data = prepare(tmp_path / "book.txt", validation_share=0.1)
    counts = [(everything(rows).labels != IGNORED).sum() for rows in (data.train_once, data.validation["held_out"])]
    assert counts == [901, 99]


def test_validation_sets_are_named_and_unshuffled(tmp_path):
    path = write_texts(tmp_path / "a.jsonl", DOCUMENTS)
    data = prepare(path, validation=[path, {"path": path, "name": "again"}])
    assert list(data.validation) == ["a.jsonl", "again"]
    assert texts_of(data.validation["again"]) == DOCUMENTS
    with pytest.raises(BroadloomError, match="its own `name`"):
        prepare(path, validation=[path, path])


def test_tokenised_rows_are_used_as_given_with_wide_ids(tmp_path):
    records = [{"input_ids": [5, 70_000, 7, 8]}, {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}]
    data = prepare(write_lines(tmp_path / "a.jsonl", records), length=4)
    rows = everything(data.train_once)
    assert rows.tokens.tolist() == [record["input_ids"] for record in records]
    assert rows.labels.tolist() == [[70_000, 7, 8, IGNORED], [IGNORED, 3, 4, IGNORED]]
    assert data.largest_token == 70_000


def test_a_long_text_gets_the_tokens_that_it_would_get_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(long_text, "PIECE", 600)
    tokenizer = load_tokenizer(ModelConfig(tokenizer=str(write_folder(tmp_path / "tokenizer"))))
    words = np.random.default_rng(0).choice(["the", "river", "rose", "\n\n", "   ", "2+2?", "é漢", "assistant"], 5000)
    text = " ".join(words) + "".join(words[words > " z"])
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    rows = everything(prepare(tmp_path / "a.txt", tokenizer=tokenizer).train_once)
    assert rows.labels[rows.labels != IGNORED].tolist() == tokenizer.encode_documents([text])[0][1:].tolist()
