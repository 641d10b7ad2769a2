"""Give a unit's modules its whole weights for one call, and take their gradients back.

At rest a module's parameters are this rank's shards. While its unit is unsharded, its `_parameters` are swapped for
whole tensors. Those are the outputs of one autograd node, which is older than all that the call computes. Autograd
runs younger nodes first, so that node gets the gradients just as the call's backward pass ends.
"""

from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from broadloom.dropin.changes import replaced
from broadloom.dropin.units import Unit, own_parameters
from broadloom.ops.weight import Weight

if TYPE_CHECKING:
    from broadloom.dropin.runtime import Runtime

# Below this many weights, copying a gradient takes the device less time than a Python function takes the host.
SMALLEST = 2**21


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
    """What the backward pass needs to know of one call of a unit. It holds no tensor, so it makes no cycle."""

    def __init__(self, runtime: "Runtime", unit: Unit) -> None:
        self.runtime, self.unit = runtime, unit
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
        with torch.no_grad():
            for place, gradient in zip(ctx.state.gradient_places(), gradients, strict=True):
                if gradient is not None:
                    place.add_gradient(gradient.to_dense() if gradient.is_sparse else gradient)
            ctx.state.runtime.post_backward(ctx.state)
        return (None,) * (2 + len(gradients))


def swap_parameters(tables: dict[nn.Module, ShardedParameters], unit: Unit, weights: list[Tensor] | None) -> None:
    """Give the unit's modules its whole weights, or their shards again."""
    for module in unit.modules:
        table = tables[module]
        if weights is None:
            vars(module)["_parameters"] = table
        else:
            vars(module)["_parameters"] = table | {name: weights[place] for name, place in table.positions.items()}


def write_gradients_directly(module: nn.Module) -> None:
    """Let a plain `nn.Linear` put its weight gradient straight into the slot, which saves copying it there."""
    if not isinstance(module, nn.Linear) or type(module).forward is not nn.Linear.forward or "forward" in vars(module):
        return
    if "weight" in module._parameters and module.in_features * module.out_features >= SMALLEST:
        module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def _forward(self: nn.Linear, input: Tensor) -> Tensor:
    weight = self.weight
    if torch.compiler.is_compiling() or not _qualifies(input, weight):
        return functional.linear(input, weight, self.bias)
    return _Linear.apply(input, weight, self.bias)


def _qualifies(x: Tensor, weight: Tensor) -> bool:
    kind, dtype = "cuda" if x.is_cuda else "cpu", x.dtype
    return (
        torch.is_grad_enabled()
        and hasattr(weight.grad_fn, "state")
        and type(x) is Tensor
        and not x.is_nested
        and dtype is weight.dtype
        and dtype.is_floating_point
        and (not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) is dtype)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # A function's output may be changed in place only if it is no view.
        return functional.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        node, index = ctx.next_functions[1]
        rows, x_rows = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
        dx = (rows @ weight).view(x.shape) if ctx.needs_input_grad[0] else None
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        # `autograd.grad` for the inputs alone must leave no weight gradient behind.
        if not torch._C._will_engine_execute_node(node):
            return dx, None, dbias
        if torch.is_grad_enabled():
            return dx, rows.T @ x_rows, dbias
        place = node.state.gradient_places()[index]
        if place.grad.dtype not in (x.dtype, torch.float32):
            return dx, rows.T @ x_rows, dbias
        place.add_product_now(rows, x_rows)
        return dx, None, dbias
