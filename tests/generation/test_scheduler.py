import numpy as np
import pytest
import torch

from broadloom.generation import batch, native_decoder, scheduler
from broadloom.generation.generator import Generator
from broadloom.generation.native_decoder import NativeDecoder
from broadloom.generation.sampling import Sampling
from tests.generation.models import BYTES, tiny_model

PROMPTS = ["a", "the river rose slowly through the night", "naïve", "def f(x):", "b" * 33]
MIXED = [
    Sampling(max_new_tokens=40, seed=0, ignore_end=True),
    Sampling(max_new_tokens=30, seed=1, top_p=0.9, stop_tokens=range(0, 256, 12)),
    Sampling(max_new_tokens=1, temperature=0),
    Sampling(max_new_tokens=19, seed=2, top_k=4),
]
PAGE = 2 * 2 * 16 * 16 * 4  # layers, keys and values, tokens, dim, bytes


@pytest.fixture(params=["cpu", "queued", pytest.param("cuda", marks=pytest.mark.gpu)])
def generator(request, monkeypatch):
    """`queued` runs as a GPU does, several steps ahead of the host and with idle rows, but with no graph."""
    if request.param == "queued":
        prepare, step = NativeDecoder.prepare, NativeDecoder.step

        def step_but_for_idle_rows(self, rows, tokens, positions):
            live, logits = positions >= 0, torch.zeros(len(rows), 259)
            return (
                logits.index_put((live,), step(self, rows[live], tokens[live], positions[live]))
                if live.any()
                else logits
            )

        monkeypatch.setattr(NativeDecoder, "prepare", lambda self: prepare(self) or 0)
        monkeypatch.setattr(NativeDecoder, "step", step_but_for_idle_rows)
        monkeypatch.setattr(batch.RunningBatch, "_replay", lambda self, key, step: step())
    monkeypatch.setattr(scheduler, "LOOKAHEAD", 8)
    sparse = {"block": 16, "local_blocks": 1, "stride": 2, "dense_layers": [1]}
    return Generator(tiny_model(sparse, "cuda" if request.param == "cuda" else "cpu"), BYTES)


def finish(generator, samples, rows, cache_limit=None):
    running = generator.scheduler(rows, 128, cache_limit)
    running.waiting += samples
    while running.busy:
        running.advance()
    assert all(len(cache._free) == cache.pages_needed for cache in running.decoder.caches)
    return running.decoder


@pytest.mark.slow
def test_samples_are_those_of_a_batch_of_one_even_if_a_full_cache_makes_them_give_way(generator, monkeypatch):
    def samples():
        return [
            one for index, sampling in enumerate(MIXED) for one in generator.samples(PROMPTS[index:][:2], sampling, 2)
        ]

    alone, crowded, resumed = samples(), samples(), []
    finish(generator, alone, rows=1)
    to_prefill = scheduler._to_prefill
    monkeypatch.setattr(
        scheduler, "_to_prefill", lambda group, rows: resumed.extend(group[0].tokens) or to_prefill(group, rows)
    )
    assert finish(generator, crowded, rows=9, cache_limit=20 * PAGE).cache_bytes < 21 * PAGE
    assert resumed
    assert [(one.tokens, one.finish) for one in crowded] == [(one.tokens, one.finish) for one in alone]
    assert {one.finish for one in crowded} == {"stop_token", "max_new_tokens"}


def test_log_probabilities_are_those_of_a_full_pass(generator, monkeypatch):
    monkeypatch.setitem(native_decoder.PREFILL_CHUNK, generator.model.device.type, 16)
    samples = generator.samples(PROMPTS[:3], Sampling(max_new_tokens=11, temperature=0.7, top_k=9, seed=0), each=2)
    for sample in samples:
        sample.alternatives, sample.targets = 3, np.roll(sample.prompt, -1)
    finish(generator, samples, rows=4)
    for sample in samples:
        tokens = torch.tensor([*sample.prompt, *sample.tokens])
        logits, scores = generator.model(tokens[None])[0, :-1].cpu(), sample.target_scores[:-1] + sample.scores
        plain, tempered = ((logits / t).log_softmax(dim=1).gather(1, tokens[1:, None])[:, 0] for t in (1, 0.7))
        assert sample.logprobs == pytest.approx(tempered[len(sample.prompt) - 1 :].tolist(), abs=1e-4)
        assert [score.logprob for score in scores] == pytest.approx(plain.tolist(), abs=1e-4)
        assert [[id for id, _ in score.alternatives] for score in scores] == logits.topk(3).indices.tolist()


def test_a_sample_that_can_never_fit_fails_alone(generator):
    samples = generator.samples(["a" * 100, "b"], MIXED[3])
    finish(generator, samples, rows=2, cache_limit=6 * PAGE)
    assert "enough memory" in str(samples[0].error)
    assert samples[1].finish


def test_the_cache_holds_what_rows_need_and_a_shared_prompt_once(monkeypatch):
    generator, packs = Generator(tiny_model(), BYTES), []
    features = generator.model.features
    monkeypatch.setattr(
        generator.model, "features", lambda ids, *a, **k: packs.append(len(ids)) or features(ids, *a, **k)
    )
    results = generator.generate(["a" * 200, "b", "c"], batch_size=12, samples=4, max_new_tokens=3, ignore_end=True)
    assert packs == [202, 12, 12]
    assert results[0].cache_bytes // PAGE == 2 * (200 // 16 + 12)  # for each of two heads
