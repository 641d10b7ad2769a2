"""From a chunk's features to the gradient of its logits, where one rank has the whole vocabulary."""

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.logits.softmax import cross_entropy_in_place


@has_kernel
def logit_gradient(
    hidden: Tensor, matrix: Tensor, size: int, labels: Tensor, scale: Tensor, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Write the gradient of `sum(scale * losses)` to `out`, and return the losses.

    A kernel may also return a factor for each row, which the rows of `out` are still to be multiplied by.
    """
    return plain_logit_gradient(hidden, matrix, size, labels, scale, out)


def plain_logit_gradient(
    hidden: Tensor, matrix: Tensor, size: int, labels: Tensor, scale: Tensor, out: Tensor
) -> tuple[Tensor, None]:
    log_sum, picked = cross_entropy_in_place(torch.mm(hidden, matrix.T, out=out), size, labels, scale, 0.0, None)
    return log_sum - picked, None


@has_kernel
def scale_rows(x: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    return out.copy_(widened(x) * factors[:, None])
