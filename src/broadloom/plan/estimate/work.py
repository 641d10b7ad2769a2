"""Floating-point operations, counted as MFU counts them: two for each matrix weight in a product, plus attention."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from broadloom.plan.estimate.attention_work import attended_pairs
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Unit, block_products


def step_flops(architecture: Architecture, units: tuple[Unit, ...], lengths: ArrayLike, headless: int = 0) -> float:
    """The FLOPs that training on documents of these lengths needs, if `headless` of their tokens skip the head.

    Recomputation and frozen gradients don't count.
    """
    first, tokens = first_trained(units), int(np.sum(lengths))
    passing = {"block": tokens, "head": tokens - headless}
    products = sum(
        2 * parameter.size * passing[unit.kind] * (1 + (unit.index >= first) + (not parameter.frozen))
        for unit in units[1:]
        for parameter in units[unit.owner].parameters
        if len(parameter.shape) > 1
    )
    pairs = 3 * attended_pairs(architecture, lengths)
    if first > 1:
        pairs -= 2 * attended_pairs(replace(architecture, layers=first - 1), lengths)
    return float(products + 4 * architecture.head_dim * pairs)


def forward_flops(architecture: Architecture, sequence_length: int) -> tuple[float, ...]:
    """Each unit's forward FLOPs for a token of a full row."""
    a = architecture
    products = 2 * sum(linear.inputs * linear.outputs for product in block_products(a) for linear in product)
    blocks = (products + attention for attention in attention_flops(a, sequence_length))
    return (0.0, *blocks, 2.0 * a.vocab_size * a.hidden_size)


@lru_cache(maxsize=8)
def attention_flops(architecture: Architecture, sequence_length: int) -> tuple[float, ...]:
    """Each layer's forward FLOPs in attention, for a token of a full row."""
    totals = [
        attended_pairs(replace(architecture, layers=n), [sequence_length]) for n in range(architecture.layers + 1)
    ]
    return tuple(float(round(4 * architecture.head_dim * pairs / sequence_length)) for pairs in np.diff(totals))


def first_trained(units: tuple[Unit, ...]) -> int:
    """The first unit that uses a trained weight. A tied head's norm lives in unit 0, which doesn't use it."""
    table_is_trained = not units[0].parameters[0].frozen
    return 0 if table_is_trained else next((unit.index for unit in units[1:] if unit.trained), len(units) - 1)
