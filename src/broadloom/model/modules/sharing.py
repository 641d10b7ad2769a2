"""Tensors that pass between units beside the hidden state, such as per-layer inputs or shared keys.

Each unit has an autograd graph of its own. So readers leave their gradients with the tensor, and the unit that made it,
whose backward pass comes after theirs, takes them from there.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Shared:
    def __init__(self) -> None:
        self.value: Tensor | None = None
        self.gradient: Tensor | None = None

    def read(self, anchor: Tensor) -> Tensor:
        """`anchor` is the reading unit's input."""
        assert self.value is not None
        return _Read.apply(anchor, self) if self.value.is_floating_point() else self.value


def publish(output: Tensor, made: Iterable[tuple[Shared, Tensor]]) -> Tensor:
    """Give each its value. The unit's output comes back such that its backward pass takes their gradients along."""
    learning = {}
    for shared, tensor in made:
        shared.value = tensor.detach()
        if tensor.requires_grad:
            learning[shared] = tensor
    return _Collect.apply(output, list(learning), *learning.values()) if learning else output


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, shared: Shared) -> Tensor:
        assert shared.value is not None
        ctx.shared = shared
        return shared.value.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.shared.gradient = gradient if ctx.shared.gradient is None else ctx.shared.gradient + gradient
        return None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, shared: list[Shared], *_: Tensor) -> Tensor:
        ctx.shared = shared
        return output.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [each.gradient for each in ctx.shared]
        for each in ctx.shared:
            each.gradient = None
        return gradient, None, *gradients
