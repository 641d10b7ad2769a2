import json
import struct

import numpy as np
import pytest
import yaml

from broadloom.errors import BroadloomError
from tests.data.fixtures import END, everything, marked, prepare, texts_of
from tests.data.test_fuzz import damaged, gives_rows
from tests.data.test_token_files import TEXTS, assert_same_rows, write_megatron


def write_prepared(path, texts, **spans):
    """Each keyword names a section, and gives each document's list of spans. A $ in a text is the end token."""
    documents = [[END if byte == ord("$") else byte for byte in f"{text}$".encode()] for text in texts]
    content = bytearray(b"fast_llm_prepared_dataset" + bytes(8) + b"lm begin")
    index = {"type": "language_model", "image_patches": {"type": "none"}}

    def add(name, marker, lists, value_type, border_type, **facts):
        begin, values = len(content), np.array([value for one in lists for value in one], value_type)
        borders = np.cumsum([0, *map(len, lists)]).astype(border_type)
        content.extend(f"{marker} begin".encode() + values.tobytes() + borders.tobytes() + f"{marker} end".encode())
        index[name] = {"type": marker, "begin": begin, "end": len(content), "num_documents": len(lists), **facts}
        index[name][f"num_{marker}s"] = len(values)

    add("tokens", "token", documents, "<i2", "<i8", data_type="int16")
    for name, lists in spans.items():
        add(name, "range", lists, "<i4", "<i4")
    content += b"lm end"
    content[25:33] = struct.pack(">Q", len(content))
    path.write_bytes(content + struct.pack(">I", len(json.dumps(index))) + json.dumps(index).encode())
    return path


def memmap(path, texts):
    return {"type": "memmap", "path": write_prepared(path, texts).name}


def write_config(path, source):
    path.write_text(yaml.safe_dump(source))
    return path


def test_a_file_gives_the_rows_of_its_text(tmp_path):
    assert_same_rows(write_prepared(tmp_path / "a.fast_llm_dataset", TEXTS), tmp_path)


def test_masked_spans_are_not_trained_wherever_a_row_ends(tmp_path):
    spans = [[(0, 2), (3, 4)], [], [(1, 9)]]
    path = write_prepared(tmp_path / "a.fast_llm_dataset", ["abcde", "fg", "hi"], loss_masking_spans=spans)
    assert marked(prepare(path, "sft")) == ["ab«c»d«e$»", "f«g$»", "hi$"]
    for length in (2, 3, 64):
        labels = everything(prepare(path, length=length).train_once).labels
        assert labels[labels >= 0].tolist() == [*b"ce", END, *b"g", END]


def test_a_document_with_both_answers_is_a_pair(tmp_path):
    spans = {"chosen_spans": [[(2, 6)], [(1, 3)]], "rejected_spans": [[(8, 11)], [(4, 6)]]}
    path = write_prepared(tmp_path / "a.fast_llm_dataset", ["Q:yes$Q:no", "?a$?b"], **spans)
    data = prepare(path, "dpo")
    assert marked(data) == ["?«a$»", "?«b$»", "Q:«no$»", "Q:«yes$»"]
    assert everything(data.train_once).sequences[0, :18].tolist() == [0] * 6 + [1] * 5 + [2] * 3 + [3] * 3 + [-1]
    assert marked(prepare({"path": path, "limit": 1}, "dpo")) == ["Q:«no$»", "Q:«yes$»"]
    with pytest.raises(BroadloomError, match="Use the objective dpo"):
        prepare(path)


def test_a_folders_configs_slice_its_shards_into_splits(tmp_path):
    first, second = memmap(tmp_path / "0.fast_llm_dataset", "ab"), memmap(tmp_path / "1.fast_llm_dataset", "cdef")
    training = {
        "type": "blended",
        "datasets": [first, {"type": "slice", "dataset": second, "end": 0.75}],
        "weights": [4, 6],
    }
    write_config(tmp_path / "fast_llm_config_training.yaml", {"config": training, "metadata": {}})
    write_config(tmp_path / "fast_llm_config_validation.yaml", {"type": "slice", "dataset": second, "begin": 0.75})
    data = prepare(tmp_path, validation={"path": tmp_path, "split": "validation"})
    assert (texts_of(data.train_once), texts_of(*data.validation.values())) == ([*"abcde"], ["f"])


def test_a_blend_keeps_its_weights(tmp_path):
    (tmp_path / "old").mkdir()
    write_megatron(tmp_path / "old/corpus")
    write_config(tmp_path / "old/inner.yaml", {"type": "memmap", "path": "corpus"})
    parts = [memmap(tmp_path / "0.fast_llm_dataset", ["x" * 999]), {"type": "file", "path": "old/inner.yaml"}]
    path = write_config(tmp_path / "mix.yaml", {"type": "blended", "datasets": parts, "weights": [1, 3]})
    rows = everything(prepare(path, training={"steps": 5, "batch_size": 8}).train)
    assert (rows.tokens[:, 0] == ord("x")).sum() == 10


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"type": "fim", "dataset": {}}, "the type fim.* Set the source's `fim`"),
        ({"type": "blended", "datasets": [], "weights": [1]}, "needs a weight"),
        ({"type": "file", "path": "fast_llm_config.yaml"}, "includes itself"),
        ({"type": "memmap", "path": "gone.fast_llm_dataset"}, "gone.fast_llm_dataset can't be read"),
        ([], "doesn't describe"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, source, message):
    with pytest.raises(BroadloomError, match=message):
        prepare(write_config(tmp_path / "fast_llm_config.yaml", source))


def test_a_cut_off_foreign_or_damaged_file_is_named(tmp_path):
    path = write_prepared(tmp_path / "a.fast_llm_dataset", TEXTS, loss_masking_spans=[[(0, 1)]] * len(TEXTS))
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for content, message in [
        (whole[:-9], "is cut off"),
        (whole[:30], "is cut off"),
        (b"PK" + whole, "doesn't start as"),
    ]:
        path.write_bytes(content)
        with pytest.raises(BroadloomError, match=f"a.fast_llm_dataset {message}"):
            prepare(path)
    for _ in range(200):
        path.write_bytes(damaged(whole, random))
        gives_rows(path)
