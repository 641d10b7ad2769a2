"""Lend a unit's whole weights to its modules for one call, and take their gradients back.

At rest a module's parameters are this rank's shards. During a loan, its table of parameters is swapped for one of
whole tensors. Those are the outputs of one autograd node, which is older than all that the call computes. Autograd
runs younger nodes first, so that node gets the gradients just as the call's backward pass ends.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from broadloom.dropin.units import Unit, own_parameters
from broadloom.ops.weight import Weight

if TYPE_CHECKING:
    from broadloom.dropin.runtime import Runtime


class RestingTable(dict[str, Tensor | None]):
    """A module's shards. A weight that is read by name during a pass is borrowed instead, wherever the code is."""

    def __init__(self, module: nn.Module, unit: Unit, borrow: Callable[[Unit, int], Tensor | None]) -> None:
        super().__init__(module._parameters)
        entries = [entry for flat in unit.flats for entry in flat.entries]
        positions = {id(entry.parameter): position for position, entry in enumerate(entries)}
        self.positions = {name: positions[id(parameter)] for name, parameter in own_parameters(module).items()}
        self._unit, self._borrow = unit, borrow

    def __getitem__(self, name: str) -> Tensor | None:
        whole = self._borrow(self._unit, self.positions[name]) if name in self.positions else None
        return super().__getitem__(name) if whole is None else whole


class Loan:
    """What the backward pass needs to know of one use of a unit. It holds no tensor, so it makes no cycle."""

    def __init__(self, runtime: "Runtime", unit: Unit) -> None:
        self.runtime, self.unit = runtime, unit
        self.first_node = torch.autograd._get_sequence_nr()
        self.task: int | None = None  # the run of autograd that last entered it through its outputs

    def track(self, weights: list[Tensor]) -> list[Tensor]:
        """Tie the trained weights, which come first, into autograd's graph."""
        shards = [entry.parameter for flat in self.unit.trained for entry in flat.entries]
        if torch.is_inference_mode_enabled() or not any(shard.requires_grad for shard in shards):
            return weights
        # An outer unit may be lent under no_grad, and used with gradients later in the pass.
        with torch.enable_grad():
            return [*_Lend.apply(self, weights, *shards), *weights[len(shards) :]]

    def gradient_places(self) -> list[Weight]:
        self.runtime.begin_backward()
        return self.runtime.reducer.claim(self.unit)


class _Lend(torch.autograd.Function):
    """The shards get no gradient from autograd: theirs is still on its way when this node returns."""

    @staticmethod
    def forward(ctx: Any, loan: Loan, weights: list[Tensor], *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.loan = loan
        ctx.set_materialize_grads(False)
        lent = tuple(weight.detach() for weight in weights[: len(shards)])
        ctx.mark_non_differentiable(
            *(weight for weight, shard in zip(lent, shards, strict=True) if not shard.requires_grad)
        )
        return lent

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        with torch.no_grad():
            for place, gradient in zip(ctx.loan.gradient_places(), gradients, strict=True):
                if gradient is not None:
                    place.add_gradient(gradient.to_dense() if gradient.is_sparse else gradient)
            ctx.loan.runtime.end_loan(ctx.loan)
        return (None,) * (2 + len(gradients))


def swap_tables(tables: dict[nn.Module, RestingTable], unit: Unit, weights: list[Tensor] | None) -> None:
    """Give the unit's modules its whole weights, or their shards again."""
    for module in unit.modules:
        table = tables[module]
        if weights is None:
            vars(module)["_parameters"] = table
        else:
            vars(module)["_parameters"] = table | {name: weights[place] for name, place in table.positions.items()}
