import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import broadloom
from broadloom.errors import BroadloomError
from broadloom.generation.generator import Generator
from broadloom.spec.families import FAMILIES
from broadloom.text import Conversation
from tests import families
from tests.generation.models import BYTES, save_llama, tiny_model

pytestmark = pytest.mark.slow

PROMPTS = ["a", "the river rose slowly through the night " * 3, "naïve", "def f(x):", "a"]


@pytest.fixture(scope="module")
def generator():
    return Generator(tiny_model({"block": 16, "local_blocks": 2, "stride": 2}), BYTES)


def tokens_of(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_greedy_tokens_are_those_of_transformers_as_rows_finish_and_take_new_prompts(tmp_path, device):
    theirs, stops = save_llama(tmp_path), [256, *range(0, 256, 16)]
    prompts = [torch.tensor([BYTES.encode(prompt)]) for prompt in PROMPTS]
    outputs = [theirs.generate(ids, max_new_tokens=24, do_sample=False, eos_token_id=stops) for ids in prompts]
    expected = [output[0, ids.shape[1] :].tolist() for output, ids in zip(outputs, prompts, strict=True)]
    assert len(set(map(len, expected))) > 2

    ours = broadloom.load_generator(tmp_path, device, "fp32")
    results = ours.generate(PROMPTS, batch_size=2, max_new_tokens=24, temperature=0, stop_tokens=stops[1:])
    assert tokens_of(results) == expected
    for result in results:
        stopped = result.token_ids[-1] in stops
        assert result.finish == ("stop_token" if stopped else "max_new_tokens")
        assert result.text == BYTES.decode(result.token_ids[: -1 if stopped else None])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_native_family_has_the_greedy_tokens_of_transformers(tmp_path, family):
    theirs = families.tiny_model(family, initializer_range=0.15).eval()
    theirs.save_pretrained(tmp_path)
    BYTES.save(tmp_path, chat=False)
    prompts = [BYTES.encode(prompt) for prompt in ("the river rose", "a", "naïve")]
    results = broadloom.load_generator(tmp_path, "cpu").generate(prompts, 2, max_new_tokens=6, temperature=0)
    for prompt, tokens in zip(prompts, tokens_of(results), strict=True):
        logits = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert tokens == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_seed_repeats_in_any_batch_and_each_prompt_has_its_own_luck(device):
    generator, settings = Generator(tiny_model(device=device), BYTES), {"max_new_tokens": 8, "top_p": 0.9}
    first = tokens_of(generator.generate(PROMPTS, seed=1, **settings))
    assert first == tokens_of(generator.generate(PROMPTS, batch_size=2, seed=1, **settings))
    assert first != tokens_of(generator.generate(PROMPTS, seed=2, **settings))
    assert first[0] != first[-1]
    assert tokens_of(generator.generate(PROMPTS, **settings)) != tokens_of(generator.generate(PROMPTS, **settings))


def test_a_stream_adds_up_to_its_result_and_ends_before_a_stop_string(generator):
    whole = generator.generate(["hello"], temperature=0, max_new_tokens=30, ignore_end=True)[0].text
    stop = next(letter for letter in whole[5:] if letter.isascii() and letter not in whole[:5])
    updates = list(generator.stream(["hello"], temperature=0, max_new_tokens=30, ignore_end=True, stop=stop))
    result = updates[-1].result
    assert "".join(update.text for update in updates) == result.text == whole[: whole.index(stop)]
    assert (result.finish, len(updates)) == ("stop_text", len(result.token_ids))


def test_generation_ends_at_the_last_position_while_other_rows_go_on(generator, caplog):
    settings = {"temperature": 0, "max_new_tokens": 20, "ignore_end": True}
    full, nearly, short = generator.generate(["a" * 256, "a" * 250, "a"], **settings)
    assert [(len(one.token_ids), one.finish) for one in (full, nearly)] == [(1, "context"), (7, "context")]
    assert short.token_ids == generator.generate(["a"], **settings)[0].token_ids
    assert "limit of 256 positions" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "Prompt 2 is empty"),
        ("a" * 257, "Prompt 2 has 257 tokens, but the model allows 256"),
        ([1, 259], "has token 259"),
        ([[1]], "flat list"),
        (Conversation([]), "no messages"),
    ],
    ids=["empty", "long", "id", "nested", "chat"],
)
def test_a_bad_prompt_is_refused_before_any_runs(generator, prompt, message):
    with pytest.raises(BroadloomError, match=message):
        generator.stream(["fine", prompt])


@pytest.mark.parametrize("temperature", [0, 1])
def test_damaged_weights_give_a_message_and_no_text(temperature):
    model = tiny_model()
    model.units[-1].vocabulary.weight.data[7, 0] = torch.nan
    with pytest.raises(BroadloomError, match="aren't finite"):
        Generator(model, BYTES).generate(["a"], temperature=temperature)


@pytest.mark.hub
def test_smollm2_instruct_answers_as_in_transformers():
    name, messages = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    ours = broadloom.generate(name, messages, temperature=0, max_new_tokens=12, device="cpu")
    inputs = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).generate(**inputs, max_new_tokens=12)
    assert ours.token_ids == theirs[0, ours.prompt_tokens :].tolist()
    assert "Paris" in ours.text
