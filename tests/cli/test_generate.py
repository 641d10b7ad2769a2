import json

import pytest

import broadloom
from tests.commands import run
from tests.generation.models import save_llama

pytestmark = pytest.mark.slow

GREEDY = ("--temperature", 0, "--max-new-tokens", 6, "--device", "cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_llama(folder)
    return folder


def expected(model, prompt, **settings):
    return broadloom.generate(model, prompt, temperature=0, max_new_tokens=6, device="cpu", **settings)


def test_json_holds_the_new_tokens_and_the_size_of_the_cache(model):
    job = run("generate", model, "--prompt", "hello", *GREEDY, "--json")
    result, wanted = json.loads(job.stdout), expected(model, "hello")
    assert (result["text"], result["token_ids"]) == (wanted.text, wanted.token_ids)
    assert result["cache_bytes"] == pytest.approx(2 * 2 * 2 * 16 * 16 * 4, rel=0.01)  # one block of 16 tokens
    assert "tokens/s" in job.stderr and "KV cache" in job.stderr


def test_the_terminal_gets_the_prompt_and_no_control_characters(model):
    assert run("generate", model, "--prompt", "a\x1b[2J", *GREEDY).stdout.startswith("a\\x1b[2J")


def test_prompts_come_from_lines_or_records(model, tmp_path):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "two"}]
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\r\n")
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "one"}}\n{json.dumps({"messages": messages})}\n')

    def tokens(*arguments):
        results = json.loads(run("generate", model, "--prompts", *arguments, *GREEDY, "--json").stdout)
        return [result["token_ids"] for result in results]

    assert tokens(tmp_path / "a.jsonl") == [expected(model, prompt).token_ids for prompt in ("one", messages)]
    chats = [expected(model, [messages[0], {"role": "user", "content": text}]).token_ids for text in ("one", "two")]
    assert tokens(tmp_path / "a.txt", "--chat", "--system", "Be brief") == chats


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "either --prompt"),
        (["generate", "--prompt", ""], "The prompt is empty"),
        (["generate", "--prompts", "questions.jsonl"], "questions.jsonl, line 1: the record has no `prompt`"),
        (["recall", "--lengths", "512"], "the model allows 256"),
        (["recall", "--lengths", "1k"], "whole numbers"),
    ],
)
def test_a_mistake_gets_one_message(model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "questions.jsonl").write_text('{"question": "a"}\n')
    assert message in run(arguments[0], model, *arguments[1:], status=1).stderr


def test_recall_prints_a_table_and_writes_a_picture(model, tmp_path):
    job = run("recall", model, "--depths", 3, "--trials", 2, "--heat-map", tmp_path / "map.svg", "--device", "cpu")
    rows = [line.split() for line in job.stdout.splitlines()[:2]]
    assert rows == [["tokens", "0%", "50%", "100%"], ["256", "0", "0", "0"]]
    assert (tmp_path / "map.svg").read_text().startswith("<svg")


def test_recall_data_never_overwrites(tmp_path):
    arguments = ("recall-data", tmp_path / "keys.jsonl", "--length", 100, "--examples", 5)
    run(*arguments)
    assert "exists" in run(*arguments, "--seed", 1, status=1).stderr
    records = [json.loads(line) for line in (tmp_path / "keys.jsonl").read_text().splitlines()]
    assert [record["completion"] in record["prompt"] for record in records] == [True] * 5
