"""The ranks of a job as a grid: pipeline, data, context, tensor, with the last varying fastest."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Grid:
    pipeline: int = 1
    data: int = 1
    context: int = 1
    tensor: int = 1
    shards: int = 1  # data and context ranks hold the same weights; they shard them in groups of this many
    expert: int = 1  # neighbours in a shard group, which hold different experts

    @property
    def ranks(self) -> int:
        return self.pipeline * self.data * self.context * self.tensor

    @property
    def replicas(self) -> int:
        return self.data * self.context // self.shards

    def coordinates(self, rank: int) -> tuple[int, int, int, int]:
        """A rank's pipeline, data, context and tensor index."""
        rest, tensor = divmod(rank, self.tensor)
        rest, context = divmod(rest, self.context)
        return (*divmod(rest, self.data), context, tensor)

    def pipeline_groups(self) -> list[list[int]]:
        return _along(self._ranks(self.pipeline, -1), 0)

    def context_groups(self) -> list[list[int]]:
        return _along(self._ranks(-1, self.context, self.tensor), 1)

    def tensor_groups(self, size: int | None = None) -> list[list[int]]:
        """The tensor groups, or runs of `size` neighbours inside them."""
        return _along(self._ranks(-1, size or self.tensor), 1)

    def shard_groups(self) -> list[list[int]]:
        return _along(self._ranks(-1, self.shards, self.tensor), 1)

    def expert_groups(self) -> list[list[int]]:
        return _along(self._ranks(-1, self.expert, self.tensor), 1)

    def expert_shard_groups(self) -> list[list[int]]:
        """The ranks of a shard group that hold the same experts."""
        return _along(self._ranks(-1, self.shards // self.expert, self.expert * self.tensor), 1)

    def replica_groups(self) -> list[list[int]]:
        return _along(self._ranks(self.pipeline, self.replicas, -1), 1)

    def _ranks(self, *shape: int) -> NDArray[np.int64]:
        return np.arange(self.ranks).reshape(shape)


def _along(ranks: NDArray[np.int64], axis: int) -> list[list[int]]:
    return np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).tolist()
