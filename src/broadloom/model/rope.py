"""Rotary position embeddings, with the context extensions of Llama 3, YaRN and LongRoPE.

The last two are arXiv 2309.00071 and 2402.13753.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from broadloom.ops import Rotation
from broadloom.spec.rope import Rope


def rotation_at(positions: Tensor, rope: Rope, lengths: Callable[[], Tensor]) -> Rotation:
    """`lengths` gives that of each token's document, by which LongRoPE chooses its frequencies."""
    frequencies = _frequencies(rope, positions.device)
    if rope.kind == "longrope":
        frequencies = frequencies[(lengths() > rope.original_positions).long()]
    angles = positions[:, None] * frequencies
    cos, sin, factor = angles.cos(), angles.sin(), rope.attention_factor
    return Rotation(cos, sin) if factor == 1 else Rotation(cos.mul_(factor), sin.mul_(factor))


@cache
def _frequencies(rope: Rope, device: torch.device) -> Tensor:
    periods = rope.theta ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if rope.kind == "longrope":
        return (1.0 / (torch.tensor([rope.short_factor, rope.long_factor]) * periods)).to(device)
    plain = 1.0 / periods
    if rope.kind == "default":
        return plain.to(device)
    if rope.kind == "proportional":
        return (plain / rope.factor * (torch.arange(len(plain)) < rope.share * rope.dim // 2)).to(device)
    kept = _kept_share(rope, plain, rope.dim).clamp(0, 1)
    return (plain / rope.factor * (1 - kept) + plain * kept).to(device)


def _kept_share(rope: Rope, plain: Tensor, dim: int) -> Tensor:
    """1 for the fast frequencies, which stay as they are, and 0 for the slow ones, which are stretched."""
    if rope.kind == "linear":
        return torch.zeros_like(plain)
    if rope.kind == "llama3":
        turns = rope.original_positions / (2 * math.pi / plain)
        return (turns - rope.low_frequency_factor) / (rope.high_frequency_factor - rope.low_frequency_factor)

    def pair_that_makes(turns: float) -> float:
        return dim * math.log(rope.original_positions / (2 * math.pi * turns)) / (2 * math.log(rope.theta))

    fast, slow = pair_that_makes(rope.beta_fast), pair_that_makes(rope.beta_slow)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, dim - 1)
    return 1 - (torch.arange(dim // 2) - fast) / (slow - fast or 0.001)
