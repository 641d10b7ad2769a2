"""Matmuls in which each row has its own expert's matrix. Tokens are spread into rows, and rows are summed back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.weight import Weight
from broadloom.spec.layers.experts import TILE_ROWS, most_rows


class Groups(NamedTuple):
    """A row for each choice of an expert, in the order of the experts and then of the tokens. All are int32.

    An expert's rows are padded to whole tiles. Padding reads the first token, so its weight must be zero.
    """

    places: Tensor  # [tokens, top_k]: each choice's row, or -1
    choices: Tensor  # [rows]: each row's index into the flattened `places`, or -1
    starts: Tensor  # [experts + 1]: each expert's first row, and the end of those in use
    counts: Tensor  # [experts]: its rows, without the padding
    tile_experts: Tensor  # [rows / TILE_ROWS]

    @property
    def tokens(self) -> Tensor:
        """[rows]."""
        return self.choices.clamp(min=0) // self.places.shape[1]

    def by_row(self, weights: Tensor) -> Tensor:
        """[tokens, top_k] as [rows, 1], with zeros for the padding."""
        return F.pad(weights.flatten(), (0, 1))[self.choices, None]

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each expert and its rows. The host waits for them, so only the references use this."""
        starts = self.starts.tolist()
        return enumerate(map(slice, starts, starts[1:]))


def group_by_expert(chosen: Tensor, experts: int, count: int | None = None) -> Groups:
    """Choices [tokens, top_k] outside `range(experts)` are left out. `count` bounds how many are inside."""
    count = len(chosen) * min(chosen.shape[1], experts) if count is None else count
    rows = most_rows(count, experts)
    long, short = (rows, chosen.numel()), (experts + 1, experts, rows // TILE_ROWS)
    choices, places = torch.full((sum(long),), -1, dtype=torch.int32, device=chosen.device).split(long)
    groups = Groups(places.view(chosen.shape), choices, *places.new_zeros(sum(short)).split(short))
    sort_choices(chosen, groups)
    return groups


def spread(x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    """`x[tokens]`. `places` [len(x), copies] says where each row of `x` goes, which makes the gradient a plain sum."""
    return _Spread.apply(x, tokens, places)


def combine(rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    """The way back from `spread`: each token gets the sum of its rows."""
    return _Combine.apply(rows, tokens, places)


def add_grouped_products(weight: Weight, left: Tensor, right: Tensor, groups: Groups, by_token: str = "") -> None:
    """Add each expert's `left.T @ right` to its gradient, now or when the backlog is run."""

    def add() -> None:
        assert weight.grad is not None
        if len(groups.choices):
            grouped_outer_product(weight.grad, left, right, groups, by_token, not weight.fresh)
            weight.fresh = False
        else:
            weight.running_sum()

    if weight.grad is not None:
        weight.backlog.submit(add)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return sum_rows(gradient, ctx.places), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.tokens = tokens
        return sum_rows(rows, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.tokens), None, None


@has_kernel
def sort_choices(chosen: Tensor, groups: Groups) -> None:
    """Fill in `groups`."""
    start = 0
    for expert in range(len(groups.counts)):
        own = (chosen.flatten() == expert).nonzero()[:, 0]
        end = start + len(own) + -len(own) % TILE_ROWS
        groups.choices[start : start + len(own)] = own
        groups.places.view(-1)[own] = torch.arange(start, start + len(own)).to(groups.places)
        groups.tile_experts[start // TILE_ROWS : end // TILE_ROWS] = expert
        groups.counts[expert], groups.starts[expert + 1], start = len(own), end, end


@has_kernel
def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return widened(padded[places]).sum(1).to(rows.dtype)


@has_kernel
def grouped_product(rows: Tensor, matrices: Tensor, groups: Groups, result: Tensor) -> Tensor:
    """`matrices` is [experts, inputs, outputs]. It writes only the rows that are in use."""
    for expert, span in groups.spans():
        result[span] = rows[span] @ matrices[expert]
    return result


@has_kernel
def grouped_outer_product(
    result: Tensor, left: Tensor, right: Tensor, groups: Groups, by_token: str, accumulate: bool
) -> None:
    """`by_token` names the side, if any, that has a row for each token and not for each choice."""
    tokens = groups.tokens
    for expert, span in groups.spans():
        one, other = (x[tokens[span] if by_token == side else span] for side, x in (("left", left), ("right", right)))
        product = widened(one).T @ widened(other)
        result[expert] = result[expert] + product if accumulate else product
