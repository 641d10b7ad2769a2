"""Muon's Newton-Schulz iteration (Jordan et al., 2024), on a stack of matrices."""

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.spec.optimizers import NEWTON_SCHULZ_STEPS

_LINEAR, _CUBIC, _QUINTIC, _EPS = 3.4445, -4.7750, 2.0315, 1e-7


def orthogonalise(stack: Tensor) -> Tensor:
    """Bring each singular value of [count, rows, columns] near to 1. The stack is overwritten."""
    x = stack.div_(torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_(min=_EPS))
    is_tall = x.shape[1] > x.shape[2]
    for _ in range(NEWTON_SCHULZ_STEPS):
        factor = gram(gram(x, is_tall), False, _QUINTIC, _CUBIC)
        x = torch.baddbmm(x, x, factor, beta=_LINEAR) if is_tall else torch.baddbmm(x, factor, x, beta=_LINEAR)
    return x


@has_kernel
def gram(x: Tensor, of_columns: bool, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """The products of each matrix's rows or columns. With `beta`, `alpha * x @ x + beta * x` of a symmetric x."""
    if beta:
        return torch.baddbmm(x, x, x, beta=beta, alpha=alpha)
    return x.mT @ x if of_columns else x @ x.mT
