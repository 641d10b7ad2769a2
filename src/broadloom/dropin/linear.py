"""Let a plain `nn.Linear` put its weight gradient straight into the slot, which saves copying it there."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Below this many weights, the copy takes the device less time than a Python function takes the host.
SMALLEST = 2**21


def write_gradients_directly(module: nn.Module) -> None:
    plain = type(module) is nn.Linear and "forward" not in vars(module) and "weight" in module._parameters
    if plain and isinstance(module, nn.Linear) and module.in_features * module.out_features >= SMALLEST:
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
        and hasattr(weight.grad_fn, "loan")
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
        lender, index = ctx.next_functions[1]
        rows, x_rows = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
        dx = (rows @ weight).view(x.shape) if ctx.needs_input_grad[0] else None
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        # `autograd.grad` for the inputs alone must leave no weight gradient behind.
        if not torch._C._will_engine_execute_node(lender):
            return dx, None, dbias
        if torch.is_grad_enabled():
            return dx, rows.T @ x_rows, dbias
        place = lender.loan.gradient_places()[index]
        if place.grad.dtype not in (x.dtype, torch.float32):
            return dx, rows.T @ x_rows, dbias
        place.add_product_now(rows, x_rows)
        return dx, None, dbias
