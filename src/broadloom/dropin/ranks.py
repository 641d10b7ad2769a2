"""The device and the groups of ranks that a model is sharded over."""

import atexit
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from broadloom.comm.group import ALONE, Group
from broadloom.errors import BroadloomError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    everyone: Group = ALONE
    shards: Group = ALONE  # together they hold one copy of the model
    replicas: Group = ALONE  # they hold the same shard

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with rank 0's."""
        if self.everyone.size > 1 and tensor.numel():
            dist.broadcast(tensor.detach().view(-1).view(torch.uint8), group_src=0, group=self.everyone.handle)
        return tensor


def join_ranks(device: torch.device, group: dist.ProcessGroup | None, shard_ranks: int | None) -> Ranks:
    """Use `group`, else the default process group, which is started here if torchrun has described one."""
    if device.type == "cuda":
        device = _select_gpu(device)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE") or 1) > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    handle = group or dist.group.WORLD
    everyone = ALONE if handle is None else Group.of(handle)
    if everyone.size > 1 and device.type == "cpu" and dist.get_backend(handle) == "nccl":
        raise BroadloomError(
            "The model is on the CPU, and the ranks are joined by NCCL. Pass device='cuda' to shard()."
        )
    if shard_ranks is None or shard_ranks == everyone.size:
        return Ranks(device, everyone, everyone)
    if shard_ranks < 1 or everyone.size % shard_ranks:
        raise BroadloomError(f"shard_ranks={shard_ranks} must divide the number of ranks, which is {everyone.size}.")
    assert handle is not None
    grid = torch.tensor(dist.get_process_group_ranks(handle)).view(-1, shard_ranks)
    return Ranks(device, everyone, _own_row(grid), _own_row(grid.T))


def _select_gpu(device: torch.device) -> torch.device:
    if device.index is not None:
        torch.cuda.set_device(device)
    elif "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _own_row(grid: Tensor) -> Group:
    rows = grid.tolist()
    if len(rows[0]) == 1:
        return ALONE
    if grid.numel() == dist.get_world_size():
        return Group.of(dist.new_subgroups_by_enumeration(rows)[0])
    (row,) = (row for row in rows if dist.get_rank() in row)
    return Group.of(dist.new_group(row, use_local_synchronization=True))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
