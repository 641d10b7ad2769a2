"""Sends and receives between pipeline ranks. They are matched by their order alone, as NCCL needs."""

from collections import deque
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from broadloom.comm.group import Group
from broadloom.plan.estimate.memory import SENDS_IN_FLIGHT


@dataclass(frozen=True)
class Transfer:
    tensor: Tensor
    work: dist.Work | None

    def wait(self) -> Tensor:
        """On a GPU only the current stream waits."""
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Transfers:
    def __init__(self, pipeline: Group) -> None:
        self._group = pipeline.handle
        self._sends: deque[Transfer] = deque()

    def send(self, tensor: Tensor, peer: int) -> None:
        tensor = tensor.contiguous()
        self._sends.append(Transfer(tensor, dist.isend(tensor, group=self._group, group_dst=peer)))
        if len(self._sends) > SENDS_IN_FLIGHT:
            self._sends.popleft().wait()

    def receive(self, buffer: Tensor, peer: int) -> Transfer:
        return Transfer(buffer, dist.irecv(buffer, group=self._group, group_src=peer))

    def end(self) -> None:
        while self._sends:
            self._sends.popleft().wait()
