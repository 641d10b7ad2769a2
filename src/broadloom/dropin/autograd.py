"""Give a unit's modules its whole weights for one call, and take their gradients back.

At rest a module's parameters are this rank's shards. While its unit is unsharded, its `_parameters` are swapped for
whole tensors. Those are the outputs of one autograd node, which is older than all that the call computes. Autograd
runs younger nodes first, so that node gets the gradients just as the call's backward pass ends.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from broadloom.dropin.changes import replaced
from broadloom.dropin.units import Unit, own_parameters
from broadloom.ops.embedding import add_rows
from broadloom.ops.weight import Weight

if TYPE_CHECKING:
    from broadloom.dropin.runtime import Runtime


class ShardedParameters(dict[str, Tensor | None]):
    """A module's shards. A weight that is read by name during a pass is whole instead, wherever the code is."""

    def __init__(self, module: nn.Module, unit: Unit, unshard_weight: Callable[[Unit, int], Tensor | None]) -> None:
        super().__init__(module._parameters)
        positions = {id(entry.parameter): position for position, entry in enumerate(unit.entries)}
        self.positions = {name: positions[id(parameter)] for name, parameter in own_parameters(module).items()}
        self._unit, self._unshard_weight = unit, unshard_weight

    def __getitem__(self, name: str) -> Tensor | None:
        whole = self._unshard_weight(self._unit, self.positions[name]) if name in self.positions else None
        return super().__getitem__(name) if whole is None else whole

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        if name in self.positions and value is not self.get(name):
            raise replaced(self._unit.entries[self.positions[name]])
        super().__setitem__(name, value)


class BackwardState:
    """What the backward pass needs to know of one call of a unit. It holds no part of the graph, so no cycle."""

    def __init__(self, runtime: "Runtime", unit: Unit, is_call: bool = False) -> None:
        self.runtime, self.unit = runtime, unit
        self.is_call = is_call  # a block's own, and not a use of its weights from outside
        self.zeros: dict[int, Tensor] = {}  # by position: what a compiled graph gives for a gradient that is in place
        self.rows: list[tuple[int, Tensor, Tensor]] = []  # an embedding's position, some rows and their gradients
        self.first_node = torch.autograd._get_sequence_nr()
        self.task: int | None = None  # the run of autograd that last entered it through its outputs

    def track(self, weights: list[Tensor]) -> list[Tensor]:
        """Tie the trained weights, which come first, into autograd's graph."""
        shards = [entry.parameter for flat in self.unit.trained for entry in flat.entries]
        if torch.is_inference_mode_enabled() or not any(shard.requires_grad for shard in shards):
            return weights
        # An outer unit may be unsharded under no_grad, and used with gradients later in the pass.
        with torch.enable_grad():
            return [*_PostBackward.apply(self, weights, *shards), *weights[len(shards) :]]

    def gradient_places(self) -> list[Weight]:
        self.runtime.begin_backward()
        return self.runtime.reducer.claim(self.unit)


class _PostBackward(torch.autograd.Function):
    """The shards get no gradient from autograd: theirs is still on its way when this node returns."""

    @staticmethod
    def forward(ctx: Any, state: BackwardState, weights: list[Tensor], *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.state = state
        ctx.set_materialize_grads(False)
        tracked = tuple(weight.detach() for weight in weights[: len(shards)])
        ctx.mark_non_differentiable(
            *(weight for weight, shard in zip(tracked, shards, strict=True) if not shard.requires_grad)
        )
        return tracked

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        state, places = ctx.state, ctx.state.gradient_places()
        with torch.no_grad():
            for position, (place, gradient) in enumerate(zip(places, gradients, strict=True)):
                zero = state.zeros.pop(position, None)
                if gradient is not None and (zero is None or gradient.data_ptr() != zero.data_ptr()):
                    place.add_gradient(gradient.to_dense() if gradient.is_sparse else gradient)
            while state.rows:
                position, rows, gradient = state.rows.pop()
                add_rows(gradient, rows, places[position].running_sum())
            state.runtime.post_backward(state)
        return (None,) * (2 + len(gradients))


def swap_parameters(tables: dict[nn.Module, ShardedParameters], unit: Unit, weights: list[Tensor] | None) -> None:
    """Give the unit's modules its whole weights, or their shards again."""
    for module in unit.modules:
        table = tables[module]
        if weights is None:
            vars(module)["_parameters"] = table
        else:
            vars(module)["_parameters"] = table | {name: weights[place] for name, place in table.positions.items()}
