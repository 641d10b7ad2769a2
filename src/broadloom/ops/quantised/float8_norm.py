"""An RMSNorm whose output only ever exists in FP8: in rows for the forward pass, and in columns for the backward."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.quantised.float8 import VALUES, Narrowed, ScaleGuess, in_columns, narrow
from broadloom.ops.recomputation import unread
from broadloom.ops.standardising import standardised
from broadloom.ops.weight import Gain


class Narrowing(NamedTuple):
    rows: Narrowed
    columns: Callable[[], Narrowed]


def add_norm_in_float8(
    stream: Tensor, update: Tensor | None, weight: Gain, eps: float, guess: ScaleGuess
) -> tuple[Tensor, Tensor]:
    """The summed stream, and a stand-in for the norm's output. That has no values, but carries its gradient back."""
    summed, rows, factors = narrow_add_norm(stream, update, weight.data, eps, guess)
    kept, scale = summed.detach(), rows.scale
    stand_in = unread(summed, summed.shape[1])
    vars(stand_in)["narrowing"] = Narrowing(rows, lambda: narrow_norm_columns(kept, factors, weight.data, scale))
    return summed, stand_in


def narrowing_of(x: Tensor) -> Narrowing | None:
    return vars(x).get("narrowing")


@has_kernel
def narrow_add_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, guess: ScaleGuess
) -> tuple[Tensor, Narrowed, Tensor]:
    """The sum, its norm in rows, and the factor that standardised each token."""
    summed = stream if update is None else stream + update
    unit, factors = standardised(summed, eps)
    return summed, narrow((unit * weight).to(summed.dtype), VALUES, guess, rows=True, columns=False), factors[:, 0]


@has_kernel
def narrow_norm_columns(summed: Tensor, factors: Tensor, weight: Tensor, scale: Tensor) -> Narrowed:
    normed = (summed * factors[:, None] * weight).to(summed.dtype)
    return Narrowed(None, in_columns(normed.float() / scale, VALUES), scale)
