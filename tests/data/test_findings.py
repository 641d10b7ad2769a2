"""Whatever a record holds is in the tokens or in a report, and what the report offers works."""

import itertools
import logging
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.errors import BroadloomError
from tests.data.fixtures import SHORT, marked, prepare_records, shown
from tests.data.test_examples import answer, sharegpt, turns

CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_CHAT = [
    *turns("Add one"),
    {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None},
    {"role": "tool", "content": "2", "tool_call_id": "call_1", "name": "add"},
    answer("It is 2"),
]
BOOKKEEPING = {"id": "a-17", "source": "the web", "created": "2024-01-02 03:04", "score": 0.5, "meta": {"ok": True}}
SHAREGPT = {"role": "from", "content": "value"}
ALPACA = {"instruction": "Say it", "output": "So be it"}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def offered(text):
    found = re.search(r"fields: (\{[^`]*?\})\}?`", text)
    return found and yaml.safe_load(found[1])


@pytest.mark.parametrize(
    ("record", "objective"),
    [
        ({"text": "Some words", "url": "https://example.org/a"}, "pretrain"),
        ({"messages": TOOL_CHAT, "tools": [{"name": "add", "description": "Adds\nup"}], "prompt": "Add one"}, "sft"),
        ({"conversations": sharegpt("a", "b"), "system": "", "tools": "[]"}, "sft"),
        ({**ALPACA, "input": "", "history": []}, "sft"),
        ({"prompt": "a", "completion": "b"}, "sft"),
        ({"prompt": "a b", "chosen": turns("a b", "c d"), "rejected": turns("a b", "e")}, "dpo"),
        ({"input_ids": [1, 2], "attention_mask": [1, 1], "token_type_ids": [0, 0]}, "sft"),
    ],
)
def test_bookkeeping_gets_one_line_and_no_warning(caplog, record, objective):
    caplog.set_level(logging.INFO)
    prepare_records([record | BOOKKEEPING] * 2, objective)
    assert not warnings(caplog)
    assert len(caplog.messages) == 1
    assert all(f"`{name}` (2)" in caplog.text for name in BOOKKEEPING)


@pytest.mark.parametrize(
    ("record", "objective", "mapping", "expected"),
    [
        ({**ALPACA, "context": "Paris"}, "sft", {"input": "context"}, "Say it\n\nParis$"),
        ({**ALPACA, "input": "a", "hint": "b c"}, "sft", {"input": ["input", "hint"]}, "Say it\n\na\n\nb c$"),
        ({**ALPACA, "system_prompt": "Be kind"}, "sft", {"system": "system_prompt"}, "system:Be kind$"),
        ({**ALPACA, "full answer": "Or not"}, "sft", {"output": ["output", "full answer"]}, "it\n\nOr not$»"),
        ({"task": "Pick one", "chosen": "It is a", "rejected": "It is b"}, "dpo", {"input": "task"}, "user:Pick one$"),
        ({"title": "On wool", "text": "It is warm"}, "pretrain", {"text": ["title", "text"]}, "wool\n\nIt is"),
        ({"input_ids": [*b"abc"], "keep": [0, 0, 1]}, "sft", {"loss_mask": "keep"}, "ab«c»"),
        ({"messages": [*turns("a"), answer("b") | {"cot": "I think"}]}, "sft", {"reasoning_content": "cot"}, "I think"),
        (
            {"messages": [*turns("a"), answer("b") | {"ok": False}, *turns("c", "d")]},
            "sft",
            {"weight": "ok"},
            ":b$user",
        ),
    ],
)
def test_unused_text_and_flags_are_named_once_with_a_mapping_that_uses_them(
    caplog, record, objective, mapping, expected
):
    for _ in ("tokenised", "cached"):
        caplog.clear()
        prepare_records([record] * 3, objective, SHORT)
        (warning,) = warnings(caplog)
        assert "3 records (first: train_data[0])" in warning
        assert offered(warning) == mapping
    caplog.clear()
    assert expected in "".join(shown([record], objective, SHORT, fields=mapping, reasoning="keep"))
    prepare_records([record], objective, SHORT, ignore=re.search("`(.*?)`", warning)[1])
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("record", "mapping"),
    [
        ({**ALPACA, "is_spam": False}, None),
        ({**ALPACA, "is_correct": 0}, {"label": "is_correct"}),
        ({"messages": [*turns("a"), answer("b") | {"skip_loss": True}]}, None),
        ({"messages": [*turns("a"), answer("b") | {"weight": 0.5}]}, None),
        ({"messages": turns("a", "b", "c"), "chosen": answer("d e")}, {"prompt": "messages", "completion": "chosen"}),
    ],
)
def test_a_mapping_for_an_unused_field_is_right_or_absent(caplog, record, mapping):
    prepare_records([record])
    (warning,) = warnings(caplog)
    assert offered(warning) == mapping


def test_the_usual_fields_of_a_dropped_record_are_not_called_unused(caplog):
    prepare_records([ALPACA, {**ALPACA, "output": "", "system": "Be kind", "tools": [{"name": "add"}]}])
    assert [warning.partition(" (")[0] for warning in warnings(caplog)] == ["train_data: dropped 1"]


def test_a_mapped_field_may_be_absent_from_some_records_but_not_from_all():
    records = [ALPACA, {**ALPACA, "rules": "Be kind"}]
    assert "system:Be kind" in shown(records, template=SHORT, fields={"system": "rules"})[0]
    with pytest.raises(BroadloomError, match="maps `system` to `rule`, which no record has"):
        shown(records, fields={"system": "rule"})


@pytest.mark.parametrize(
    ("record", "objective", "mapping"),
    [
        ({"id": "1", "question": "Why?", "answer": "So."}, "sft", {"instruction": "question", "output": "answer"}),
        (
            {"instruction": "Why?", "context": "A long passage", "response": "So.", "category": "open qa"},
            "sft",
            {"input": "context", "output": "response"},
        ),
        (
            {"answer": "4", "problem": "2+2?", "solution": "It is 4"},
            "sft",
            {"instruction": "problem", "output": "solution"},
        ),
        ({"instruction": "a", "cases": [{"output": "b"}]}, "sft", {"output": "cases.*.output"}),
        ({"log": turns("a", "b", keys=("who", "said"))}, "sft", {"messages": "log", "role": "who", "content": "said"}),
        ({"messages": turns("a", "b", keys=("who", "text"))}, "sft", {"role": "who", "content": "text"}),
        ({"prompt": "a", "chosen": [answer("b c")], "rejected": [answer("d e")]}, "sft", {"completion": "chosen"}),
        (
            {"chosen_turns": turns("a", "b"), "rejected_turns": turns("a", "c")},
            "dpo",
            {"chosen": "chosen_turns", "rejected": "rejected_turns"},
        ),
        (
            {
                "input": {"messages": turns("a")},
                "preferred_output": [answer("b")],
                "non_preferred_output": [answer("c")],
            },
            "dpo",
            {"chosen": "preferred_output", "rejected": "non_preferred_output", "prompt": "input.messages"},
        ),
        ({"french": "Il pleut", "english": "It rains"}, "sft", None),
        ({"question": "Which?", "choices": ["the first", "the last"], "answer": "A"}, "sft", None),
        ({"prompt": "Why?", "response_a": "It is so", "response_b": "It is not"}, "sft", None),
        ({"prompt": "Why?", "response_a": "It is so", "response_b": "It is not"}, "dpo", None),
    ],
)
def test_an_offered_mapping_is_right_or_absent(caplog, record, objective, mapping):
    with pytest.raises(BroadloomError) as caught:
        prepare_records([record], objective)
    assert offered(str(caught.value)) == mapping
    if mapping:
        assert shown([record], objective, fields=mapping)
        assert all("`rejected`" in warning for warning in warnings(caplog))


# A template is put together from these pieces, each of which keeps or loses one kind of text.
PIECES = {
    "tools": ["{{ tools | tojson }}", "{{ (tools or []) | map(attribute='function.name') | join(' ') }}"],
    "notice": ["{{ notice }}", ""],
    "reasoning": ["{{ turn.reasoning_content }} ", ""],
    "aside": ["{{ turn.aside }} ", ""],
    "content": [
        "{{ turn.content }}",
        "{{ turn.content | tojson }}",
        "{{ turn.content.rpartition('</think>')[2] }}",
        "{{ turn.content if not turn.tool_calls }}",
        "{{ turn.content.split('\\n')[-1] }}",
    ],
    "call": ["{{ call.function | tojson }}", "{{ call.function.name }}"],
}
TEMPLATES = st.fixed_dictionaries({name: st.sampled_from(ways) for name, ways in PIECES.items()}).map(
    lambda piece: (
        f"{piece['tools']} {piece['notice']} {{% for turn in messages %}}[{{{{ turn.role }}}}] {piece['reasoning']}"
        f"{piece['aside']}{piece['content']} {{% for call in turn.tool_calls %}}{piece['call']}{{% endfor %}}"
        "{{ eos_token }}{% endfor %}{{ '[assistant] ' if add_generation_prompt }}"
    )
)


@st.composite
def marked_records(draw):
    """A record, its objective, and for each marker in it the words with which a report would own up to its loss."""
    numbers, reports = itertools.count(), {}

    def text(*words):
        markers = [f"m{next(numbers)}x" for _ in range(2)]
        reports.update(dict.fromkeys(markers, words))
        return f"the {markers[0]}\nand {markers[1]}"

    def some(**makers):
        return {name: make() for name, make in makers.items() if draw(st.booleans())}

    def texts(*names):
        return some(**{name: lambda name=name: text(f"`{name}`") for name in names})

    def turn(role):
        lost = [f"part of a {role} message", *["words beside a tool call"] * (role == "assistant")]
        content = text(*lost)
        if role == "assistant" and draw(st.booleans()):
            content = f"<think>{text('out reasoning', *lost)}</think>{content}"
        if draw(st.booleans()):
            content = [{"type": "text", "text": content, **texts("caption")}]
        calls = some(
            reasoning_content=lambda: text("out reasoning", "`reasoning_content`"),
            tool_calls=lambda: [{"name": "run", "arguments": {"code": text("call's arguments")}, **texts("why")}],
        ) if role == "assistant" else {}  # fmt: skip
        return {"role": role, "content": content, **texts("aside"), **calls}

    def either(role):
        return [turn(role)] if draw(st.booleans()) else text(f"part of a {role} message")

    def chat():
        return [
            turn(role) for role in ["system"] * draw(st.booleans()) + ["user", "assistant"] * draw(st.integers(1, 2))
        ]

    objective, make = draw(st.sampled_from([
        ("pretrain", lambda: {"text": text()}),
        ("sft", lambda: {"input_ids": [*text().encode()]}),
        ("sft", lambda: {"messages": chat()}),
        ("sft", lambda: {"conversations": [{SHAREGPT.get(key, key): one[key] for key in one} for one in chat()]}),
        ("sft", lambda: {"instruction": text("part of a user message"), "output": either("assistant")}),
        ("sft", lambda: {"prompt": either("user"), "completion": either("assistant")}),
        ("dpo", lambda: {"prompt": either("user"), "chosen": either("assistant"), "rejected": either("assistant")}),
        ("dpo", lambda: {"question": either("user"), "chosen": either("assistant"), "rejected": either("assistant")}),
    ]))  # fmt: skip
    beside = some(
        system=lambda: text("`system`", "part of a system message"),
        Input=lambda: text("`Input`", "part of a user message"),
        reasoning_content=lambda: text("`reasoning_content`", "out reasoning"),
        history=lambda: [[text("`history`", f"part of a {role} message") for role in ("user", "assistant")]],
        tools=lambda: [{"name": "run", "description": text("`tools`", "tool's description")}],
        chat_template_kwargs=lambda: {"notice": text("`chat_template_kwargs`", "`chat_template_kwargs.notice`")},
        extra=lambda: {"deep": [text("`extra`")]},
    )
    return make() | beside | texts("context", "notes"), objective, reports


@pytest.mark.slow
@settings(max_examples=120, deadline=None, derandomize=True)
@given(marked_records(), TEMPLATES, st.sampled_from([None, "keep"]))
def test_every_marker_ends_up_in_the_tokens_or_in_a_report(drawn, template, reasoning):
    record, objective, reports = drawn
    data = prepare_records([record], objective, template, 4096, reasoning=reasoning)
    source = data.train_sources[0]
    assert not source.findings.dropped
    tokens = "".join(marked(data)).replace("«", "")
    said = " ".join(line for level, line in source.findings.lines(True) if level == logging.WARNING)
    for marker, words in reports.items():
        assert marker in tokens or any(word in said for word in words)
    assert bool(said) == any(marker not in tokens for marker in reports)  # no false alarm
    assert not (reasoning and "out reasoning" in said)
