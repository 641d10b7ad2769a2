"""What each row remembers in DeltaNet layers: a state, and the last tokens that the convolution needs."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from broadloom import ops
from broadloom.model.recurrence import DeltaInputs
from broadloom.ops.recurrent.delta_rule import delta_step, states_after
from broadloom.spec.layers import DeltaNet


class RecurrentStates:
    """Row r has place r + 1. Place 0 takes what a step's idle entries write."""

    def __init__(self, layers: Mapping[int, DeltaNet], device: torch.device, dtype: torch.dtype) -> None:
        zeros = partial(torch.zeros, 1, device=device)
        self._states = {n: zeros(s.heads, s.key_dim, s.value_dim, dtype=torch.float32) for n, s in layers.items()}
        self._recent = {n: zeros(s.taps - 1, sum(s.sections), dtype=dtype) for n, s in layers.items()}
        self._row_bytes, self._rows = sum(x.nbytes for x in (*self._states.values(), *self._recent.values())), 0

    def nbytes(self, rows: int = 0) -> int:
        """Once it has at least so many rows."""
        return self._row_bytes * max(rows, self._rows)

    def grow(self, rows: int) -> bool:
        """Returns whether anything has moved."""
        if not self._states or rows <= self._rows:
            return False
        for tensors in (self._states, self._recent):
            for layer, old in tensors.items():
                tensors[layer] = torch.cat([old, old.new_zeros(rows - self._rows, *old.shape[1:])])
        self._rows = rows
        return True

    def fork(self, source: int, others: list[int]) -> None:
        for tensor in (*self._states.values(), *self._recent.values()) if others else ():
            tensor[[row + 1 for row in others]] = tensor[source + 1].clone()

    def prefill(self, rows: Tensor, bounds: Tensor, inputs: DeltaInputs) -> Tensor:
        """`rows` has each token's. Only the first of the pieces between `bounds` may go on from earlier tokens."""
        states, recent, lasts = self._states[inputs.layer], self._recent[inputs.layer], bounds[1:].long() - 1
        places, kept = rows[lasts] + 1, recent.shape[1]
        ages = torch.arange(kept, 0, -1, device=rows.device)
        tokens = torch.cat([recent[places[:1]][0], _joined(inputs)])
        positions = torch.cat([inputs.positions[0] - ages, inputs.positions])
        q, k, v = (x[kept:] for x in _convolved(inputs, tokens, positions))
        rest = k, v, inputs.decay, inputs.strength, inputs.positions
        output, entering = ops.delta_rule(q, *rest, states[places[:1]][0].where(inputs.positions[0] > 0, 0))
        states[places] = states_after(lasts, entering, *rest)
        own = (ages <= inputs.positions[lasts, None] + 1)[:, :, None]
        recent[places] = tokens[lasts[:, None] + kept + 1 - ages].where(own, 0)
        return output

    def step(self, rows: Tensor, inputs: DeltaInputs) -> Tensor:
        states, recent = self._states[inputs.layer], self._recent[inputs.layer]
        places, taps = (rows + 1) * (inputs.positions >= 0), recent.shape[1] + 1
        windows = torch.cat([recent[places], _joined(inputs)[:, None]], 1)
        recent[places] = windows[:, 1:]
        positions = torch.arange(taps, device=rows.device).repeat(len(rows))
        q, k, v = (x[taps - 1 :: taps] for x in _convolved(inputs, windows.flatten(0, 1), positions))
        return delta_step(q, k, v, inputs.decay, inputs.strength, states, places)


def _joined(inputs: DeltaInputs) -> Tensor:
    return torch.cat([x.flatten(1) for x in inputs.projections], 1)


def _convolved(inputs: DeltaInputs, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of other tokens than the inputs' own, laid out as `_joined` does."""
    shapes = [x.shape[1:] for x in inputs.projections]
    parts = tokens.split([shape.numel() for shape in shapes], 1)
    projections = tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
    return inputs._replace(projections=projections, positions=positions).convolved()
