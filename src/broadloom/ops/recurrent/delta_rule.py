"""The gated delta rule (Yang et al., arXiv 2412.06464), a chunk of tokens at a time (arXiv 2406.06484).

Each head has a matrix S, which is zero where a document starts. A token with log-decay g and strength b does this:

    S = exp(g) S;  u = b (v - k S);  S = S + k' u;  o = q S

Within a chunk, the corrections u solve a triangular system, so only the states between chunks are made in turn. Chunks
take no notice of where documents start: a token's position says how far back it may look. Queries and keys are
[tokens, key heads, dim], values [tokens, heads, dim], and decays and strengths fp32 [tokens, heads].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.spec.layers.delta_net import CHUNK


@has_kernel
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, positions: Tensor, first: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs and, with no gradient, the state that enters each chunk. `first` is the first of those."""
    chunks, q = _Chunks.of(k, v, decay, strength, positions), _chunked(q, v.shape[1])
    states = [q.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if first is None else first.to(q.dtype)]
    corrections = []
    for chunk in map(_Chunks._make, zip(*(each.unbind() for each in chunks), strict=True)):
        corrections.append(chunk.corrections(states[-1]))
        states.append(chunk.advanced(states[-1], corrections[-1]))
    entering = torch.stack(states[:-1])
    output = chunks.entering * (q @ entering) + (chunks.between * (q @ chunks.k.mT)) @ torch.stack(corrections)
    return output.transpose(1, 2).flatten(0, 1)[: len(v)].to(v.dtype), entering.detach()


def states_after(
    lasts: Tensor, entering: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, positions: Tensor
) -> Tensor:
    """The states after some tokens, from those that `delta_rule` returns."""
    tokens = (lasts // CHUNK * CHUNK)[:, None] + torch.arange(CHUNK, device=lasts.device)
    beyond = (tokens - lasts[:, None]).clamp(min=0).flatten()  # these tokens leave the state alone
    tokens, real = tokens.flatten() - beyond, (beyond == 0)[:, None]
    chunks = _Chunks.of(k[tokens], v[tokens], decay[tokens] * real, strength[tokens] * real, positions[tokens] + beyond)
    states = widened(entering[lasts // CHUNK])
    return chunks.advanced(states, chunks.corrections(states))


@has_kernel
def delta_step(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, states: Tensor, rows: Tensor
) -> Tensor:
    """One token for each of these rows of `states`, which is fp32 [rows, heads, key dim, value dim] and is updated."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    state = states[rows] * decay.exp()[:, :, None, None]
    state += k.mT @ (strength[:, :, None, None] * (v[:, :, None] - k @ state))
    states[rows] = state
    return (q @ state)[:, :, 0].to(v.dtype)


class _Chunks(NamedTuple):
    """Each is [chunks, heads, tokens, ...], or one chunk of that."""

    k: Tensor
    v: Tensor
    entering: Tensor  # what is left, at each token, of the state that entered the chunk
    between: Tensor  # and of what each earlier token wrote
    solved: Tensor  # turns the errors against the entering state into corrections

    @classmethod
    def of(cls, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, positions: Tensor) -> "_Chunks":
        k, v, decay, strength = (_chunked(x, v.shape[1]) for x in (k, v, decay[..., None], strength[..., None]))
        positions = F.pad(positions, (0, -len(positions) % CHUNK)).view(-1, 1, CHUNK, 1)
        token = torch.arange(CHUNK, device=k.device)[:, None]
        age = token - token.T
        between = (decay * (age > 0)).cumsum(-2).exp() * ((age >= 0) & (age <= positions))
        overlaps = strength * between * (k @ k.mT)
        solved = torch.linalg.solve_triangular(overlaps, strength * (age == 0), upper=False, unitriangular=True)
        return cls(k, v, decay.cumsum(-2).exp() * (positions > token), between, solved)

    def corrections(self, state: Tensor) -> Tensor:
        return self.solved @ (self.v - self.entering * (self.k @ state))

    def advanced(self, state: Tensor, corrections: Tensor) -> Tensor:
        return self.entering[..., -1:, :] * state + (self.k.mT * self.between[..., -1:, :]) @ corrections


def _chunked(x: Tensor, heads: int) -> Tensor:
    x = F.pad(widened(x).repeat_interleave(heads // x.shape[1], 1), (0, 0, 0, 0, 0, -len(x) % CHUNK))
    return x.unflatten(0, (-1, CHUNK)).transpose(1, 2)
