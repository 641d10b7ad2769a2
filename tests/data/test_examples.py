import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broadloom.data import IGNORED, layouts
from broadloom.data.layouts import pack
from broadloom.data.tokens import corpus
from broadloom.errors import BroadloomError
from tests.data.fixtures import (
    BYTES,
    END,
    SHORT,
    everything,
    marked,
    prepare,
    shown,
    texts_of,
    trained,
    with_template,
    write_lines,
    write_texts,
)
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
        ({"Messages": repr(CHAT)}, {}),
        ({"messages": [{**turn, "content": [{"text": part} for part in turn["content"]]} for turn in CHAT]}, {}),
        ({"messages": [{**turn, "content": [{"type": "text", "value": turn["content"]}]} for turn in CHAT]}, {}),
        ({"instruction": "Add", "Input": "1", "output": "2", "history": CHAT[:3], "system": math.nan}, {}),
        ({"a": "Add", "b": "1", "output": "2", "history": CHAT[:3], "input": math.nan}, {"instruction": ["a", "b"]}),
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
        ({"prompt": json.dumps(CHAT[:4]), "completion": json.dumps(CHAT[4:])}, f"2{STOP}"),
        ({"prompt": "A user?", "completion": '{"role": "admin", "content": 1}'}, '{"role": "admin", "content": 1}</s>'),
        ({"prompt": "One?", "completion": turns("One?", "1")}, f"1{STOP}"),
        ({"prompt": "One?", "completion": "1", "system": "Be brief."}, f"1{STOP}"),
    ],
)
def test_only_the_completion_is_trained(rows_of, tokenizer, record, targets):
    assert trained(rows_of([record]), tokenizer) == [targets]


def test_a_misspelt_role_is_reported(rows_of, caplog):
    rows_of([{"messages": [*CHAT, *turns("Three?", "3", roles=("user", "asistant"))]}])
    assert "'asistant' is unknown" in caplog.text


IDS = [*b"abcde"]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"attention_mask": [0, 1, 1, 1, 0]}, ["b«cd»"]),
        ({"completion_mask": [0, 0, 0, 1, 1]}, ["abc«de»"]),
        ({"assistant_masks": [False, True, True, True, False], "labels": [97, -100, 99, 100, 101]}, ["ab«cd»e"]),
        ({"position_ids": [0, 1, 2, 0, 1]}, ["a«bc»", "d«e»"]),
        ({"attention_mask": [1, 1, 2, 2, 0]}, ["a«b»", "c«d»"]),
        ({"seq_lengths": [3, 2], "loss_mask": [0, 0, 1, 1, 1]}, ["ab«c»", "d«e»"]),
    ],
)
def test_tokenised_rows_lose_their_padding_and_keep_their_masks_and_borders(masks, expected):
    assert shown([{"input_ids": IDS, **masks}]) == expected


@pytest.mark.parametrize("key", ["weight", "loss", "train", "loss_weight"])
def test_a_flagged_turn_is_not_trained(key, caplog):
    chat = turns("2+2?", "Five", "Again", "Four")
    chat[1][key], chat[3][key] = False, 1
    assert shown([{"messages": chat}], template=SHORT) == ["user:2+2?$assistant:Five$user:Again$assistant:«Four$»"]
    assert not caplog.text


@pytest.mark.parametrize("no", [False, "False"])
def test_an_unwanted_answer_is_dropped_and_counted(caplog, no):
    records = [{"prompt": "2+2?", "completion": "5", "label": no}, {"prompt": "2+2?", "completion": "4", "label": True}]
    assert shown(records) == ["2+2?«4$»"]
    assert "dropped 1 (first: train_data[0]): `label` is false" in caplog.text
    assert len(shown(records, ignore=["label"])) == 2


def test_text_that_refers_to_images_is_dropped_and_counted(caplog):
    records = [
        {"messages": turns("<image>Who?", "Ada"), "images": ["1.jpg"]},
        {"messages": turns("a", "b"), "images": []},
    ]
    assert len(shown(records)) == 1
    assert "dropped 1 (first: train_data[0]): the text refers to `images`" in caplog.text


def test_an_input_follows_its_prompt_unless_that_holds_it():
    records = [{"prompt": prompt, "input": "1 and 2", "completion": "3"} for prompt in ("Add", "Add 1 and 2.")]
    assert shown(records) == ["Add\n\n1 and 2«3$»", "Add 1 and 2.«3$»"]


@pytest.mark.parametrize("shard_bytes", [1, 2**20])
def test_one_record_that_needs_the_template_gives_it_to_the_whole_source(tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(corpus, "SHARD_BYTES", shard_bytes)
    write_lines(
        tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d", "system": ""}]
    )
    write_lines(tmp_path / "b.jsonl", [{"prompt": "e", "completion": "f", "system": "s"}])
    expected = ["system:s$user:e$assistant:«f$»", "user:a$assistant:«b$»", "user:c$assistant:«d$»"]
    assert marked(prepare(tmp_path / "*.jsonl", "sft", with_template(SHORT))) == expected


def test_the_older_function_call_and_typed_parts_are_tool_calls():
    call, tools = {"name": "add", "arguments": '{"a": 1}'}, [{"name": "add"}]
    question, thought = turns("Go")[0], {"reasoning_content": "Hm"}
    usual = [question, {"role": "assistant", "tool_calls": [call], **thought}, {"role": "tool", "content": "1"}]
    older = [question, {"role": "assistant", "function_call": call, **thought}, {"role": "function", "content": "1"}]
    parts = [{"type": "reasoning", "value": "Hm"}, {"type": "tool_call", "value": json.dumps(call)}]
    expected = shown([{"messages": usual, "tools": tools}])
    assert '«<think>\nHm\n</think>\n\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>$»' in expected[0]
    assert shown([{"messages": older, "functions": tools}]) == expected
    assert shown([{"messages": [question, answer(parts), usual[2]], "tools": tools}]) == expected


@pytest.mark.parametrize("switches", [{"brief": True}, '{"brief": true}'])
def test_a_record_sets_the_templates_variables(switches):
    records = [{"messages": turns("a", "b"), "chat_template_kwargs": switches}, {"messages": turns("a", "b")}]
    texts = shown(records, template="{{ 'Brief.' if brief else 'Long.' }}" + SHORT)
    assert [text.partition("user")[0] for text in texts] == ["Brief.", "Long."]


@pytest.mark.parametrize("shard_bytes", [1, 2**20])
def test_a_limit_takes_the_first_records_and_reads_no_further(tmp_path, monkeypatch, shard_bytes):
    monkeypatch.setattr(corpus, "SHARD_BYTES", shard_bytes)
    write_texts(tmp_path / "a.jsonl", "ab")
    (tmp_path / "b.jsonl").write_text('{"text": "c"}\n{"text": "d"}\nbroken')
    assert texts_of(prepare({"path": tmp_path / "*.jsonl", "limit": 3}).train_once) == ["a", "b", "c"]


def test_a_hopeless_chat_is_dropped_before_it_is_rendered_and_kept_when_it_may_fit(caplog):
    records = [{"messages": turns(*"ab" * 600)}, {"messages": turns("a", "b")}]
    assert len(shown(records, template=SHORT)) == 1
    assert "dropped 1 (first: train_data[0]): longer than 512 tokens" in caplog.text
    assert len(shown(records, template=SHORT, length=2**14)) == 2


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
        {"question": "Why?", "chosen": "Yes", "rejected": "No"},
        {"prompt": json.dumps(turns("Why?")), "chosen": json.dumps([answer("Yes")]), "rejected": repr(answer("No"))},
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
    assert trained(rows_of([plain], "dpo"), tokenizer) == [" never</s>", " not so</s>"]
    assert trained(rows_of([chats], "dpo"), tokenizer) == [f"No{STOP}", f"Yes{STOP}"]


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
    assert [dropped.count for dropped in data.train_sources[0].findings.dropped.values()] == [1, 1, 1]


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
