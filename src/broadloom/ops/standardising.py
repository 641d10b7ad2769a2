"""The arithmetic that the references of all norms share."""

import torch
from torch import Tensor

from broadloom.comm.group import ALONE, Group
from broadloom.ops.dispatch import widened


def standardised(x: Tensor, eps: float, centred: bool = False, ranks: Group = ALONE) -> tuple[Tensor, Tensor]:
    """`x` scaled to a mean square of one over its last dimension, which `ranks` split, and the factor that did it."""
    x = widened(x)
    if centred:
        x = x - x.mean(-1, keepdim=True)
    factor = torch.rsqrt(ranks.sum(x.square().mean(-1, keepdim=True)) / ranks.size + eps)
    return x * factor, factor


def norm_gradients(
    x: Tensor, gradient: Tensor, weight: Tensor, eps: float, centred: bool = False, ranks: Group = ALONE
) -> tuple[Tensor, Tensor]:
    """The gradients of `standardised(x) * weight` with respect to `x` and to `weight`."""
    unit, factor = standardised(x, eps, centred, ranks)
    gradient, weight = widened(gradient), widened(weight)
    product = gradient * unit
    along = ranks.sum(product @ weight).unsqueeze(-1) / (len(weight) * ranks.size)
    x_gradient = (gradient * weight).addcmul_(unit, along, value=-1)
    if centred:
        x_gradient -= x_gradient.mean(-1, keepdim=True)
    return x_gradient.mul_(factor), product.flatten(0, -2).sum(0)
