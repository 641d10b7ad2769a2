"""Draws a token from each row of logits, with settings and random numbers that are that row's own.

Adding Gumbel noise to logits and taking the largest is a fair draw, and one that rounding errors rarely change. It is
done twice, for a chunk of the vocabulary and then for a token in it, so that few random numbers are needed. Each is a
hash (SplitMix64, Steele and others, 2014) of the row's key and position: there is no state to keep or to share.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from broadloom.ops.dispatch import has_kernel

CHUNK = 1024  # tokens. Another size gives other samples for the same seed
COLDEST = 1e-30
IDLE = -1  # the position of a row that has ended
STRIDE, MIXERS = 0x9E3779B97F4A7C15 - 2**64, (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)  # as int64


class Choice(NamedTuple):
    """A value for each row."""

    key: Tensor  # int64
    position: Tensor  # int64
    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # int64; 0 keeps all
    top_p: Tensor


class Progress(NamedTuple):
    """An int64 for each row."""

    token: Tensor  # the one to feed next
    position: Tensor  # of that token
    last_position: Tensor  # at which the row may draw
    stops: Tensor  # [stop tokens, rows]


@has_kernel
def lowest_kept(logits: Tensor, choice: Choice) -> Tensor:
    """The least logit that top-k and then top-p keep in each row, in fp32. Equal logits are kept together."""
    ordered = logits.float().sort(descending=True).values
    count = choice.top_k.where(choice.top_k > 0, logits.shape[1]).clamp(max=logits.shape[1])
    kept = ordered >= ordered.gather(1, count[:, None] - 1)
    mass = (_scaled(ordered, choice).exp() * kept).cumsum(dim=1, dtype=torch.float64)
    enough = (mass[:, :-1] < choice.top_p[:, None] * mass[:, -1:]).sum(dim=1)
    return ordered.gather(1, torch.where(choice.top_p < 1, enough, count - 1)[:, None])[:, 0]


@has_kernel
def draw(logits: Tensor, choice: Choice, lowest: Tensor | None) -> tuple[Tensor, Tensor]:
    """A token from each row of [rows, vocabulary], among those whose logits are at least `lowest`.

    Also its log-probability at the row's temperature, or at 1 if that is 0, before any token is left out. This is NaN
    where the logits hold NaN or infinity.
    """
    logits, rows = logits.float(), torch.arange(len(logits), device=logits.device)
    scaled = _scaled(logits, choice)
    kept = scaled if lowest is None else scaled.masked_fill(logits < lowest[:, None], -torch.inf)
    chunks = pad(kept, (0, -kept.shape[1] % CHUNK), value=-torch.inf).unflatten(1, (-1, CHUNK))
    noise = _gumbel(choice, CHUNK + chunks.shape[1])
    chunk = (chunks.logsumexp(dim=2) + noise[:, CHUNK:]).argmax(dim=1)
    drawn = chunk * CHUNK + (chunks[rows, chunk] + noise[:, :CHUNK]).argmax(dim=1)
    tokens = drawn.where(choice.temperature > 0, logits.argmax(dim=1))
    return tokens, scaled[rows, tokens] - scaled.logsumexp(dim=1)


@has_kernel
def move_on(tokens: Tensor, logprobs: Tensor, rows: Progress, drawn: Tensor) -> None:
    """Note each row's draw in the first two lines of `drawn`, and go to its next position, or idle if it has ended."""
    ended = (rows.stops == tokens).any(dim=0) | (rows.position == rows.last_position) | (rows.position == IDLE)
    rows.token[:], drawn[0], drawn[1] = tokens, tokens, logprobs
    rows.position.add_(1).masked_fill_(ended, IDLE)


def _scaled(logits: Tensor, choice: Choice) -> Tensor:
    temperature = choice.temperature.clamp(min=COLDEST).where(choice.temperature > 0, 1).float()
    return (logits - logits.amax(dim=1, keepdim=True)).div_(temperature[:, None])


def _gumbel(choice: Choice, count: int) -> Tensor:
    def shifted(x: Tensor, bits: int) -> Tensor:
        return x >> bits & (1 << 64 - bits) - 1

    x = (
        choice.key[:, None]
        + ((choice.position[:, None] << 24) + torch.arange(count, device=choice.key.device)) * STRIDE
    )
    for bits, mixer in zip((30, 27), MIXERS, strict=True):
        x = (x ^ shifted(x, bits)) * mixer
    uniform = (shifted(x ^ shifted(x, 31), 12).double() + 0.5) / 2**52
    return -(-uniform.log()).log().float()
