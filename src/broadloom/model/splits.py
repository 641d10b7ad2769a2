"""Tensor and context parallelism, as differentiable moves between ways of splitting a tensor.

Context ranks each take a stretch of the tokens, and trade it for a share of the heads inside attention (DeepSpeed
Ulysses, arXiv 2309.14509). Tensor ranks split each matrix, and between the matrices they split that stretch of tokens
again (Megatron's sequence parallelism, arXiv 2205.05198).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from broadloom.comm.group import ALONE, Group

Move = Callable[[Tensor, Group], Tensor]


@dataclass(frozen=True)
class Splits:
    tensor: Group = ALONE
    context: Group = ALONE
    experts: Group = ALONE

    def gather_tokens(self, x: Tensor) -> Tensor:
        """[tokens / tensor, width] to [tokens, width]."""
        return _move(x, self.tensor, _gather, _sum_and_scatter)

    def scatter_tokens(self, partial: Tensor) -> Tensor:
        """Partial sums [tokens, width] to whole ones [tokens / tensor, width]."""
        return _move(partial, self.tensor, _sum_and_scatter, _gather)

    def projected_heads(self, heads: int, kv_heads: int) -> tuple[int, int]:
        """How many of each this tensor rank's matrices make. KV heads are copied if they are too few."""
        return heads // self.tensor.size, max(1, kv_heads // self.tensor.size)

    def first_kv_head(self, heads: int, kv_heads: int) -> int:
        """Of those that this rank attends with, counted among all the model's."""
        own = heads // self.tensor.size
        return (own * self.tensor.rank + own // self.context.size * self.context.rank) // (heads // kv_heads)

    def split_heads(self, x: Tensor) -> Tensor:
        """[tokens / context, heads, dim] to [tokens, heads / context, dim]. Heads are repeated if they are too few."""
        if x.shape[1] < self.context.size:
            x = x.repeat_interleave(self.context.size // x.shape[1], dim=1)
        return _move(x, self.context, _split_heads, _join_heads)

    def own_heads(self, weight: Tensor) -> Tensor:
        """Of a weight with a row for each head, the rows of those that `split_heads` gives this rank."""
        return weight if self.context.size == 1 else weight.chunk(self.context.size)[self.context.rank]

    def all_positions(self, positions: Tensor) -> Tensor:
        """Of the tokens that `split_heads` gives this rank."""
        return positions if self.context.size == 1 else _gather(positions[:, None], self.context)[:, 0]

    def join_heads(self, x: Tensor) -> Tensor:
        return _move(x, self.context, _join_heads, _split_heads)


def _move(x: Tensor, group: Group, forward: Move, backward: Move) -> Tensor:
    return x if group.size == 1 else _Move.apply(x, group, forward, backward)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, forward: Move, backward: Move) -> Tensor:
        ctx.group, ctx.move_back = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.move_back(gradient, ctx.group), None, None, None


def _gather(x: Tensor, group: Group) -> Tensor:
    return group.all_gather(x.new_empty(len(x) * group.size, x.shape[1]), x.contiguous())


def _sum_and_scatter(x: Tensor, group: Group) -> Tensor:
    return group.reduce_scatter(x.new_empty(len(x) // group.size, x.shape[1]), x.contiguous())


def _split_heads(x: Tensor, group: Group) -> Tensor:
    return group.all_to_all(x.unflatten(1, (group.size, -1)).transpose(0, 1)).flatten(0, 1)


def _join_heads(x: Tensor, group: Group) -> Tensor:
    return group.all_to_all(x.unflatten(0, (group.size, -1))).transpose(0, 1).flatten(1, 2)
