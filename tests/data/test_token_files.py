import struct
import tracemalloc

import numpy as np
import pytest

from broadloom.data import IGNORED
from broadloom.errors import BroadloomError
from tests.data.fixtures import END, everything, prepare, texts_of, write_texts

TEXTS = ["first", "the second document", "3", "a fourth"]
DOCUMENTS = [[*text.encode(), END] for text in TEXTS]
TOKENS = [token for document in DOCUMENTS for token in document]


def write_index(stem, lengths, borders, code=8, width=2):
    lengths = np.array(lengths, "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * width
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(borders))
    stem.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + np.int64(borders).tobytes())


def write_megatron(stem, code=8, dtype="<u2"):
    """The second document is two sequences, as sentence splitting leaves it."""
    np.array(TOKENS, dtype).tofile(stem.with_suffix(".bin"))
    write_index(stem, [6, 4, 16, 2, 9], [0, 1, 3, 4, 5], code, np.dtype(dtype).itemsize)
    return stem


def assert_same_rows(path, tmp_path):
    for length in (2, 6, 7):
        rows = everything(prepare(path, length=length).train_once)
        expected = everything(prepare(write_texts(tmp_path / "a.jsonl", TEXTS), length=length).train_once)
        for name in ("tokens", "labels", "positions"):
            assert np.array_equal(getattr(rows, name), getattr(expected, name))


@pytest.mark.parametrize(("code", "dtype", "suffix"), [(8, "<u2", ""), (4, "<i4", ".bin"), (5, "<i8", ".*")])
def test_megatron_files_give_the_rows_of_their_text(tmp_path, code, dtype, suffix):
    assert_same_rows(f"{write_megatron(tmp_path / 'corpus', code, dtype)}{suffix}", tmp_path)


@pytest.mark.parametrize(("magic", "dtype"), [(None, "<u2"), (20240520, "<u2"), (20240801, "<u4")])
def test_nanogpt_shards_give_the_rows_of_their_text(tmp_path, magic, dtype):
    for number, tokens in enumerate([TOKENS[:26], TOKENS[26:]]):
        header = np.array([magic, 1, len(tokens)] + [0] * 253, "<i4").tobytes() if magic else b""
        (tmp_path / f"{number}.bin").write_bytes(header + np.array(tokens, dtype).tobytes())
    assert_same_rows(tmp_path / "*.bin", tmp_path)


def test_megatron_documents_are_held_out_whole(tmp_path):
    data = prepare(write_megatron(tmp_path / "corpus"), validation_share=0.5)
    assert (texts_of(data.train_once), texts_of(data.validation["held_out"])) == (TEXTS[::2], TEXTS[1::2])


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_cut_off_megatron_file_is_named(tmp_path, suffix):
    path = write_megatron(tmp_path / "corpus").with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(BroadloomError, match=f"corpus{suffix} is cut off"):
        prepare(tmp_path / "corpus")


def test_an_id_outside_the_vocabulary_is_found_when_it_is_read(tmp_path):
    np.array([1, 2, 50_256, END], "<u2").tofile(tmp_path / "a.bin")
    data = prepare(tmp_path / "a.bin")
    assert data.largest_token == 50_256
    with pytest.raises(BroadloomError, match="token 2 has the id 50256"):
        data.train.read(0, 1)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_trillion_tokens_are_read_at_any_step_in_little_memory(tmp_path, indexed):
    tokens, length = 10**12, 4000
    with (tmp_path / "corpus.bin").open("wb") as sparse:
        sparse.seek(2 * (tokens - 3))
        sparse.write(np.array([7, 8, END], "<u2").tobytes())
    if indexed:
        write_index(tmp_path / "corpus", [10**7] * 10**5, range(10**5 + 1))

    tracemalloc.start()
    data = prepare(tmp_path / "corpus.bin", length=length, training={"epochs": 2})
    late = data.train.read(data.train.length - 8, data.train.length)
    last = data.train_once.read(tokens // length - 1, tokens // length)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "corpus.bin").unlink()

    assert data.train.length == 2 * tokens // length
    assert (late.labels[:, :-1] != IGNORED).all()
    assert last.labels[0, -4:].tolist() == [7, 8, END, IGNORED]
    assert peak < 2**24


def test_a_limit_takes_a_token_files_first_documents(tmp_path):
    assert texts_of(prepare({"path": write_megatron(tmp_path / "corpus"), "limit": 2}).train_once) == TEXTS[:2]


@pytest.mark.parametrize("objective", ["pretrain", "sft", "dpo"])
def test_random_tokens_fill_every_row_and_never_change(objective):
    rows, again = (everything(prepare({"path": "random", "limit": 99}, objective, length=62).train) for _ in range(2))
    assert rows.tokens.shape == (99, 62) and np.array_equal(rows.tokens, again.tokens)
    assert set(rows.tokens.ravel()) == set(range(259))
    trained = rows.labels[:, :-1] != IGNORED
    assert trained.sum() == 99 * (61 - (objective == "dpo"))
    assert np.array_equal(rows.labels[:, :-1][trained], rows.tokens[:, 1:][trained])
