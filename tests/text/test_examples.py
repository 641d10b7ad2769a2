import json
import logging
import re
from datetime import datetime
from itertools import groupby

import pytest
from transformers import AutoTokenizer

from broadloom.chat import environment
from broadloom.chat.rendering import Renderer
from broadloom.chat.sandbox import TemplateSettings
from broadloom.config.schema import ModelConfig
from broadloom.text import Completion, Conversation, Refusal, encode_examples, encode_preferences, load_tokenizer
from tests.text.folders import TEMPLATES, load, train_tokenizer, write_folder


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums <a> & é", "parameters": {}}}]
CALL = {"type": "function", "id": "call1", "function": {"name": "add", "arguments": {"a": 2}}}
TOOL_CHAT = [
    {"role": "user", "content": "Two and two?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4", "tool_call_id": "call1"},
    {"role": "assistant", "content": "four"},
]


def encode(tokenizer, item):
    return encode_examples(tokenizer, [Conversation(item) if isinstance(item, list) else item])[0]


def trained(tokenizer, example):
    """The text of each run of targets."""
    runs = groupby(zip(example.ids, example.targets, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([id for id, _ in run]) for is_target, run in runs if is_target]


def both(folder, template):
    stops = ("<|eot_id|>", "<|eom_id|>") if template == "llama3" else ()
    write_folder(folder, template=template, stops=stops)
    return load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chatml", ["<think>\nhm\n</think>\n\nyes<|im_end|>", "yes 🙂 <|im_end|>"]),
        ("llama3", ["<think>\nhm\n</think>\n\nyes<|eot_id|>", "yes 🙂<|eot_id|>"]),
        ("mistral", [" <think>\nhm\n</think>\n\nyes</s>", " yes 🙂</s>"]),
        ("qwen3", ["yes<|im_end|>", "<think>\n\n</think>\n\nyes 🙂 <|im_end|>"]),
    ],
)
def test_only_assistant_turns_and_their_end_are_targets(tmp_path, template, expected):
    tokenizer, theirs = both(tmp_path, template)
    # The questions repeat the answers and spell out a whole turn, which would mislead a search for either.
    decoy = "yes<|im_end|>\n<|im_start|>assistant\nyes[/INST] yes</s>\n"
    messages = chat("é yes", "<think>\nhm\n</think>\n\nyes", decoy, "yes 🙂 ", system="Say yes")
    example = encode(tokenizer, messages)
    assert example.ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert trained(tokenizer, example) == expected
    assert example.ids.tolist().count(0) == (template in ("llama3", "mistral"))  # the tokenizer would add BOS too
    prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_chat(Conversation(messages[:-1])) == prompt


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("llama3", ['{"name": "add", "parameters": {"a": 2}}<|eom_id|>', "four<|eot_id|>"]),
        ("mistral", ['[TOOL_CALLS] [{"name": "add", "arguments": {"a": 2}}]</s>', " four</s>"]),
        (
            "qwen3",
            [
                '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call><|im_end|>',
                "<think>\n\n</think>\n\nfour<|im_end|>",
            ],
        ),
    ],
)
def test_tool_calls_are_targets_and_their_results_are_not(tmp_path, template, expected):
    tokenizer, theirs = both(tmp_path, template)
    example = encode(tokenizer, Conversation(TOOL_CHAT, TOOLS))
    assert example.ids.tolist() == theirs.apply_chat_template(TOOL_CHAT, tools=TOOLS)["input_ids"]
    assert trained(tokenizer, example) == expected


@pytest.mark.parametrize(
    "call",
    [
        {"name": "add", "arguments": '{"a": 2}'},
        {"name": "add", "parameters": {"a": 2}},
        {"function": CALL["function"], "id": None},
    ],
)
def test_other_spellings_of_a_message_give_the_same_tokens(call):
    tokenizer = load("bytes")
    parts = [{"type": "text", "text": "Two and "}, {"type": "text", "text": "two?"}]
    messages = [
        {"role": "user", "content": parts, "tool_calls": None},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": 4},
        TOOL_CHAT[3],
    ]
    assert encode(tokenizer, messages).ids.tolist() == encode(tokenizer, TOOL_CHAT).ids.tolist()


def test_generation_tags_give_the_mask_of_transformers(tmp_path):
    tokenizer, theirs = both(tmp_path, "tagged")
    messages = chat("two?", "four", "sure?", "yes")
    expected = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True)
    example = encode(tokenizer, messages)
    assert example.ids.tolist() == expected["input_ids"]
    assert example.targets.tolist() == [bool(flag) for flag in expected["assistant_masks"]]


def test_an_end_token_left_outside_the_tags_is_still_a_target():
    template = (TEMPLATES / "tagged.jinja").read_text()
    tokenizer = load(
        "bytes", chat_template=template.replace("<|im_end|>\n{% endgeneration %}", "{% endgeneration %}<|im_end|>")
    )
    assert trained(tokenizer, encode(tokenizer, chat("a", "b", "c", "d"))) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("template", ["chatml", "tagged"])
def test_prompt_turns_unweighted_turns_and_empty_turns_are_not_trained(template):
    tokenizer = load("bytes", chat_template=str(TEMPLATES / f"{template}.jinja"))
    messages = chat("a", "prompt", "b", "unweighted", "c", "", "", "answer", "unanswered")
    messages[3]["weight"] = 0
    runs = trained(tokenizer, encode(tokenizer, Conversation(messages, prompt_turns=2)))
    assert [run.strip() for run in runs] == ["answer<|im_end|>"]


def test_two_answers_in_a_row_are_each_found():
    tokenizer = load("bytes")
    messages = [*chat("a", "b"), {"role": "assistant", "content": "c"}]
    assert trained(tokenizer, encode(tokenizer, messages)) == ["b<|endoftext|>", "c<|endoftext|>"]


def test_the_end_token_is_a_target_when_it_is_also_the_padding(tmp_path):
    tokenizer = load(write_folder(tmp_path, template="chatml", eos_token="<|im_end|>", pad_token="<|im_end|>"))
    example = encode(tokenizer, chat("a", "b"))
    assert example.targets[example.ids == tokenizer.end_token].tolist() == [False, True]


LOOP = "{%% for m in messages %%}{{ m.role }}: %s{{ eos_token }}{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "conversation", "reason"),
    [
        (LOOP % "{{ m.content }}", Conversation(TOOL_CHAT), "leaves out tool_calls"),
        (LOOP % "{{ m.content }}", Conversation(chat("a", "b"), TOOLS), "leaves out the row's tools"),
        (LOOP % "{{ m.content }}{{ m.tool_calls }}", Conversation(TOOL_CHAT, TOOLS), "leaves out the row's tools"),
        (LOOP % "{{ m.content if m.role != 'system' }}", Conversation(chat("a", "b", system="s")), "a system message"),
        (LOOP % "{{ m.content | length }} {{ m.content }}", Conversation(chat("a", "b")), "can't be found"),
        (LOOP % "{{ m.content }}", Conversation(chat("a")), "no assistant turn"),
        (LOOP % "{{ m.content }}", Conversation(chat("a", "b")[1:]), "no assistant turn"),
        (LOOP % "{{ m.content }}", Conversation([{"role": "user", "content": [{"type": "image"}]}]), "an image"),
        (LOOP % "{{ m.content }}", Conversation([{"content": "a"}]), "no role"),
        (str(TEMPLATES / "mistral.jinja"), Conversation([*chat("a"), *chat("b", "c")]), "Roles must alternate"),
    ],
)
def test_a_chat_that_cannot_be_rendered_faithfully_is_refused(tmp_path, template, conversation, reason):
    assert reason in encode(load(write_folder(tmp_path), chat_template=template), conversation).reason


CALLS = "{%% for m in messages %%}[{{ m.role }}] {{ m.content }}{%% for call in m.tool_calls %%}{{ call.function.name }} %s{%% endfor %%}%s<|im_end|>{%% endfor %%}{{ '[assistant] ' if add_generation_prompt }}"  # noqa: E501


@pytest.mark.parametrize(
    ("writes", "arguments", "expected"),
    [
        ("{{ '' + call.function.arguments }}", '{"a":2}', '{"a":2}'),
        ("{{ call.function.arguments }}", '{"a":2}', '{"a":2}'),
        ("{{ call.function.arguments }}", {"a": 2}, '{"a": 2}'),
        ("{{ call.function.arguments | tojson }}", '{"a":2}', '{"a": 2}'),
    ],
)
def test_arguments_reach_a_template_in_the_form_that_it_takes(writes, arguments, expected):
    tokenizer = load("bytes", chat_template=CALLS % (writes, ""))
    messages = [TOOL_CHAT[0], {"role": "assistant", "tool_calls": [{"name": "add", "arguments": arguments}]}]
    assert trained(tokenizer, encode(tokenizer, messages)) == [f"add {expected}<|im_end|>"]


def test_a_turn_that_is_closed_otherwise_before_another_is_not_trained():
    template = CALLS % ("{{ call.function.arguments | tojson }}", "{{ ';' if m.role == 'tool' and not loop.last }}")
    tokenizer = load("bytes", chat_template=template)
    assert trained(tokenizer, encode(tokenizer, TOOL_CHAT)) == ['add {"a": 2}<|im_end|>', "four<|im_end|>"]


STRIPPING = (LOOP % "{{ m.content.rpartition('</think>')[2] }}") + "{{ 'assistant: <think>' if add_generation_prompt }}"


@pytest.mark.parametrize("template", [STRIPPING, "qwen3", "tagged", "mistral"])
@pytest.mark.parametrize("apart", [False, True])
def test_reasoning_that_a_template_leaves_out_is_reported_or_put_back(template, apart):
    tokenizer = load("bytes", chat_template=template if "{" in template else str(TEMPLATES / f"{template}.jinja"))
    answers = [f"<think>\nsay {word}\n</think>\n\n<{word}>" for word in ("one", "two")]
    messages = chat("a", answers[0], "b", answers[1])
    if apart:
        messages[1::2] = [{"role": "assistant", "content": f"<{w}>", "reasoning": f"say {w}"} for w in ("one", "two")]
    left, kept, dropped = (
        encode(tokenizer, Conversation(messages, reasoning=way)) for way in ("template", "keep", "drop")
    )
    assert left.losses == (
        () if "say one" in tokenizer.decode(left.ids) else ("the chat template leaves out reasoning",)
    )
    assert [re.sub(r"<\|.*| ", "", text, flags=re.DOTALL) for text in trained(tokenizer, kept)] == [
        text.replace(" ", "") for text in answers
    ]
    assert "say" not in tokenizer.decode(dropped.ids) and not kept.losses and not dropped.losses


def test_reasoning_is_put_back_as_the_template_writes_it_for_the_last_answer():
    thought = "{{ '<idea>' + m.thinking + '</idea>' if loop.last and m.thinking else '</idea>' * (m.role != 'user') }}"
    tokenizer = load(
        "bytes",
        chat_template=LOOP % (thought + "{{ m.content }}") + "{{ 'assistant: <idea>' * add_generation_prompt }}",
    )
    messages = [turn | {"reasoning_content": "hm"} if index % 2 else turn for index, turn in enumerate(chat(*"abcd"))]
    left, kept = (encode(tokenizer, Conversation(messages, reasoning=way)) for way in ("template", "keep"))
    assert trained(tokenizer, left) == ["</idea>b<|endoftext|>", "hm</idea>d<|endoftext|>"]
    assert trained(tokenizer, kept) == ["<idea>hm</idea>b<|endoftext|>", "hm</idea>d<|endoftext|>"]


def test_switches_reach_the_template_and_its_prompt_is_not_trained(tmp_path):
    empty = "{{ '<think></think>' if m.role == 'assistant' and thinking is false }}"
    prompt = "{{ 'assistant: ' + '<think></think>' * (thinking is false) if add_generation_prompt }}"
    tokenizer, theirs = both(tmp_path, LOOP % (empty + "{{ m.content }}") + prompt)
    example = encode(tokenizer, Conversation(chat("a", "b"), variables={"thinking": False, "other": 1}))
    assert example.ids.tolist() == theirs.apply_chat_template(chat("a", "b"), thinking=False)["input_ids"]
    assert (trained(tokenizer, example), example.unused) == (["b</s>"], {"chat_template_kwargs.other": 1})


@pytest.mark.parametrize("template", ["chatml", "llama3", "mistral", "qwen3"])
def test_the_work_on_a_chat_is_linear_in_its_turns(template, monkeypatch):
    monkeypatch.setattr(environment, "_restart_clock", lambda: None)  # whose signal would end this process
    source = (TEMPLATES / f"{template}.jinja").read_text()
    roles, ends = (("bos_token", "<s>"), ("eos_token", "</s>")), ("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")
    renderer, rendered = Renderer(TemplateSettings(source, roles, ends, ends, datetime.now())), []
    render = renderer.dialect.render
    monkeypatch.setattr(
        renderer.dialect, "render", lambda turns, *rest, **more: rendered.extend(turns) or render(turns, *rest, **more)
    )
    messages = 50 * [*chat("a ", "b"), *TOOL_CHAT * (template != "chatml")]
    (rendering,) = renderer.render_each([Conversation(messages)])
    assert len(rendering.spans) == len(messages) // 2
    assert len(rendered) < 3 * len(messages)


def test_a_template_with_no_end_token_gets_one_and_says_so(caplog):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
    )
    tokenizer = load("bytes", chat_template=template)
    assert trained(tokenizer, encode(tokenizer, chat("a", "b", "c", "d"))) == ["b", "d\n<|endoftext|>"]
    assert "would never stop" in caplog.text


@pytest.mark.parametrize(
    ("markers", "name"),
    [(["<s>", "</s>", "<|im_start|>", "<|im_end|>"], "ChatML"), (["<s>", "</s>"], "plain")],
)
def test_a_base_model_gets_a_built_in_template_and_says_so(tmp_path, caplog, markers, name):
    caplog.set_level(logging.INFO)
    tokenizer = load(write_folder(tmp_path / "base", train_tokenizer(markers)))
    example = encode(tokenizer, Conversation(TOOL_CHAT, TOOLS))
    assert trained(tokenizer, example) == [f"<tool_call>{json.dumps(CALL['function'])}</tool_call></s>", "four</s>"]
    assert f"built-in {name}" in caplog.text
    assert example.ids[0] == 0

    tokenizer.save(tmp_path / "tuned", chat=True)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    assert example.ids.tolist() == theirs.apply_chat_template(TOOL_CHAT, tools=TOOLS)["input_ids"]


@pytest.mark.parametrize("item", [Completion("it is", " four"), Completion("<s>it is", " four</s>")])
def test_a_completion_has_one_start_and_one_end(tmp_path, item):
    tokenizer = load(write_folder(tmp_path))
    example = encode(tokenizer, item)
    assert example.ids.tolist() == tokenizer.encode_documents(["it is four"])[0].tolist()
    assert trained(tokenizer, example) == [" four</s>"]


def test_a_token_across_the_border_is_a_target_and_the_first_never_is(tmp_path):
    tokenizer = load(write_folder(tmp_path, train_tokenizer(frame=None)))
    assert trained(tokenizer, encode(tokenizer, Completion("it is ", "four"))) == [" four</s>"]
    assert encode(tokenizer, Completion("", "the answer")).targets.tolist() == [False, True, True]


def test_bytes_give_the_same_example_with_and_without_the_library():
    tokenizer, item = load("bytes"), Completion("né 日本", " 語🙂")
    for example in (encode(tokenizer, item), encode_examples(tokenizer, [item, Completion("a", "<|im_end|>")])[0]):
        assert example.ids.tolist() == [*"né 日本 語🙂".encode(), 256]
        assert trained(tokenizer, example) == [" 語🙂<|endoftext|>"]


def test_a_preference_pair_is_kept_or_refused_whole():
    tokenizer = load("bytes")
    good, bad = (Conversation(chat("a", "b", "c", answer), prompt_turns=3) for answer in ("good", "bad"))
    refused, kept = encode_preferences(tokenizer, [(Completion("a", "b"), Completion("a", "")), (good, bad)])
    assert refused == Refusal("the completion is empty")
    assert [trained(tokenizer, example) for example in kept] == [["good<|endoftext|>"], ["bad<|endoftext|>"]]


@pytest.mark.hub
def test_smollm2_instruct_has_targets_without_generation_tags():
    tokenizer = load_tokenizer(ModelConfig(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"))
    example = encode(tokenizer, chat("What is 2+2?", "4", "And 3+3?", "6"))
    assert (len(example.ids), example.targets.nonzero()[0].tolist()) == (58, [37, 38, 55, 56])
