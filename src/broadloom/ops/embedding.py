"""Looks tokens up in this rank's slice of the embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.weight import Weight


def embed(
    tokens: Tensor, weight: Weight, anchor: Tensor, first_id: int = 0, padding_token: int | None = None
) -> Tensor:
    """The rows of `tokens`, and zeros for those that another rank holds. `weight` starts at token `first_id`.

    Tokens have no gradient, so the graph hangs from `anchor`. The padding token's row gets no gradient.
    """
    return _Embed.apply(anchor, tokens, weight, first_id, padding_token)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, tokens: Tensor, weight: Weight, first_id: int, padding: int | None) -> Tensor:
        ctx.tokens, ctx.weight, ctx.first_id, ctx.padding = tokens, weight, first_id, padding
        return take_rows(tokens, weight.data, first_id)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if ctx.weight.grad is not None:
            tokens = ctx.tokens if ctx.padding is None else ctx.tokens.masked_fill(ctx.tokens == ctx.padding, -1)
            add_rows(gradient.contiguous(), tokens - ctx.first_id, ctx.weight.running_sum())
        return (None,) * 5


@has_kernel
def take_rows(tokens: Tensor, table: Tensor, first_id: int) -> Tensor:
    rows = tokens - first_id
    held = rows.clamp(0, len(table) - 1)
    return F.embedding(held, table).masked_fill_((held != rows).unsqueeze(-1), 0)


@has_kernel
def add_rows(gradient: Tensor, rows: Tensor, total: Tensor) -> None:
    """`total[rows] += gradient`, leaving out rows that `total` doesn't have."""
    held = (rows >= 0) & (rows < len(total))
    distinct, places = rows[held].unique(return_inverse=True)
    sums = widened(total[distinct])
    total[distinct] = sums.index_add_(0, places, gradient[held].to(sums.dtype)).to(total.dtype)
