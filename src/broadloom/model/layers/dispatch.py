"""Expert parallelism: tokens go to the ranks that hold their experts, and the results come back.

A token crosses to a rank once, however many of its experts are there. The tokens go in two halves, so that one is on
the link while the experts work on the other. Autograd takes the same steps in reverse, and so overlaps them too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from broadloom import ops
from broadloom.comm.group import Group

Run = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""A rank's own experts: given tokens, their choices and weights, and how many of the choices are of these experts."""


def dispatch(x: Tensor, chosen: Tensor, weights: Tensor, group: Group, experts: int, run: Run) -> Tensor:
    """Each rank has so many `experts`. `chosen` counts from the first rank's, and choices beyond them are left out."""
    local = chosen[:, None] - torch.arange(0, group.size * experts, experts, device=x.device)[:, None]
    hits = ((local >= 0) & (local < experts)).sum(2)  # [tokens, ranks]
    # What each rank would be told of each token. fp32 holds an expert's number exactly.
    notes = torch.cat([local.to(weights.dtype), weights[:, None].expand_as(local)], dim=2)
    sizes = [len(x) // 2, len(x) - len(x) // 2]
    halves = [_Route(half) for half in hits.split(sizes)]
    counts = torch.stack([half.counts for half in halves], dim=1)  # [ranks, halves, tokens and choices]
    outgoing, incoming = torch.stack([counts, group.all_to_all(counts)]).permute(0, 2, 3, 1).tolist()  # the one wait

    arrivals = []
    for half, rows, own, (sent, _), (received, _) in zip(
        halves, x.split(sizes), notes.split(sizes), outgoing, incoming, strict=True
    ):
        arrivals.append([_Transfer(part, group, sent, received) for part in half.spread(rows, own, sum(sent))])
    returns = []
    for (their_rows, their_notes), (sent, _), (received, choices) in zip(arrivals, outgoing, incoming, strict=True):
        own_chosen, own_weights = their_notes.wait().chunk(2, dim=1)
        returns.append(
            _Transfer(run(their_rows.wait(), own_chosen.int(), own_weights, sum(choices)), group, received, sent)
        )
    return torch.cat([ops.combine(r.wait(), half.tokens, half.places) for half, r in zip(halves, returns, strict=True)])


class _Route:
    """A row for each pair of a token and a rank that it goes to, in the order of the ranks."""

    def __init__(self, hits: Tensor) -> None:
        goes, pairs = hits > 0, torch.arange(hits.numel(), device=hits.device)
        self.counts = torch.stack([goes.sum(0), hits.sum(0)], dim=1)
        self.places = (goes.T.flatten().cumsum(0).view(goes.T.shape).T * goes - 1).contiguous()
        self._pairs = pairs.new_empty(len(pairs) + 1).index_put_((self.places.flatten(),), pairs)

    def spread(self, x: Tensor, notes: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        pairs = self._pairs[:rows]
        self.tokens = pairs // self.places.shape[1]
        return ops.spread(x, self.tokens, self.places), ops.spread(notes.flatten(0, 1), pairs, self.places.view(-1, 1))


class _Transfer:
    """An exchange of rows that starts now, and whose gradient goes back the same way."""

    def __init__(self, rows: Tensor, group: Group, sent: list[int], received: list[int]) -> None:
        self._flight = _Flight(group, sent, received)
        self._ticket = _Start.apply(rows, self._flight)

    def wait(self) -> Tensor:
        return _Wait.apply(self._ticket, self._flight)


@dataclass
class _Flight:
    group: Group
    sent: list[int]
    received: list[int]
    _under_way: Any = None

    def start(self, rows: Tensor) -> Tensor:
        """Returns an empty ticket, which orders the start and the wait in autograd's graph."""
        self._under_way = self.group.start_exchange(rows.contiguous(), self.sent, self.received)
        return rows.new_empty(0)

    def wait(self) -> Tensor:
        (rows, work), self._under_way = self._under_way, None
        work.wait()
        self.sent, self.received = self.received, self.sent  # for the way back
        return rows


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.start(rows)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.start(gradient), None
