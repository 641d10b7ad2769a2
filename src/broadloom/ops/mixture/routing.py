"""From a router's logits to each token's experts and their weights, in one pass each way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.spec.layers import Router

TINY = 1e-20  # keeps a sum of scores from being zero


class Routing(NamedTuple):
    chosen: Tensor  # int32 [tokens, top_k], best first. Padding goes to no expert, which is -1
    weights: Tensor  # fp32 [tokens, top_k]
    probabilities: Tensor  # fp32 [tokens, experts]: the scores as shares of their sum
    picked: Tensor  # fp32 [tokens, experts]: one where a token chose an expert, and else zero


def route(logits: Tensor, spec: Router, offsets: Tensor | None = None, real: Tensor | None = None) -> Routing:
    """`offsets`, by expert and maybe by token, are added to the scores for the choice alone. The first wins a tie.

    `real` [tokens] is false for padding.
    """
    return Routing(*_Route.apply(logits, spec, offsets, real))


def scores_of(logits: Tensor, spec: Router) -> Tensor:
    return widened(logits).softmax(1) if spec.scoring == "softmax" else widened(logits).sigmoid()


def shares_of(x: Tensor) -> Tensor:
    return x / (x.sum(1, keepdim=True) + TINY)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, spec: Router, offsets: Tensor | None, real: Tensor | None) -> Any:
        routing = route_forward(logits, spec, offsets, real)
        ctx.spec = spec
        ctx.save_for_backward(logits, routing.chosen)
        ctx.mark_non_differentiable(routing.chosen, routing.picked)
        ctx.set_materialize_grads(False)
        return tuple(routing)

    @staticmethod
    def backward(ctx: Any, _: None, weights: Tensor, probabilities: Tensor | None, __: None) -> Any:
        logits, chosen = ctx.saved_tensors
        return route_backward(logits, ctx.spec, chosen, weights, probabilities), None, None, None


@has_kernel
def route_forward(logits: Tensor, spec: Router, offsets: Tensor | None, real: Tensor | None) -> Routing:
    scores = scores_of(logits, spec)
    keys = scores if offsets is None else scores + offsets
    chosen = keys.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
    weights, picked = scores.gather(1, chosen), torch.zeros_like(scores).scatter_(1, chosen, 1.0)
    if real is not None:
        chosen, weights, picked = chosen.where(real[:, None], -1), weights * real[:, None], picked * real[:, None]
    weights = spec.scale * (shares_of(weights) if spec.normalised else weights)
    return Routing(chosen.int(), weights, shares_of(scores), picked)


@has_kernel
def route_backward(
    logits: Tensor, spec: Router, chosen: Tensor, weights_gradient: Tensor, probabilities_gradient: Tensor | None
) -> Tensor:
    scores, real, chosen = scores_of(logits, spec), chosen >= 0, chosen.clamp(min=0).long()
    own = spec.scale * weights_gradient * real
    if spec.normalised:
        own = _shares_backward(scores.gather(1, chosen), own)
    gradient = torch.zeros_like(scores).scatter_add_(1, chosen, own)
    if probabilities_gradient is not None:
        gradient += _shares_backward(scores, probabilities_gradient)
    if spec.scoring == "softmax":
        return (scores * _shares_backward(scores, gradient)).to(logits.dtype)
    return (scores * (1 - scores) * gradient).to(logits.dtype)


def _shares_backward(x: Tensor, gradient: Tensor) -> Tensor:
    return (gradient - (gradient * shares_of(x)).sum(1, keepdim=True)) / (x.sum(1, keepdim=True) + TINY)
