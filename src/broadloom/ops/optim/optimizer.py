"""The gradient's norm, and clipping, AdamW and the cast to compute precision in one pass over a flat shard."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened

# The references work a piece at a time, so that their temporaries are small and stay in the CPU's cache.
PIECE = 2**18


@dataclass(frozen=True)
class AdamWStep:
    """What depends on the gradient stays on the device, as fp32 scalars, so that the host needn't wait for it."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    count: Tensor  # updates so far, this one included
    gradient_scale: Tensor  # the clipping factor, or NaN to skip the update


@has_kernel
def squared_norm(flat: Tensor) -> Tensor:
    """The sum of a 1-D tensor's squares, as an fp32 scalar."""
    sums = [widened(piece).square().sum() for piece in flat.split(PIECE)]
    return torch.stack(sums).double().sum().float()


@has_kernel
def adamw(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    shadow: Tensor | None,
    decayed: int,
    step: AdamWStep,
) -> None:
    """Update 1-D shards in place, and copy the new weights to `shadow`. The first `decayed` of them decay."""
    scale, count = step.gradient_scale.item(), step.count.item()
    if math.isnan(scale):
        return
    beta1, beta2 = step.betas
    master[:decayed] *= 1 - step.lr * step.weight_decay
    pieces = (tensor.split(PIECE) for tensor in (master, grad, exp_avg, exp_avg_sq))
    for weights, gradient, mean, mean_square in zip(*pieces, strict=True):
        gradient = gradient.to(master.dtype) * scale
        mean.lerp_(gradient, 1 - beta1)
        mean_square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = mean_square.sqrt().div_(math.sqrt(1 - beta2**count)).add_(step.eps)
        weights.addcdiv_(mean, spread, value=-step.lr / (1 - beta1**count))
    if shadow is not None:
        shadow.copy_(master)
