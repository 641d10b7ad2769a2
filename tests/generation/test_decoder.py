import pytest
import torch

from broadloom.generation import decoder as decoding
from broadloom.generation.decoder import Decoder
from tests.generation.models import tiny_model

MODELS = {
    "dense": {},
    "sparse": {"sparse": {"block": 16, "local_blocks": 2, "stride": 2, "dense_layers": [1]}},
    "window": {"model_type": "mistral", "sliding_window": 20},
    "head norms": {"model_type": "qwen3", "head_dim": 32, "sparse": {"block": 16, "local_blocks": 1, "stride": 2}},
}


def cached_and_full_logits(model, prompts, steps):
    tokens = torch.randint(259, (len(prompts), max(prompts) + steps), generator=torch.Generator().manual_seed(0))
    rows, ends = torch.arange(len(prompts)), torch.tensor(prompts)
    decoder = Decoder(model, len(prompts), tokens.shape[1])
    cached = [torch.stack([decoder.prefill(row, tokens[row, :length]) for row, length in enumerate(prompts)])]
    cached += [decoder.step(tokens[rows, ends + step]).clone() for step in range(steps)]
    return torch.stack(cached), model(tokens)[rows, ends - 1 + torch.arange(steps + 1)[:, None]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_uneven_prompts_get_the_logits_of_a_full_pass_at_every_position(settings, device, monkeypatch):
    monkeypatch.setitem(decoding.PREFILL_CHUNK, device, 25)
    cached, full = cached_and_full_logits(tiny_model(device=device, **settings), [1, 70, 32], steps=70)
    torch.testing.assert_close(cached, full, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_cached_bf16_is_as_near_fp32_as_a_full_pass_in_bf16(monkeypatch):
    monkeypatch.setitem(decoding.PREFILL_CHUNK, "cuda", 300)
    sparse = {"block": 64, "local_blocks": 2, "stride": 2, "dense_layers": [1]}
    models = [tiny_model(sparse, "cuda", dtype, head_dim=64) for dtype in (torch.bfloat16, torch.float32)]
    (cached, full), (_, exact) = (cached_and_full_logits(model, [1, 700, 256], steps=200) for model in models)
    assert (cached - exact).square().mean() < 1.2 * (full - exact).square().mean()
    assert (cached - exact).abs().max() < 2 * (full - exact).abs().max()
