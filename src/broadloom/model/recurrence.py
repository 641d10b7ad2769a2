"""What a DeltaNet layer hands to whatever carries its state from token to token."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from broadloom import ops


class DeltaInputs(NamedTuple):
    layer: int
    projections: tuple[Tensor, ...]  # of queries, keys and values: [tokens, heads, dim], before the convolution
    filters: tuple[Tensor, ...]  # for each of them: [heads, dim, taps]
    decay: Tensor  # fp32 [tokens, value heads]: the log of what each token leaves of the state
    strength: Tensor  # like `decay`: how much of its error each token corrects
    positions: Tensor

    def convolved(self) -> tuple[Tensor, Tensor, Tensor]:
        (q, k, v), (q_filters, k_filters, v_filters) = self.projections, self.filters
        return (
            ops.convolve(q, q_filters, self.positions, length=q.shape[2] ** -0.5),
            ops.convolve(k, k_filters, self.positions, length=1.0),
            ops.convolve(v, v_filters, self.positions),
        )


Recur = Callable[[DeltaInputs], Tensor]
"""Gives outputs like the values."""


def within_documents(inputs: DeltaInputs) -> Tensor:
    return ops.delta_rule(*inputs.convolved(), inputs.decay, inputs.strength, inputs.positions)[0]
