"""Rows for the ranks that hold a token's experts. A token has one for each such rank, however many are there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.mixture.grouped import sum_rows


class Destinations(NamedTuple):
    """Rows are in the order of the ranks and then of the tokens. Buffers have room for the most that there can be."""

    places: Tensor  # int32 [tokens, ranks]: each pair's row, or -1
    experts: int  # of each rank
    room: int


def group_by_rank(chosen: Tensor, experts: int, counts: Tensor) -> Destinations:
    """Fills `counts` [ranks, 2] with each rank's tokens and choices. Choices of no rank's experts are left out."""
    places = chosen.new_empty(len(chosen), len(counts))
    place_tokens(chosen, experts, places, counts)
    return Destinations(places, experts, len(chosen) * min(chosen.shape[1], len(counts)))


def pack(x: Tensor, chosen: Tensor, weights: Tensor, to: Destinations) -> tuple[Tensor, Tensor]:
    """The rows, and a note for each: its choices, counted from its rank's first expert, and then their weights."""
    return _Pack.apply(x, chosen, weights, to)


def unpack(rows: Tensor, to: Destinations) -> Tensor:
    """Each token's sum of its rows."""
    return _Unpack.apply(rows, to)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, weights: Tensor, to: Destinations) -> tuple[Tensor, Tensor]:
        ctx.places = to.places
        rows, notes = x.new_empty(to.room, x.shape[1]), weights.new_empty(to.room, 2 * chosen.shape[1])
        copy_to_rows(x, to, rows, (chosen, weights, notes))
        return rows, notes

    @staticmethod
    def backward(ctx: Any, rows: Tensor, notes: Tensor) -> tuple[Tensor, None, Tensor, None]:
        return sum_rows(rows, ctx.places), None, sum_rows(notes, ctx.places)[:, notes.shape[1] // 2 :], None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, to: Destinations) -> Tensor:
        ctx.to = to
        return sum_rows(rows, to.places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows = gradient.new_empty(ctx.to.room, gradient.shape[1])
        copy_to_rows(gradient, ctx.to, rows)
        return rows, None


@has_kernel
def place_tokens(chosen: Tensor, experts: int, places: Tensor, counts: Tensor) -> None:
    hits = (chosen // experts == torch.arange(len(counts), device=chosen.device)[:, None, None]).sum(2)
    goes = hits > 0  # [ranks, tokens]
    places.copy_((goes.flatten().cumsum(0).view_as(goes) * goes - 1).T)
    counts.copy_(torch.stack([goes.sum(1), hits.sum(1)], dim=1))


@has_kernel
def copy_to_rows(x: Tensor, to: Destinations, rows: Tensor, noted: tuple[Tensor, ...] = ()) -> None:
    """`noted` is the choices, their weights and the notes to write them in. fp32 holds an expert's number exactly."""
    ranks, tokens = (to.places.T >= 0).nonzero().T
    rows[: len(tokens)] = x[tokens]
    if noted:
        chosen, weights, notes = noted
        notes[: len(tokens)] = torch.cat([chosen[tokens] - to.experts * ranks[:, None], weights[tokens]], dim=1)
