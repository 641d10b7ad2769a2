"""The memory of a sharded model.

Parameters lie end to end in flat buffers, of which a rank keeps one contiguous shard. Whole weights and whole gradients
live in slots, which are allocated once, and in which the blocks take turns.
"""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types

from broadloom.comm.group import Group
from broadloom.comm.streams import Event
from broadloom.spec.parameters import ALIGNMENT, round_up

if TYPE_CHECKING:
    from broadloom.dropin.units import Unit


class Shard(nn.Parameter):
    """A parameter whose `.data` shares its version counter, so that a write through it is noticed."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


# Optimizers and clipping choose their fast kernels by a tensor's exact type.
for _types in (optimizer_foreach_types, foreach_types):
    _types.append(Shard)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Entry:
    """A parameter's place in a flat buffer."""

    name: str
    parameter: nn.Parameter  # the user's own object, which holds only this rank's elements once it is adopted
    shape: torch.Size
    offset: int
    own: range  # those elements, counted within the parameter
    own_offset: int  # where they start in the shard

    def in_whole(self, whole: Tensor) -> Tensor:
        return whole[self.offset : self.offset + self.shape.numel()].view(self.shape)

    def in_shard(self, shard: Tensor) -> Tensor:
        """Trailing axes of length one keep `ndim`, by which users decide on weight decay."""
        return shard[self.own_offset : self.own_offset + len(self.own)].view(self.shard_shape)

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)[self.own.start : self.own.stop].view(self.shard_shape)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        return len(self.own), *(1 for _ in self.shape[1:])


class FlatBuffer:
    """The parameters of a unit that agree in dtype and in whether they are trained."""

    def __init__(self, named: dict[str, nn.Parameter], dtype: torch.dtype, group: Group, device: torch.device) -> None:
        sample = next(iter(named.values()))
        offsets = [0]
        for parameter in named.values():
            offsets.append(round_up(offsets[-1] + parameter.numel(), ALIGNMENT))
        self.size = round_up(offsets[-1], group.size * ALIGNMENT)
        self.shard_size = self.size // group.size
        self.dtype = dtype  # in which the model computes
        self.trained = sample.requires_grad
        self.entries = [
            self._place(name, parameter, offset, group.rank)
            for (name, parameter), offset in zip(named.items(), offsets, strict=False)
        ]
        kept = torch.promote_types(sample.dtype, torch.float32) if self.trained else sample.dtype
        self.master = torch.zeros(self.shard_size, dtype=kept, device=device)
        self.shadow = self.master if dtype == kept else torch.zeros_like(self.master, dtype=dtype)

    def adopt(self, entry: Entry, whole: Tensor | None) -> None:
        """Keep this rank's elements of `whole`, and turn the parameter into a view of them."""
        shard, parameter = entry.in_shard(self.master), entry.parameter
        if whole is not None:
            shard.copy_(entry.own_part(whole.detach()))
        parameter.grad = None
        if parameter.is_meta:
            real = nn.Parameter(shard, parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)
        else:
            parameter.data = shard
        parameter.__class__ = Shard

    def _place(self, name: str, parameter: nn.Parameter, offset: int, rank: int) -> Entry:
        own = elements_of(rank, self.shard_size, offset, parameter.numel())
        own_offset = offset + own.start - rank * self.shard_size if own else 0
        return Entry(name, parameter, parameter.shape, offset, own, own_offset)


def elements_of(rank: int, shard_size: int, offset: int, size: int) -> range:
    """The elements that a rank holds of a parameter of `size` elements, which lies at `offset` in a flat buffer."""
    return range(size)[max(rank * shard_size - offset, 0) : max((rank + 1) * shard_size - offset, 0)]


@dataclass(eq=False)
class Slot:
    memory: Tensor  # bytes
    holder: "Unit | None" = None
    idle: Event = None  # where the side stream's last collective on it ends


@dataclass(frozen=True)
class Allocation:
    """A unit's place in a slot. It never moves, so what autograd saved in the forward pass is found there again."""

    slot: Slot
    buffers: list[Tensor]  # each with a version counter of its own


def in_turns(blocks: list["Unit"], slots: int) -> list[list["Unit"]]:
    """The blocks of each of so many slots."""
    return [blocks[turn::slots] for turn in range(min(slots, len(blocks)))]


def allocate_slots(
    needs: dict["Unit", list[tuple[int, torch.dtype]]], sharers: list[list["Unit"]], device: torch.device
) -> dict["Unit", Allocation]:
    """Give each unit the buffers that it needs. Each list of `sharers` has one slot, and so has every other unit."""
    sharing = set(itertools.chain(*sharers))
    allocations = {}
    for units in [*sharers, *([unit] for unit in needs if unit not in sharing)]:
        sizes = {unit: [size * dtype.itemsize for size, dtype in needs[unit]] for unit in units}
        slot = Slot(torch.zeros(max(map(sum, sizes.values())), dtype=torch.uint8, device=device))
        for unit in units:
            parts = slot.memory[: sum(sizes[unit])].split(sizes[unit])
            typed = [part.view(dtype).data for part, (_, dtype) in zip(parts, needs[unit], strict=True)]
            allocations[unit] = Allocation(slot, typed)
    return allocations
