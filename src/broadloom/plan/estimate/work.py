"""Floating-point operations, counted as MFU counts them: two for each weight in a matmul, plus those between tokens."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from broadloom.spec.units import Unit, first_trained


def step_flops(units: tuple[Unit, ...], lengths: ArrayLike, headless: int = 0) -> float:
    """The FLOPs that training on documents of these lengths needs, if `headless` of their tokens skip the head.

    Recomputation and frozen gradients don't count.
    """
    sizes, first = np.asarray(lengths, dtype=np.int64).ravel(), first_trained(units)
    mixing = {index: units[index].layer.mixing_flops(sizes) for index in {unit.exemplar for unit in units}}
    tokens, total = int(sizes.sum()), 0.0
    for unit in units:
        backward = unit.index >= first
        weights = sum(p.multiplied * p.size * (1 + backward + (not p.frozen)) for p in unit.uses if p.multiplied)
        total += 2 * weights * (tokens - headless * (unit.kind == "head")) + mixing[unit.exemplar] * (1 + 2 * backward)
    return total


@lru_cache(maxsize=8)
def forward_flops(units: tuple[Unit, ...], sequence_length: int) -> tuple[float, ...]:
    """Each unit's forward FLOPs for a token of a full row, without its adapters."""

    def flops(unit: Unit) -> float:
        weights = sum(parameter.multiplied * parameter.size for parameter in unit.uses if parameter.role != "adapter")
        return 2.0 * weights + round(unit.layer.mixing_flops(np.array([sequence_length])) / sequence_length)

    distinct = {index: flops(units[index]) for index in {unit.exemplar for unit in units}}
    return tuple(distinct[unit.exemplar] for unit in units)
