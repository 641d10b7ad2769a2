"""The forward and backward pass of one unit on one micro-batch. Each has a small autograd graph of its own."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from broadloom.model.batch import Batch
from broadloom.model.transformer import Block, Head, Residual

Backward = Callable[[Tensor], Tensor]
"""The gradient of a unit's output to that of its input. A stream and its pending update have the same gradient."""


def forward_keeping_activations(block: Block, hidden: Residual, batch: Batch) -> tuple[Residual, Backward]:
    leaf = hidden.stream.detach().requires_grad_()
    with torch.enable_grad():
        stream, update = block(Residual(leaf, hidden.update), batch)
    assert update is not None
    # Edges, unlike the tensors themselves, let the update be freed as soon as the next unit has added it.
    edges = [get_gradient_edge(stream), get_gradient_edge(update)]

    def backward(gradient: Tensor) -> Tensor:
        return torch.autograd.grad(edges, leaf, [gradient, gradient])[0]

    return Residual(stream.detach(), update.detach()), backward


def forward_keeping_input(block: Block, hidden: Residual, batch: Batch) -> tuple[Residual, Backward]:
    kept = Residual(hidden.settled())

    def backward(gradient: Tensor) -> Tensor:
        return forward_keeping_activations(block, kept, batch)[1](gradient)

    return block(kept, batch), backward


def head_gradient(head: Head, hidden: Residual, score: Callable[[Tensor], Tensor | None]) -> Tensor:
    """Forward and backward at once. `score` turns the final features into their gradient."""
    leaf = hidden.stream.detach().requires_grad_()
    with torch.enable_grad():
        features = head(Residual(leaf, hidden.update))
    return torch.autograd.grad(features, leaf, score(features.detach()))[0]
