"""A set of ranks and its collectives. One rank alone is a group too, and needs no process group."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_LARGE_MESSAGE = 2**22  # elements


@dataclass(frozen=True)
class Group:
    """Each collective is ordered on the current stream. On a GPU the host doesn't wait for it."""

    handle: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, handle: dist.ProcessGroup) -> "Group":
        return cls(handle, dist.get_rank(handle), dist.get_world_size(handle))

    def all_gather(self, whole: Tensor, part: Tensor) -> Tensor:
        if self.size == 1:
            return whole.copy_(part.view_as(whole))
        _all_gather(whole.view(-1), part.view(-1), group=self.handle)
        return whole

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Tensor:
        """Sum `whole` over the ranks, and leave each its own part."""
        if self.size == 1:
            return part.copy_(whole.view_as(part))
        _reduce_scatter(part.view(-1), whole.view(-1), group=self.handle)
        return part

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.handle)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """Take the largest over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.handle)
        return tensor

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Send `parts[r]` to rank r. Entry r of the result came from rank r."""
        if self.size == 1:
            return parts
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self.handle)
        return received

    def exchange(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An `all_to_all` of parts that lie end to end, and have these lengths."""
        if self.size == 1:
            return flat
        result = flat.new_empty(sum(received), *flat.shape[1:])
        dist.all_to_all_single(result, flat, received, sent, group=self.handle)
        return result

    def start_exchange(self, result: Tensor, flat: Tensor, sent: list[int], received: list[int]) -> dist.Work:
        """An `exchange` beside the current stream. Both tensors may have spare rows at their end."""
        result, flat = result[: sum(received)], flat[: sum(sent)]
        return dist.all_to_all_single(result, flat, received, sent, group=self.handle, async_op=True)

    def allocate_buffers(self, device: torch.device) -> None:
        """Make NCCL take its memory now. It waits for an algorithm's first use, when torch may have it all."""
        if self.size > 1 and dist.get_backend(self.handle) == "nccl":
            for elements in (1, _LARGE_MESSAGE // self.size):  # it picks the algorithm by the size
                whole = torch.zeros(self.size, elements, device=device)
                self.sum(self.all_gather(whole, self.reduce_scatter(torch.empty_like(whole[0]), whole)))


ALONE = Group()
