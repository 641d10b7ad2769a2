"""Expert parallelism: tokens are dispatched to the ranks that hold their experts, and the results are combined."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from broadloom import ops
from broadloom.comm.group import Group


class Flight(NamedTuple):
    """Tensors on their way to this rank."""

    tensors: tuple[Tensor, ...]
    works: list[dist.Work]

    def wait(self) -> tuple[Tensor, ...]:
        """On a GPU only the current stream waits."""
        for work in self.works:
            work.wait()
        return self.tensors


class _Counts(NamedTuple):
    sent: list[int]  # tokens, by rank
    received: list[int]
    choices: int  # of this rank's experts, among the tokens that it receives


class Route:
    """Where one micro-batch's tokens go in one layer. Their gradients take the same way."""

    def __init__(self, chosen: Tensor, group: Group, experts: int) -> None:
        """Each rank has so many `experts`. The counts set out for the host now, and are waited for when needed."""
        self._group, outgoing = group, chosen.new_empty(group.size, 2)
        self.destinations = ops.group_by_rank(chosen, experts, outgoing)
        self._both = torch.stack([outgoing, group.all_to_all(outgoing)]).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(chosen.device).record_event() if chosen.is_cuda else None

    @cached_property
    def counts(self) -> _Counts:
        if self._copied:
            self._copied.synchronize()
        (sent, _), (received, choices) = self._both.mT.tolist()
        return _Counts(sent, received, sum(choices))

    def dispatch(self, tensors: tuple[Tensor, ...]) -> Flight:
        return self._start(tensors, self.counts.sent, self.counts.received, sum(self.counts.received))

    def combine(self, tensors: tuple[Tensor, ...]) -> Flight:
        return self._start(tensors, self.counts.received, self.counts.sent, self.destinations.room)

    def _start(self, tensors: tuple[Tensor, ...], sent: list[int], received: list[int], rows: int) -> Flight:
        results = tuple(each.new_empty(rows, each.shape[1]) for each in tensors)
        pairs = zip(results, tensors, strict=True)
        return Flight(
            results, [self._group.start_exchange(to, each.contiguous(), sent, received) for to, each in pairs]
        )
