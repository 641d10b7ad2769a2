"""Looks tokens up in this rank's slice of the embedding, outside autograd."""

import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.weight import Weight


def embed(tokens: Tensor, weight: Weight, first_id: int = 0) -> Tensor:
    """The rows of `tokens`, and zeros for those that another rank holds. `weight` starts at token `first_id`."""
    rows = tokens - first_id
    held = rows.clamp(0, len(weight.data) - 1)
    return F.embedding(held, weight.data).masked_fill_((held != rows).unsqueeze(-1), 0)


def embed_backward(
    tokens: Tensor, gradient: Tensor, weight: Weight, first_id: int = 0, padding_token: int | None = None
) -> None:
    """Add the gradient of `embed`'s result to the weight's. The padding token's row gets none."""
    if weight.grad is None:
        return
    if padding_token is not None:
        tokens = tokens.masked_fill(tokens == padding_token, -1)
    add_rows(gradient, tokens - first_id, weight.running_sum())


@has_kernel
def add_rows(gradient: Tensor, rows: Tensor, total: Tensor) -> None:
    """`total[rows] += gradient`, leaving out rows that `total` doesn't have."""
    held = (rows >= 0) & (rows < len(total))
    distinct, places = rows[held].unique(return_inverse=True)
    sums = widened(total[distinct])
    total[distinct] = sums.index_add_(0, places, gradient[held].to(sums.dtype)).to(total.dtype)
