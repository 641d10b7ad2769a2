import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broadloom.data import IGNORED, layouts
from broadloom.data.layouts import pack
from broadloom.errors import BroadloomError
from tests.data.fixtures import BYTES, END, everything, pieces, prepare, trained, write_lines
from tests.text.folders import load, write_folder

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STOP = "<|im_end|>"


def turns(*contents, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[number % 2], content), strict=True)) for number, content in enumerate(contents)]


def sharegpt(*contents):
    return turns(*contents, keys=("from", "value"), roles=("human", "gpt"))


def answer(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(write_folder(tmp_path_factory.mktemp("tokenizer"), template=TEMPLATE))


@pytest.fixture
def rows_of(tmp_path, tokenizer):
    def rows_of(records, objective="sft", **source):
        path = write_lines(tmp_path / "a.jsonl", records)
        return prepare({"path": path, **source}, objective, tokenizer, length=512).train_once

    return rows_of


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, *turns("One?", "1", "Add\n\n1", "2")]


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"messages": json.dumps(CHAT)}, {}),
        ({"messages": {key: [turn[key] for turn in CHAT] for key in SYSTEM}}, {}),
        ({"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]}, {}),
        ({"conversations": sharegpt("One?", "1", "Add\n\n1", "2"), "system": "Be brief.", "tools": ""}, {}),
        ({"instruction": "Add", "input": "1", "output": 2, "system": "Be brief.", "history": [["One?", "1"]]}, {}),
        (
            {"log": [{"who": turn["role"].title(), "said": turn["content"]} for turn in CHAT]},
            {"messages": "log", "role": "who", "content": "said"},
        ),
    ],
)
def test_every_spelling_of_a_chat_gives_the_same_rows(rows_of, tokenizer, record, fields):
    expected = rows_of([{"messages": CHAT}])
    assert trained(expected, tokenizer) == [f"1{STOP}2{STOP}"]
    assert rows_of([record], fields=fields).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("record", "targets"),
    [
        ({"prompt": "One?", "completion": " 1"}, " 1</s>"),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, f"2{STOP}"),
        ({"prompt": "One?", "completion": turns("One?", "1")}, f"1{STOP}"),
        ({"prompt": "One?", "completion": "1", "system": "Be brief."}, f"1{STOP}"),
    ],
)
def test_only_the_completion_is_trained(rows_of, tokenizer, record, targets):
    assert trained(rows_of([record]), tokenizer) == [targets]


def test_a_misspelt_role_is_reported(rows_of, caplog):
    rows_of([{"messages": [*CHAT, *turns("Three?", "3", roles=("user", "asistant"))]}])
    assert "'asistant' is unknown" in caplog.text


def test_padding_in_tokenised_rows_is_removed(tmp_path):
    record = {"input_ids": [5, 6, END, END], "attention_mask": [1, 1, 1, 0]}
    rows = everything(prepare(write_lines(tmp_path / "a.jsonl", [record]), "sft").train_once)
    assert pieces(rows) == [([5, 6, END], [6, END, IGNORED])]


def test_tool_calls_keep_their_own_arguments_in_every_container(tmp_path, rows_of, tokenizer):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {"b": "007"}}]
    tools = [{"name": "add"}]
    chats = [[*turns("Go"), {"role": "assistant", "tool_calls": [{"function": call}]}] for call in calls]
    records = [{"messages": chat, "tools": tools} for chat in chats]
    expected = rows_of(records)
    assert trained(expected, tokenizer) == [json.dumps(call) + STOP for call in calls]

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert prepare(tmp_path / "a.parquet", "sft", tokenizer, length=512).train_once.fingerprint == expected.fingerprint
    chats = [[*sharegpt("Go"), {"from": "function_call", "value": json.dumps(call)}] for call in calls]
    records = [{"conversations": chat, "tools": json.dumps(tools)} for chat in chats]
    assert rows_of(records).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "chosen": [answer("Yes")], "rejected": [answer("No")]},
        {"prompt": turns("Why?"), "chosen": "Yes", "rejected": "No"},
        {"prompt": turns("Why?"), "chosen": answer("Yes"), "rejected": answer("No")},
        {"prompt": "Why?", "chosen": turns("Why?", "Yes"), "rejected": turns("Why?", "No")},
        {"conversations": sharegpt("Why?"), "chosen": sharegpt("", "Yes")[1], "rejected": sharegpt("", "No")[1]},
        {"instruction": "Why?", "input": "", "chosen": "Yes", "rejected": "No"},
    ],
)
def test_every_spelling_of_a_preference_gives_the_same_rows(rows_of, tokenizer, record):
    expected = rows_of([{"chosen": turns("Why?", "Yes"), "rejected": turns("Why?", "No")}], "dpo")
    assert trained(expected, tokenizer) == [f"No{STOP}", f"Yes{STOP}"]
    assert rows_of([record], "dpo").fingerprint == expected.fingerprint


def test_a_shared_start_is_the_prompt(rows_of, tokenizer):
    plain = {"chosen": "Q: why? A: not so", "rejected": "Q: why? A: never"}
    chats = {"chosen": turns("a", "b", "c", "Yes"), "rejected": turns("a", "b", "c", "No")}
    assert trained(rows_of([plain, chats], "dpo"), tokenizer) == [
        " never</s>",
        " not so</s>",
        f"No{STOP}",
        f"Yes{STOP}",
    ]


def test_the_better_answers_can_be_used_for_sft(rows_of, tokenizer):
    record = {"prompt": "Why?", "chosen": turns("Why?", "Yes"), "rejected": turns("Why?", "No")}
    assert trained(rows_of([record], fields={"completion": "chosen"}), tokenizer) == [f"Yes{STOP}"]


def test_a_pair_keeps_its_number_and_its_row(tmp_path):
    records = [{"prompt": f"{number}?", "chosen": "Y", "rejected": "N" * (1 + number % 9)} for number in range(60)]
    sources = [write_lines(tmp_path / "a.jsonl", records[:20]), write_lines(tmp_path / "b.jsonl", records[20:])]
    data = prepare(sources, "dpo", training={"epochs": 2})

    def sequences(row_set):
        rows = everything(row_set)
        assert (rows.labels[rows.sequences == -1] == IGNORED).all()
        for numbers, tokens in zip(rows.sequences, rows.tokens, strict=True):
            assert set(numbers[numbers >= 0]) == set(numbers[numbers >= 0] ^ 1)
            yield from ((number, BYTES.decode(tokens[numbers == number][:-1])) for number in set(numbers) - {-1})

    once = sorted(sequences(data.train_once))
    assert [number for number, _ in once] == list(range(2 * data.train.pairs)) == list(range(120))
    assert all(text.endswith("YN"[number % 2]) for number, text in once)
    assert sorted(sequences(data.train)) == sorted(2 * once)


def test_pairs_that_cannot_be_compared_are_dropped_and_counted(tmp_path):
    answers = [("yes", "no"), ("yes", "n" * 20), ("same", "same"), ("yes", None)]
    records = [{"prompt": "p", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    data = prepare(write_lines(tmp_path / "a.jsonl", records), "dpo", length=24)
    assert data.train.pairs == 1
    assert [dropped.count for dropped in data.train_sources[0].dropped.values()] == [1, 1, 1]


LENGTHS = [("p" * 40, "answer"), ("p" * 10, "0123456789"), ("p", "fits")]


@pytest.mark.parametrize(("rule", "kept", "lost"), [("drop", ["fits"], 2), ("truncate", ["012345", "fits"], 1)])
def test_no_answer_is_trained_without_its_prompt(tmp_path, caplog, rule, kept, lost):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": text} for prompt, text in LENGTHS])
    data = prepare(path, "sft", length=16, too_long=rule)
    assert [text.removesuffix(BYTES.decode([END])) for text in trained(data.train_once)] == kept
    assert f"dropped {lost}" in caplog.text


def test_no_targets_at_all_is_an_error(tmp_path):
    path = write_lines(
        tmp_path / "a.jsonl", [{"prompt": "p" * 40, "completion": "a"}, {"prompt": "p", "completion": ""}]
    )
    with pytest.raises(BroadloomError, match=r"no tokens to train on.*line 2.*empty.*longer than 16"):
        prepare(path, "sft", length=16)


@pytest.mark.parametrize(
    ("record", "objective", "remedy"),
    [
        ({"messages": CHAT}, "pretrain", "Use the objective sft"),
        ({"text": "a"}, "sft", "Use the objective pretrain"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "sft", "Use the objective dpo"),
        ({"id": "1", "question": "Why?", "answer": "So."}, "sft", "{prompt: question, completion: answer}"),
        ({"instruction": "a", "cases": [{"output": "b"}]}, "sft", r"{output: cases\.\*\.output}"),
        ({"messages": [{"speaker": "user", "text": "a"}]}, "sft", "fields: {role: "),
        ({"messages": CHAT, "tools": [{"a": json.loads("[" * 99 + "]" * 99)}]}, "sft", "nested"),
    ],
)
def test_records_that_cannot_be_used_say_what_to_do(rows_of, record, objective, remedy):
    with pytest.raises(BroadloomError, match=f"a.jsonl, line 1: .*{remedy}"):
        rows_of([record], objective)


def test_distillation_streams_text_and_packs_chats(tmp_path):
    text = write_lines(tmp_path / "a.jsonl", [{"text": "a" * 100}])
    chats = write_lines(tmp_path / "b.jsonl", [{"prompt": "p" * 40, "completion": "c"}] * 2)
    targets = everything(prepare([text, chats], "distill").train_once).labels != IGNORED
    assert targets.sum(axis=1).tolist() == [64, 36, 2, 2]


def test_each_example_is_whole_and_seen_once_an_epoch_or_held_out(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "WINDOW", 64)
    answers = [f"{number:03}" + "x" * (number % 30) for number in range(300)]
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "p", "completion": text} for text in answers])
    data = prepare(path, "sft", training={"epochs": 2}, validation_share=0.1)
    held = trained(data.validation["held_out"])
    assert len(held) == 30
    assert sorted(trained(data.train) + 2 * held) == sorted(2 * [text + BYTES.decode([END]) for text in answers])


@given(st.lists(st.integers(1, 50), max_size=60))
def test_packing_places_every_example_once_within_the_capacity(lengths):
    rows = pack(np.array(lengths, np.int64), 50)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= 50 for row in rows)


@pytest.mark.parametrize("count", [500, 20_000])
@pytest.mark.parametrize("shape", ["uniform", "skewed"])
def test_chats_fill_their_rows(count, shape):
    shares = np.random.default_rng(0).random(count)
    lengths = (100 + 1900 * shares if shape == "uniform" else 100 * 20**shares).astype(np.int64)
    assert lengths.sum() / (4096 * len(pack(lengths, 4096))) >= 0.98
