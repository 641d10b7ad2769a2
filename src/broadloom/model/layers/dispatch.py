"""Expert parallelism: tokens are dispatched to the ranks that hold their experts, and the results are combined."""

from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from broadloom import ops
from broadloom.comm.group import Group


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

    def dispatch(self, rows: Tensor) -> tuple[Tensor, dist.Work]:
        """Start to send rows to the experts' ranks. Wait for the work before reading those that arrive."""
        sent, received, _ = self.counts
        result = rows.new_empty(sum(received), rows.shape[1])
        return result, self._group.start_exchange(result, rows.contiguous(), sent, received)

    def combine(self, rows: Tensor) -> tuple[Tensor, dist.Work]:
        """The way back."""
        received, sent, _ = self.counts
        result = rows.new_empty(self.destinations.room, rows.shape[1])
        return result, self._group.start_exchange(result, rows.contiguous(), sent, received)
