import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from broadloom.ops.logits import sampling
from broadloom.ops.logits.sampling import IDLE, Choice, Progress, draw, lowest_kept, move_on

SETTINGS = [(0.7, 0, 1.0), (1.0, 5, 1.0), (0.7, 0, 0.7), (1.5, 900, 0.8), (1.0, 9999, 1e-6)]
SIZE = 2 * sampling.CHUNK + 300


def choice_of(settings, device, keys=None, positions=None):
    temperature, top_k, top_p = torch.tensor(settings, dtype=torch.float64).T.contiguous()
    keys = torch.arange(len(settings)) * 2**61 - 7 if keys is None else keys
    positions = torch.arange(len(settings)) if positions is None else positions
    return Choice(*(x.to(device) for x in (keys, positions, temperature, top_k.long(), top_p)))


def in_transformers(logits, temperature, top_k, top_p):
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or SIZE), TopPLogitsWarper(top_p)):
        logits = warp(None, logits)
    return logits


def test_tokens_are_kept_as_in_transformers_and_drawn_as_on_a_cpu(bench):
    logits, choice = 2 * bench.random(len(SETTINGS), SIZE) - 3, choice_of(SETTINGS, bench.device)
    lowest = lowest_kept(logits, choice)
    for row, bound, settings in zip(logits.float(), lowest, SETTINGS, strict=True):
        least = row[in_transformers(row[None], *settings)[0].isfinite()].min()  # it may part equal logits
        assert torch.equal(row >= bound, row >= least)

    tokens, logprobs = draw(logits, choice, lowest)
    assert tokens.tolist() == draw.__wrapped__(logits.cpu(), choice_of(SETTINGS, "cpu"), lowest.cpu())[0].tolist()
    expected = (logits.double() / choice.temperature[:, None]).log_softmax(dim=1).gather(1, tokens[:, None])
    torch.testing.assert_close(logprobs, expected[:, 0].float())


def test_greedy_takes_the_first_largest_and_bad_logits_give_nan(bench):
    logits = bench.random(6, SIZE)
    logits[:, : sampling.CHUNK], logits[:3, 1500], logits[0, 2100] = -torch.inf, 9, 9
    logits[3, 5], logits[4, 2200], logits[5] = torch.nan, torch.inf, -torch.inf
    choice = choice_of([(0, 0, 1), (1e-60, 0, 1), (1, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 1)], bench.device)
    tokens, logprobs = draw(logits, choice, lowest_kept(logits, choice))
    assert tokens[:3].tolist() == [1500] * 3
    assert logprobs.isnan().tolist() == [False] * 3 + [True] * 3
    assert 0 <= tokens.min() <= tokens.max() < SIZE
    torch.testing.assert_close(logprobs[0], logits[0].float().log_softmax(dim=0)[1500])


@pytest.mark.parametrize(("stops", "expected"), [(0, [4, IDLE, 4, IDLE]), (2, [4, IDLE, IDLE, IDLE])])
def test_a_row_goes_idle_at_its_last_position_or_at_a_stop_token_and_stays_so(bench, stops, expected):
    lines = [[0] * 5, [3, 3, 3, IDLE, 7], [9, 3, 9, 9, 9], [7, -1, -1, -1, -1], [-1, -1, 7, -1, -1]]
    state, drawn = torch.tensor(lines, device=bench.device), torch.zeros(2, 5, dtype=torch.float64, device=bench.device)
    tokens, logprobs = torch.tensor([5, 6, 7, 8], device=bench.device), bench.random(4, dtype=torch.float32)
    move_on(tokens, logprobs, Progress(*state[:3, :4], state[3 : 3 + stops, :4]), drawn[:, :4])
    assert state[:2].tolist() == [[5, 6, 7, 8, 0], [*expected, 7]]
    assert drawn.tolist() == [[5, 6, 7, 8, 0], [*logprobs.tolist(), 0]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", [(0.7, 0, 1.0), (1.3, 8, 1.0), (1.3, 12, 0.8)])
def test_tokens_are_drawn_as_often_as_they_are_likely(device, settings):
    draws, logits = 2500, torch.full((1, SIZE), -30.0)
    logits[0, ::150] = torch.randn(16, generator=torch.Generator().manual_seed(0))
    # Neighbouring keys and positions are the hardest case for a hash.
    choice = choice_of([settings] * draws, device, torch.arange(draws) // 50, torch.arange(draws) % 50)
    lowest = lowest_kept(logits.to(device), choice_of([settings], device)).repeat(draws)
    counts = draw(logits.to(device).repeat(draws, 1), choice, lowest)[0].cpu().bincount(minlength=SIZE)
    expected = in_transformers(logits, *settings)[0].softmax(dim=0) * draws
    likely = expected > 1
    assert counts[~likely].sum() == 0
    chi_square = ((counts - expected).square() / expected)[likely].sum()
    assert torch.special.gammaincc((likely.sum() - 1) / 2, chi_square / 2) > 0.001
