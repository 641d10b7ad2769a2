"""The handle through which an op reads a weight and writes its gradient."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from broadloom.ops.dispatch import widened
from broadloom.ops.quantised.float8 import Float8Weight


@dataclass
class Backlog:
    """While `products` is a list, weight-gradient products wait in it instead of running."""

    products: list[Callable[[], None]] | None = None
    start: Callable[[Callable[[], None]], None] | None = None  # if set, starts the others on a side stream

    def submit(self, product: Callable[[], None]) -> None:
        if self.products is not None:
            self.products.append(product)
        elif self.start is not None:
            self.start(product)
        else:
            product()


@dataclass(eq=False)
class Weight:
    """Views into the engine's slots, outside autograd.

    An op keeps the handle for its backward pass, never `data`: the engine may lend the slot to another unit in
    between, and fills it again before the backward pass reads it. Plain torch code asks for `tensor` instead.
    """

    data: Tensor
    grad: Tensor | None = None  # None when frozen
    fresh: bool = True  # `grad` holds leftovers, so the next gradient overwrites it
    backlog: Backlog = field(default_factory=Backlog)
    float8: Float8Weight | None = None  # if set, products read this, and `data` may be stale
    learns: bool = False  # some op has given it a gradient, or autograd has been asked to

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def tensor(self, anchor: Tensor) -> Tensor:
        """The weight as autograd sees it. Its gradient lands in the slot when that of `anchor` is worked out.

        `anchor` is any activation that the unit has made from its input.
        """
        self.learns = True
        # `.data` has a version counter of its own, so filling the slot again doesn't spoil what the graph has saved.
        return self.data.data if self.grad is None else _Read.apply(anchor, self)

    def add_gradient(self, gradient: Tensor) -> None:
        if self.grad is None:
            return
        if self.fresh:
            self.grad.copy_(gradient)
        else:
            self.grad.add_(gradient)
        self.fresh = False

    def add_column_sums(self, gradient: Tensor) -> None:
        """Add a bias's gradient, given that of the [tokens, width] it was added to."""
        if self.grad is not None:
            self.add_gradient(gradient.sum(0, dtype=torch.promote_types(gradient.dtype, torch.float32)))

    def add_product(self, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right` to the gradient, now or when the backlog is run. Neither may change meanwhile."""
        if self.grad is not None:
            self.backlog.submit(lambda: self.add_product_now(left, right))

    def running_sum(self) -> Tensor:
        """The gradient so far, zeroed if there is none, for an op that adds to only some of it."""
        assert self.grad is not None
        if self.fresh:
            self.grad.zero_()
            self.fresh = False
        return self.grad

    def add_product_now(self, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right` to the gradient, for a caller that is about to reuse an operand's memory."""
        if self.grad is None:
            return
        if len(left) == 0:
            self.running_sum()
            return
        beta = 0 if self.fresh else 1
        if left.dtype == self.grad.dtype:
            self.grad.addmm_(left.T, right, beta=beta)
        elif left.is_cuda:
            torch.addmm(self.grad, left.T, right, beta=beta, out_dtype=self.grad.dtype, out=self.grad)
        else:
            self.grad.addmm_(left.T.to(self.grad.dtype), right.to(self.grad.dtype), beta=beta)
        self.fresh = False


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return weight.data.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None]:
        if gradient is not None:
            ctx.weight.add_gradient(gradient)
        return None, None


@dataclass(frozen=True)
class OnePlus:
    """A norm's weight that is stored as its distance from one. The sum is in fp32, since bf16 would round it."""

    stored: Weight

    @property
    def data(self) -> Tensor:
        return widened(self.stored.data) + 1

    @property
    def grad(self) -> Tensor | None:
        return self.stored.grad

    def add_gradient(self, gradient: Tensor) -> None:
        self.stored.add_gradient(gradient)


Gain = Weight | OnePlus
"""What a norm multiplies by."""
