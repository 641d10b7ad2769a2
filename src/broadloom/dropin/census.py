"""After a backward pass the ranks agree on which parameters were used, and check that they ran the same blocks."""

import torch
from torch import Tensor, nn

from broadloom.comm.streams import Event, SideStream
from broadloom.dropin.ranks import Ranks
from broadloom.errors import BroadloomError


class Census:
    """A rank that used every parameter knows the answer, so its host reads the check only a pass later."""

    def __init__(self, parameters: list[nn.Parameter], ranks: Ranks, stream: SideStream) -> None:
        self._parameters, self._ranks, self._stream = parameters, ranks, stream
        self._votes = torch.zeros(len(parameters) + 2, dtype=torch.int32, device=ranks.device)
        self._on_host = torch.zeros(len(self._votes), dtype=torch.int32, pin_memory=ranks.device.type == "cuda")
        self._counted: Event = None
        self.clear()

    def clear(self) -> None:
        self._used: set[int] = set()
        self._route = 0  # a hash of the units that were reduced, in order

    def count(self, unit_number: int, used: list[nn.Parameter]) -> None:
        self._used.update(map(id, used))
        self._route = hash((self._route, unit_number)) % 2**31

    def close(self) -> set[int]:
        """The ids of the parameters that any rank has used."""
        used, route = self._used, self._route
        self.clear()
        if self._ranks.everyone.size == 1:
            return used
        self._read()
        self._on_host.numpy()[:] = [route, -route, *(id(parameter) in used for parameter in self._parameters)]
        with self._stream.after(None):
            self._ranks.everyone.max(self._votes.copy_(self._on_host, non_blocking=True))
            self._on_host.copy_(self._votes, non_blocking=True)
            self._counted = self._stream.record()
        in_doubt = any(p.requires_grad and p.grad is None and id(p) not in used for p in self._parameters)
        if not in_doubt and self._counted is not None:
            return used
        return {id(parameter) for parameter, vote in zip(self._parameters, self._read().tolist(), strict=True) if vote}

    def _read(self) -> Tensor:
        if self._counted is not None:
            self._counted.synchronize()
        highest, lowest_negated = self._on_host[:2].tolist()
        if highest != -lowest_negated:
            raise BroadloomError(
                "The ranks ran different blocks of the sharded model, so their weights and gradients were mixed up. "
                "Skip the same layers on every rank, or leave the layers that differ out of shard(blocks=...)."
            )
        return self._on_host[2:]
