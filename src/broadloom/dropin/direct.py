"""Let large linear layers and embeddings put their gradients straight into the slot, with no copy on the way.

A compiled graph can't be handed the slot. It calls an operator that finds the slot when it runs, and returns a zero
that autograd carries on as the weight's gradient.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from broadloom.dropin.units import Unit

# Below this many weights, copying a gradient takes the device less time than a Python function takes the host.
SMALLEST = 2**21

_library = torch.library.Library("broadloom", "FRAGMENT")
_library.define(
    "add_weight_gradient(Tensor rows, Tensor x_rows, int position, Tensor unique) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)


def write_gradients_directly(unit: Unit) -> None:
    positions = {entry.parameter: position for position, entry in enumerate(unit.entries)}
    for module in unit.modules:
        position = positions.get(module._parameters.get("weight"))  # type: ignore[arg-type]
        if position is None or "forward" in vars(module) or unit.entries[position].shape.numel() < SMALLEST:
            continue
        if type(module).forward is nn.Linear.forward:
            vars(module).update(forward=MethodType(_linear, module), _position=position, _gathered=None)
            unit.linears.append(module)
        elif type(module).forward is nn.Embedding.forward:
            vars(module).update(forward=MethodType(_embedding, module))


def offer_to_compiler(unit: Unit, weights: list[Tensor] | None) -> None:
    """The weights of a block's own call. A compiled graph can tell them from others only by comparing."""
    for module in unit.linears:
        vars(module)["_gathered"] = None if weights is None else weights[vars(module)["_position"]]


def _linear(self: Any, input: Tensor) -> Tensor:
    weight = self.weight
    if _qualifies(input, weight):
        if not torch.compiler.is_compiling():
            if hasattr(weight.grad_fn, "state"):
                operands = input, weight, self.bias
                return _Product.apply(_Linear.apply(*operands), operands)
        elif weight is self._gathered:
            output = functional.linear(input, weight.detach(), self.bias)
            return _CompiledWeight.apply(output, input, weight, self._position)
    return functional.linear(input, weight, self.bias)


def _embedding(self: nn.Embedding, input: Tensor) -> Tensor:
    is_plain = self.max_norm is None and not self.scale_grad_by_freq and not input.is_nested
    if is_plain and not torch.compiler.is_compiling():
        weight = self.weight
        if hasattr(weight.grad_fn, "state") and weight.itemsize <= 4:  # the kernel sums in fp32
            return _Embedding.apply(weight, input, self.padding_idx)
    return nn.Embedding.forward(self, input)


def _qualifies(x: Tensor, weight: Tensor) -> bool:
    kind, dtype = "cuda" if x.is_cuda else "cpu", x.dtype
    return (
        torch.is_grad_enabled()
        and weight.requires_grad
        and type(x) is Tensor
        and not x.is_nested
        and dtype is weight.dtype
        and dtype.is_floating_point
        and (not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) is dtype)
    )


class _Linear(torch.autograd.Function):
    """Only saves the operands. Checkpointing stops once all are saved again, which spares a block's last `_Product`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_empty_strided((*x.shape[:-1], len(weight)), (0,) * x.ndim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, x_rows = _rows(dy), _rows(x)
        dx = (rows @ weight).view(x.shape) if ctx.needs_input_grad[0] else None
        dbias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled():
            return dx, rows.T @ x_rows, dbias
        node, position = ctx.next_functions[1]
        _add_product(node, position, rows, x_rows)
        return dx, None, dbias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, operands: tuple[Tensor, Tensor, Tensor | None]) -> Tensor:
        # A function's output may be changed in place only if it is no view.
        return functional.linear(*operands).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


class _CompiledWeight(torch.autograd.Function):
    """Only the weight's gradient. Under torch 2.11, compiled checkpointing would keep a product that was made here."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, position: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.position = position
        return output.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rows, x_rows = _rows(dy), _rows(*ctx.saved_tensors)
        unique = torch.empty(1, device=dy.device)  # the compiler would merge two calls with the same arguments
        zero = torch.ops.broadloom.add_weight_gradient(rows, x_rows, ctx.position, unique)
        return dy, None, zero.expand(rows.shape[1], x_rows.shape[1]), None


class _Embedding(torch.autograd.Function):
    """Its rows wait for the unit's other gradients, since ranks may differ in when they use it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.height, ctx.padding = len(weight), -1 if padding is None else padding
        return functional.embedding(tokens, weight).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (tokens,), (node, position), height = ctx.saved_tensors, ctx.next_functions[0], ctx.height
        if torch.is_grad_enabled() or not torch._C._will_engine_execute_node(node):
            return torch.ops.aten.embedding_dense_backward(dy, tokens, height, ctx.padding, False), None, None
        rows = tokens.masked_fill(tokens == ctx.padding, -1).flatten()
        node.state.rows.append((position, rows, _rows(dy)))
        return None, None, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _add_product(node: Any, position: int, rows: Tensor, x_rows: Tensor) -> None:
    # `autograd.grad` for the inputs alone must leave no weight gradient behind.
    if torch._C._will_engine_execute_node(node):
        place = node.state.gradient_places()[position]
        if place.grad.dtype in (rows.dtype, torch.float32):
            place.add_product_now(rows, x_rows)
        else:
            place.add_gradient(rows.T @ x_rows)


@torch.library.impl("broadloom::add_weight_gradient", "default", lib=_library)
def _add_weight_gradient(rows: Tensor, x_rows: Tensor, position: int, unique: Tensor) -> Tensor:
    """The graph's inputs lead to the node of one block's call."""
    graph: Any = torch._C._current_autograd_node()
    node = next(node for node, _ in graph.next_functions if hasattr(node, "state") and node.state.is_call)
    with torch.no_grad():
        _add_product(node, position, rows, x_rows)
    zero = node.state.zeros[position] = rows.new_zeros(1)
    return zero


@torch.library.register_fake("broadloom::add_weight_gradient", lib=_library)
def _zero(rows: Tensor, x_rows: Tensor, position: int, unique: Tensor) -> Tensor:
    return rows.new_empty(1)
