import asyncio
import gc
import json
import re
import signal
import threading

import openai
import pytest
import requests
import torch

from broadloom.generation.generator import Generator
from broadloom.generation.native_decoder import NativeDecoder
from broadloom.generation.sampling import Sample
from broadloom.serving import worker
from broadloom.serving.server import Limits
from broadloom.text import Conversation
from tests.commands import run, start
from tests.generation.models import BYTES, save_llama, tiny_model
from tests.serving.servers import KEY, serving, wait_until

# The client calls the completions route deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

MODEL, HELLO = "runs/tiny", [{"role": "user", "content": "Hello"}]
SIGNED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def generator():
    return Generator(tiny_model({"block": 16, "local_blocks": 1, "stride": 2}), BYTES)


@pytest.fixture(scope="module")
def address(generator):
    with pytest.MonkeyPatch.context() as patch, serving(generator) as address:
        patch.setattr(worker, "IDLE_SECONDS", 0.2)
        yield address


@pytest.fixture(scope="module")
def client(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def health(address):
    return requests.get(f"{address}/health").json()


def test_completions_are_the_generators_whole_or_streamed(client, generator):
    prompts = [[5, 6, 7], [99]]
    settings = {"seed": 3, "top_p": 0.9, "temperature": 1.0, "stop": list("abcdefghij")}
    expected = generator.generate(prompts, samples=2, max_new_tokens=16, **settings)
    request = {"model": MODEL, "prompt": prompts, "n": 2, "presence_penalty": 0, "suffix": None, **settings}
    reasons = ["length" if one.finish == "max_new_tokens" else "stop" for one in expected]
    assert set(reasons) == {"stop", "length"}

    whole = client.completions.create(**request)
    assert [(one.text, one.finish_reason) for one in whole.choices] == [
        *zip((one.text for one in expected), reasons, strict=True)
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        4,
        sum(len(one.token_ids) for one in expected),
    )

    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(one.text for one in own) == choice.text
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert last.usage == whole.usage


def test_chats_are_the_generators_whole_or_streamed(client, generator):
    (expected,) = generator.generate([Conversation(HELLO)], max_new_tokens=9, temperature=0)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    request = {"model": MODEL, "temperature": 0, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(messages=HELLO, **request).choices[0]
    with client.chat.completions.stream(messages=parts, **request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices[0]
    for choice in (whole, streamed):
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert [one.logprob for one in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-5)
        assert all(
            len(one.top_logprobs) == 2 and one.top_logprobs[0].token == one.token for one in choice.logprobs.content
        )
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]


@pytest.mark.parametrize("new", [0, 3])
def test_echo_gives_the_models_own_log_probabilities_at_any_temperature(client, generator, new):
    request = {"prompt": "né?", "max_tokens": new, "temperature": 0.5, "seed": 0, "echo": True, "logprobs": 1}
    choice = client.completions.create(model=MODEL, **request).choices[0]
    (drawn,) = generator.generate(["né?"], max_new_tokens=3, temperature=0.5, seed=0)
    tokens = torch.tensor(BYTES.encode("né?") + drawn.token_ids[:new])
    expected, logprobs = generator.model(tokens[None])[0, :-1].log_softmax(dim=1), choice.logprobs
    assert choice.text == "né?" + drawn.text * bool(new)
    assert (logprobs.tokens[:4], logprobs.text_offset[:4]) == (["n", "token_id:195", "token_id:169", "?"], [0, 1, 1, 2])
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == pytest.approx(expected.gather(1, tokens[1:, None])[:, 0].tolist(), abs=1e-4)
    assert [max(top.values()) for top in logprobs.top_logprobs[1:]] == pytest.approx(
        expected.amax(1).tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("completions", b"{", 400, "one JSON object"),
        ("completions", b"[" * 5000, 400, "one JSON object"),
        ("completions", rb'{"prompt": "\ud800"}', 400, "one JSON object"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "`temperature`"),
        ("completions", {}, 400, "`prompt` is missing"),
        ("completions", {"prompt": []}, 400, "is empty"),
        ("completions", {"prompt": ["a", 1]}, 400, "`prompt` must be a text, a list"),
        ("completions", {"prompt": [259]}, 400, "has token 259"),
        ("completions", {"prompt": [10**30]}, 400, "flat list of token ids"),
        ("completions", {"prompt": "a" * 257}, 400, "the model allows 256"),
        ("completions", {"prompt": "a" * 250, "max_tokens": 9}, 400, "room for 7 new ones"),
        ("completions", {"prompt": "a" * 2**16}, 413, "65,536 bytes"),
        ("completions", {"prompt": ["a", "b"], "n": 200}, 400, "400 choices"),
        ("completions", {"prompt": "a", "frequency_penalty": 1}, 400, "doesn't support `frequency_penalty`"),
        ("completions", {"prompt": "a", "temprature": 1}, 400, "Did you mean temperature?"),
        ("completions", {"prompt": "a", "stop": [""]}, 400, "`stop` must be"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "only the model `runs/tiny`"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "`messages.0.content` is missing"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "isn't text"),
        ("chat/completions", {"messages": HELLO, "tools": [{}]}, 400, "doesn't support `tools`"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 2}, 400, "needs `logprobs: true`"),
        ("chat/completions", {"messages": HELLO, "chat_template_kwargs": {"fast": True}}, 400, "no variable 'fast'"),
        ("embeddings", {}, 404, "POST /v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_answered_in_openais_form(address, route, body, status, message):
    answer = requests.post(
        f"{address}/v1/{route}", body if isinstance(body, bytes) else json.dumps(body), headers=SIGNED
    )
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]


def test_a_wrong_key_is_refused(client, address):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="guess").completions.create(model=MODEL, prompt="a")
    assert requests.post(f"{address}/tokenize", json={"prompt": "a"}).status_code == 401


def test_a_full_queue_refuses_a_leaver_makes_room_and_a_failed_step_spares_later_requests(generator, monkeypatch):
    step, go, failures = NativeDecoder.step, threading.Semaphore(0), []

    def held_step(*arguments):
        assert go.acquire(timeout=60)
        if failures:
            raise failures.pop()
        return step(*arguments)

    monkeypatch.setattr(NativeDecoder, "step", held_step)
    with serving(generator, Limits(batch_size=1, queue=1, body_bytes=1000)) as address:

        def ask(**more):
            body = {"prompt": "a", "ignore_eos": True, "max_tokens": 200} | more
            return requests.post(f"{address}/v1/completions", json=body, headers=SIGNED, stream=True)

        leaver = ask(n=2, stream=True)
        assert ask().json()["error"]["code"] == "queue_full"
        leaver.close()
        for _ in range(150):  # too few steps to finish
            if health(address)["samples"]:
                go.release()
        wait_until(lambda: not health(address)["samples"])

        failures.append(torch.OutOfMemoryError("no memory"))
        go.release(10)
        assert "no memory" in ask(stream=True).text
        assert ask(max_tokens=3).json()["usage"]["completion_tokens"] == 3


def test_200_clients_get_what_they_would_alone_and_leave_nothing_behind(address, generator):
    def request_of(number):
        return {"prompt": f"client {number} " * (1 + number % 3), "seed": number, "max_tokens": 2 + number % 5}

    async def visit(client, number):
        ask, kind = client.completions.create, number % 8
        if kind == 0:
            async with await ask(model=MODEL, prompt="a", max_tokens=250, stream=True) as stream:
                return await anext(stream) and None
        if kind in (1, 2):
            with pytest.raises(openai.APIStatusError) as refusal:
                await ask(model=MODEL, prompt="a" * 70_000 if kind == 1 else [[-1]])
            assert refusal.value.status_code == (413 if kind == 1 else 400)
            return None
        answer = await ask(model=MODEL, **request_of(number), stream=kind == 3)
        return "".join([chunk.choices[0].text async for chunk in answer]) if kind == 3 else answer.choices[0].text

    async def crowd():
        async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0) as client:
            return await asyncio.gather(*(visit(client, number) for number in range(200)))

    def alive():
        wait_until(lambda: health(address) == {"status": "ok", "samples": 0, "cache_bytes": 0})
        gc.collect()
        return sum(type(one) in (Sample, torch.Tensor) for one in gc.get_objects())

    before, texts = alive(), asyncio.run(crowd())
    assert alive() <= before
    for number, text in enumerate(texts):
        if number % 8 > 2:
            prompt, seed, new = request_of(number).values()
            assert text == generator.generate([prompt], temperature=1, seed=seed, max_new_tokens=new)[0].text


def test_the_command_serves_on_this_machine_alone_until_it_is_told_to_stop(tmp_path, monkeypatch):
    save_llama(tmp_path)
    monkeypatch.setenv("BROADLOOM_API_KEY", KEY)
    with start("serve", tmp_path, "--port", 0, "--device", "cpu") as job:
        job.wait_until(lambda: "Limits" in job.stderr)
        url, port = re.search(r"(http://127\.0\.0\.1:(\d+)/v1)", job.stderr).groups()
        assert requests.get(f"{url}/models").status_code == 401
        assert requests.get(f"{url}/models", headers=SIGNED).json()["data"][0]["id"] == str(tmp_path)
        assert "Choose another --port" in run("serve", tmp_path, "--port", port, status=1).stderr
        job.process.terminate()
        assert job.wait().status in (0, -signal.SIGTERM)
        assert "Traceback" not in job.stderr
