import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from broadloom.errors import BroadloomError
from broadloom.generation.sampling import Sampling

CPU = torch.device("cpu")


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.7), (9, 0.8), (999, 1e-6)])
def test_probabilities_are_those_of_transformers(top_k, top_p):
    logits = expected = 2 * torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p)):
        expected = warp(None, expected)
    ours = Sampling(temperature=0.7, top_k=top_k, top_p=top_p).probabilities(logits)
    torch.testing.assert_close(ours, expected.softmax(dim=-1))


def test_tokens_are_drawn_as_often_as_they_are_likely():
    sampling, draws = Sampling(temperature=1, top_k=3, seed=0), 4000
    logits = torch.tensor([0.05, 0.57, 0.095, 0.285]).log().expand(draws, -1)
    counts = sampling.choose(logits, [sampling.randomness(0, CPU)] * draws).bincount()
    assert counts[0] == 0
    torch.testing.assert_close(counts / draws, torch.tensor([0, 0.6, 0.1, 0.3]), atol=0.025, rtol=0)


def test_a_tiny_temperature_is_greedy():
    sampling = Sampling(temperature=1e-60)
    assert sampling.choose(torch.tensor([[1.0, 30.0, 29.9]]), [sampling.randomness(0, CPU)]).tolist() == [1]


@pytest.mark.parametrize(
    "setting",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}, {"stop": [""]}, {"seed": -1}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(BroadloomError, match=f"{next(iter(setting))} must be"):
        Sampling(**setting)
