import pytest
import torch

from broadloom.generation import native_decoder as decoding
from broadloom.generation.decoder import Prefill
from broadloom.generation.native_decoder import NativeDecoder
from tests.generation.models import tiny_model
from tests.training.harness import GEMMA2, GPT_OSS, QWEN3_5

MODELS = {
    "dense": {},
    "sparse": {"sparse": {"block": 16, "local_blocks": 2, "stride": 2, "dense_layers": [1]}},
    "window": {"model_type": "mistral", "sliding_window": 20},
    "some windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "head norms": {"model_type": "qwen3", "head_dim": 32, "sparse": {"block": 16, "local_blocks": 1, "stride": 2}},
    "soft caps": GEMMA2,
    "hybrid": QWEN3_5,
    "sinks and experts": GPT_OSS | {"num_experts_per_tok": 4},
}


def cached_and_full_logits(model, prompts, steps):
    """Two rows go on from the last prompt, each its own way. Rows get their room a little at a time, in turn."""
    ends = torch.tensor([*prompts, prompts[-1]])
    tokens = torch.randint(259, (len(ends), max(prompts) + steps), generator=torch.Generator().manual_seed(0))
    tokens[-1, : prompts[-1]] = tokens[-2, : prompts[-1]]
    rows, decoder = torch.arange(len(ends)), NativeDecoder(model, len(ends), tokens.shape[1])
    prefills = [Prefill(tokens[row, :length].numpy(), [row]) for row, length in enumerate(prompts)]
    prefills[-1].rows.append(len(prompts))
    cached = []
    for step in range(-1, steps):
        assert all(decoder.reserve(row, end + step + 1) for row, end in enumerate(ends.tolist()))
        if step < 0:
            cached.append(decoder.prefill(prefills)[rows.clamp(max=len(prompts) - 1)])
        else:
            decoder.prepare()
            cached.append(decoder.step(*(x.to(model.device) for x in (rows, tokens[rows, ends + step], ends + step))))
    return torch.stack(cached).float(), model(tokens)[rows, ends - 1 + torch.arange(steps + 1)[:, None]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_uneven_prompts_get_the_logits_of_a_full_pass_at_every_position(settings, device, monkeypatch):
    monkeypatch.setitem(decoding.PREFILL_CHUNK, device, 45)
    cached, full = cached_and_full_logits(tiny_model(device=device, **settings), [1, 32, 100, 5, 37], steps=50)
    torch.testing.assert_close(cached, full, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_cached_bf16_is_as_near_fp32_as_a_full_pass_in_bf16(monkeypatch):
    monkeypatch.setitem(decoding.PREFILL_CHUNK, "cuda", 300)
    sparse = {"block": 64, "local_blocks": 2, "stride": 2, "dense_layers": [1]}
    models = [tiny_model(sparse, "cuda", dtype, head_dim=64) for dtype in (torch.bfloat16, torch.float32)]
    (cached, full), (_, exact) = (cached_and_full_logits(model, [1, 700, 256], steps=200) for model in models)
    assert (cached - exact).square().mean() < 1.2 * (full - exact).square().mean()
    assert (cached - exact).abs().max() < 2 * (full - exact).abs().max()
