import numpy as np
import pytest

from broadloom.data import prepare_data
from broadloom.errors import BroadloomError
from tests.data.fixtures import BYTES, config_for, prepare, texts_of, write_lines, write_texts

CALLS = [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {"b": "2"}}]
CHATS = [
    {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [{"function": call}]}]}
    for call in CALLS
]


def from_memory(rows, objective="pretrain", train=None, validation_data=None, **settings):
    config = config_for(train, objective, **settings)
    return prepare_data(config, BYTES, train_data=rows, validation_data=validation_data)


def test_a_list_and_a_dataset_give_the_rows_of_a_file(tmp_path):
    datasets = pytest.importorskip("datasets")
    expected = prepare(write_lines(tmp_path / "a.jsonl", CHATS), "sft", length=256).train.fingerprint
    for rows in (CHATS, datasets.Dataset.from_list(CHATS)):
        assert from_memory(rows, "sft", length=256).train.fingerprint == expected
    assert from_memory(CHATS[:1], "sft", length=256).train.fingerprint != expected


def test_arrays_are_read_as_lists():
    assert texts_of(from_memory([{"input_ids": np.array([97, 98, 256])}]).train_once) == ["ab"]


def test_rows_replace_the_sources_unless_one_stands_for_them(tmp_path):
    path = write_texts(tmp_path / "a.jsonl", ["file"])
    data = from_memory([{"text": "list"}], train=path, validation=path, validation_data={"news": [{"text": "today"}]})
    assert texts_of(data.train_once) == ["list"]
    assert {name: texts_of(rows) for name, rows in data.validation.items()} == {"news": ["today"]}
    mixed = from_memory([{"body": "list"}], train=[{"path": "train_data", "fields": {"text": "body"}}, path])
    assert [source.path for source in mixed.train_sources] == ["train_data", str(path)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "data.train: this is required"),
        (iter(CHATS), "train_data must be a list"),
        ({"text": ["a"]}, "train_data must be a list"),
        ([{"text": "a"}, {"txt": "b"}], r"train_data\[1\]: the record has no `text`"),
    ],
)
def test_unusable_rows_are_explained(rows, message):
    with pytest.raises(BroadloomError, match=message):
        from_memory(rows)


def test_evaluation_settings_are_idle_only_with_nothing_to_evaluate(caplog):
    settings = {"training": {"steps": 1, "evaluate_every": 1}}
    from_memory([{"text": "a"}], validation_data=[{"text": "b"}], **settings)
    assert not caplog.text
    from_memory([{"text": "a"}], **settings)
    assert "training.evaluate_every: has no effect without data.validation" in caplog.text
