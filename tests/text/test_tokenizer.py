import json
import pickle

import pytest
import tokenizers
from transformers import AutoTokenizer, GenerationConfig

from broadloom.config.schema import ModelConfig
from broadloom.errors import BroadloomError
from broadloom.text import Conversation, load_tokenizer
from tests.text.folders import TEMPLATES, load, train_tokenizer, write_folder

TEXTS = ["the answer is  four\r\n", "naïve 日本語 🙂\x00\x7f\xad", ""]
QUESTION = [{"role": "user", "content": "Hi"}]


def documents(tokenizer, texts=TEXTS):
    return [ids.tolist() for ids in tokenizer.encode_documents(texts)]


def test_bytes_are_their_own_ids():
    tokenizer = load_tokenizer(ModelConfig())
    expected = [[*text.encode(), 256] for text in TEXTS]
    assert (tokenizer.vocab_size, tokenizer.end_token) == (259, 256)
    assert documents(tokenizer) == expected
    assert documents(tokenizer, [*TEXTS, "a<|im_end|>"]) == [*expected, [97, 258, 256]]  # through the library
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", ["bytes", "trained"])
def test_transformers_encodes_the_export_as_we_do(tmp_path, name, chat):
    tokenizer = load(name if name == "bytes" else write_folder(tmp_path / name, template="llama3"))
    tokenizer.save(tmp_path / "export", chat)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert [theirs(text).input_ids for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
    prompt = theirs.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert prompt == tokenizer.encode_chat(Conversation(QUESTION))
    assert len(theirs) == tokenizer.vocab_size
    assert theirs.eos_token_id == tokenizer.stops(chat)[0]


def test_a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn(tmp_path):
    base = write_folder(tmp_path / "base")
    tokenizer = load(base, chat_template=str(TEMPLATES / "chatml.jinja"))
    tokenizer.save(tmp_path / "tuned", chat=True)
    turn_end = tokenizer.encode("<|im_end|>", special_tokens=False)[0]
    assert AutoTokenizer.from_pretrained(tmp_path / "tuned").eos_token_id == turn_end
    assert GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == [turn_end, 1]
    assert tokenizer.config_ids(chat=True) == {"bos_token_id": 0, "eos_token_id": [turn_end, 1]}
    assert load(tmp_path / "tuned").stop_tokens == (turn_end, 1)

    load(base).save(tmp_path / "pretrained", chat=False)
    assert not load(tmp_path / "pretrained").has_chat_template
    assert tokenizer.config_ids(chat=False)["eos_token_id"] == 1


def test_truncation_and_padding_in_the_file_are_off_and_the_file_is_exported_unchanged(tmp_path):
    saved = train_tokenizer()
    expected = [[*saved.encode(text).ids, 1] for text in TEXTS]
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    tokenizer = load(write_folder(tmp_path / "model", saved))
    assert documents(tokenizer) == expected
    tokenizer.save(tmp_path / "export", chat=False)
    assert (tmp_path / "export/tokenizer.json").read_bytes() == (tmp_path / "model/tokenizer.json").read_bytes()


def test_a_tokenizer_that_adds_its_end_token_gets_no_second_one(tmp_path):
    saved = train_tokenizer(frame="<s> $A </s>")
    tokenizer = load(write_folder(tmp_path, saved))
    assert documents(tokenizer) == [saved.encode(text).ids for text in TEXTS]
    assert tokenizer.encode("yes") == saved.encode("yes").ids[:-1]


def test_the_vocabulary_reaches_the_largest_id(tmp_path):
    saved = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "far": 70_000}, "</s>"))
    tokenizer = load(write_folder(tmp_path, saved))
    assert tokenizer.vocab_size == 70_001
    assert documents(tokenizer, ["far"]) == [[70_000, 0]]


def test_new_special_tokens_take_the_next_ids_and_survive_export(tmp_path):
    tokenizer = load("bytes", special_tokens=("<|im_end|>", "<think>"))
    assert (tokenizer.vocab_size, documents(tokenizer, ["a<think>"])) == (260, [[97, 259, 256]])
    tokenizer.save(tmp_path, chat=False)
    assert AutoTokenizer.from_pretrained(tmp_path)("a<think>").input_ids == [97, 259]


def test_tokens_that_only_the_settings_declare_get_the_ids_of_transformers(tmp_path):
    size = train_tokenizer().get_vocab_size()
    declared = {
        str(size + 1): {"content": "<shut>", "special": True},
        str(size): {"content": "<open>", "special": True},
    }
    tokenizer = load(write_folder(tmp_path, added_tokens_decoder=declared, extra_special_tokens=["<more>"]))
    text = "<open>yes<shut><more>"
    assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert tokenizer.encode("<open><shut>", special_tokens=False) == [size, size + 1]


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    first, second = (write_folder(tmp_path / name) for name in "ab")
    assert load(first).fingerprint == load(second / "tokenizer.json").fingerprint
    assert load(first).fingerprint == pickle.loads(pickle.dumps(load(first))).fingerprint
    others = [
        load(first),
        load("bytes"),
        load(first, special_tokens=("<new>",)),
        load(first, chat_template=str(TEMPLATES / "qwen3.jinja")),
        load(write_folder(second, eos_token="<|im_end|>")),
    ]
    assert len({tokenizer.fingerprint for tokenizer in others}) == len(others)


def test_a_template_comes_from_text_a_file_or_a_model(tmp_path):
    path = TEMPLATES / "qwen3.jinja"
    names = [path.read_text(), str(path), str(write_folder(tmp_path, template="qwen3"))]
    assert len({load("bytes", chat_template=name).fingerprint for name in names}) == 1


def test_a_separate_template_for_tools_is_used_with_tools(tmp_path):
    named = {"default": "chatml", "tool_use": "qwen3"}
    stored = [{"name": name, "template": (TEMPLATES / f"{file}.jinja").read_text()} for name, file in named.items()]
    tokenizer, theirs = load(write_folder(tmp_path, chat_template=stored)), AutoTokenizer.from_pretrained(tmp_path)
    for tools in (None, [{"name": "add"}]):
        expected = theirs.apply_chat_template(QUESTION, tools=tools, add_generation_prompt=True, tokenize=False)
        assert tokenizer.chat.prompt(Conversation(QUESTION, tools)) == expected


def test_a_bare_file_ends_documents_with_its_usual_end_token(tmp_path):
    train_tokenizer().save(str(tmp_path / "mine.json"))
    assert load(tmp_path / "mine.json").end_token == 1
    train_tokenizer(["<pad>"], frame=None).save(str(tmp_path / "mine.json"))
    with pytest.raises(BroadloomError, match=r"no end token.*special_tokens"):
        load(tmp_path / "mine.json")
    tokenizer = load(tmp_path / "mine.json", special_tokens=("<|endoftext|>",))
    assert tokenizer.end_token == tokenizer.vocab_size - 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", '{"version": "1.', "not a tokenizer.json"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer_config.json", "{", "tokenizer_config.json"),
        ("tokenizer_config.json", json.dumps({"chat_template": [1]}), "list of named templates"),
    ],
)
def test_broken_files_are_named(tmp_path, file, content, message):
    path = write_folder(tmp_path) / file
    path.unlink()
    if content:
        path.write_text(content)
    with pytest.raises(BroadloomError, match=message):
        load(tmp_path)


def test_a_missing_template_file_is_named():
    with pytest.raises(BroadloomError, match=r"model\.chat_template.*missing\.jinja"):
        load("bytes", chat_template="missing.jinja")


def test_half_a_character_is_refused(tmp_path):
    for tokenizer in (load("bytes"), load(write_folder(tmp_path))):
        with pytest.raises(BroadloomError, match="half of a character"):
            tokenizer.encode_documents(["fine", "broken \ud83d"])


@pytest.mark.hub
def test_smollm2_is_encoded_by_its_file_and_so_is_its_export(tmp_path):
    base = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = load_tokenizer(ModelConfig(pretrained=base, chat_template=f"{base}-Instruct"))
    assert documents(tokenizer, ["a   1"]) == [[81, 333, 33, 0]]
    tokenizer.save(tmp_path, chat=True)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs("a   1").input_ids, theirs.eos_token) == ([81, 333, 33], "<|im_end|>")
