"""Collect whole gradients in their slots, average them over the ranks, and add them to the shards."""

import logging

import torch
from torch import Tensor, nn

from broadloom.comm.streams import Event, SideStream
from broadloom.dropin.buffers import FlatBuffer, allocate_slots, in_turns
from broadloom.dropin.ranks import Ranks
from broadloom.dropin.units import Unit
from broadloom.errors import BroadloomError
from broadloom.ops.weight import Weight

logger = logging.getLogger(__name__)

_SAME_FACTOR = 1.0001  # the ratio of two factors that differ only by rounding


class GradientShard:
    """This rank's share of a flat buffer's gradient. The parameters' `.grad` are views of it, or None."""

    def __init__(self, flat: FlatBuffer) -> None:
        self.entries = flat.entries
        self.data = torch.zeros_like(flat.master)
        self.views = [entry.in_shard(self.data) for entry in flat.entries]
        self.fresh = True  # holds leftovers, so the next reduction overwrites it
        self._written: int | None = None  # the version that this pass's last reduction left

    def begin(self) -> None:
        cleared = [
            view for entry, view in zip(self.entries, self.views, strict=True) if entry.parameter.grad is not view
        ]
        self._written = None
        self.fresh = len(cleared) == len(self.views)
        if cleared and not self.fresh:
            torch._foreach_zero_(cleared)

    def add(self, summed: Tensor, scale: Tensor) -> None:
        if self.fresh:
            torch.mul(summed, scale, out=self.data)
        else:
            self.data.addcmul_(summed, scale)
        self.fresh, self._written = False, self.data._version

    def abandon(self) -> None:
        """A pass that raises leaves reductions under way, which may land after the user has zeroed the gradients."""
        if self._written not in (None, self.data._version):
            self.data.zero_()

    def publish(self, used: set[int]) -> None:
        for entry, view in zip(self.entries, self.views, strict=True):
            parameter = entry.parameter
            if id(parameter) in used and parameter.grad is not view:
                # A gradient that is there already came from the user, or from a penalty on the shard itself.
                parameter.grad = view if parameter.grad is None else view.add_(parameter.grad)


class UsedParameters:
    """After a backward pass the ranks agree on which parameters were used, and check that they ran the same blocks.

    A rank that used every parameter knows the answer, so its host reads the check only a pass later.
    """

    def __init__(self, parameters: list[nn.Parameter], ranks: Ranks, stream: SideStream) -> None:
        self._parameters, self._ranks, self._stream = parameters, ranks, stream
        self._flags = torch.zeros(len(parameters) + 2, dtype=torch.int32, device=ranks.device)
        self._on_host = torch.zeros(len(self._flags), dtype=torch.int32, pin_memory=ranks.device.type == "cuda")
        self._reduced: Event = None
        self.clear()

    def clear(self) -> None:
        self._used: set[int] = set()
        self._order = 0  # a hash of the units that were reduced, in order

    def add(self, unit_number: int, used: list[nn.Parameter]) -> None:
        self._used.update(map(id, used))
        self._order = hash((self._order, unit_number)) % 2**31

    def agree(self) -> set[int]:
        """The ids of the parameters that any rank has used."""
        used, order = self._used, self._order
        self.clear()
        if self._ranks.everyone.size == 1:
            return used
        self._read()
        self._on_host.numpy()[:] = [order, -order, *(id(parameter) in used for parameter in self._parameters)]
        with self._stream.after(None):
            self._ranks.everyone.max(self._flags.copy_(self._on_host, non_blocking=True))
            self._on_host.copy_(self._flags, non_blocking=True)
            self._reduced = self._stream.record()
        in_doubt = any(p.requires_grad and p.grad is None and id(p) not in used for p in self._parameters)
        if not in_doubt and self._reduced is not None:
            return used
        return {id(parameter) for parameter, flag in zip(self._parameters, self._read().tolist(), strict=True) if flag}

    def _read(self) -> Tensor:
        if self._reduced is not None:
            self._reduced.synchronize()
        highest, lowest_negated = self._on_host[:2].tolist()
        if highest != -lowest_negated:
            raise BroadloomError(
                "The ranks ran different blocks of the sharded model, so their weights and gradients were mixed up. "
                "Skip the same layers on every rank, or leave the layers that differ out of shard(blocks=...)."
            )
        return self._on_host[2:]


def _sharers(units: list[Unit], slots: int) -> list[list[Unit]]:
    """A head's gradient leaves before the blocks' come, and an embedding's comes after them, so they need no slot.

    But a tied head, or any further linear layer outside the blocks, may write at any time.
    """
    turns = in_turns([unit for unit in units if unit.trained and unit.block is not None], slots)
    outer = [unit for unit in units if unit.trained and unit.block is None]
    if len(turns) > 1 and not units[0].linears and sum(len(unit.linears) for unit in outer) <= 1:
        turns[sum(map(len, turns)) % len(turns)] += outer  # the slot that the last block doesn't have
    elif outer:
        turns.append(outer)
    return turns


class Reducer:
    """A slot belongs to the compute stream from `claim` until `reduce`, and then to the side stream."""

    def __init__(self, units: list[Unit], ranks: Ranks, shared_slots: int | None, dtype: torch.dtype) -> None:
        def crossing(flat: FlatBuffer) -> torch.dtype:
            return dtype if flat.master.dtype == torch.float32 else flat.master.dtype

        needs = {unit: [(flat.size, crossing(flat)) for flat in unit.trained] for unit in units if unit.trained}
        self.allocations = allocate_slots(needs, _sharers(units, shared_slots) if shared_slots else [], ranks.device)
        self.stream = SideStream(ranks.device)
        self.shards = {flat: GradientShard(flat) for unit in needs for flat in unit.trained}
        self._ranks = ranks
        self._numbers = {unit: number for number, unit in enumerate(needs)}
        self._sums = {unit: self._sums_of(unit) for unit in needs}
        self._used = UsedParameters(
            [entry.parameter for flat in self.shards for entry in flat.entries], ranks, self.stream
        )
        largest = max((flat.shard_size * crossing(flat).itemsize for flat in self.shards), default=0)
        self._staging = torch.empty(largest, dtype=torch.uint8, device=ranks.device)
        # One axis makes its dtype count, so that a bf16 sum is scaled in the shard's precision.
        self._scales = {
            shard.data.dtype: shard.data.new_full((1,), 1 / ranks.everyone.size) for shard in self.shards.values()
        }
        self._warned = ranks.shards.size == 1 or ranks.everyone.rank > 0
        self.strict = False  # refuse gradients that the ranks have scaled by different factors
        self.note_gradients()

    def begin(self) -> None:
        for shard in self.shards.values():
            shard.begin()

    def claim(self, unit: Unit) -> list[Weight]:
        """The places in which the unit's gradients add up, one for each trained entry."""
        slot = self.allocations[unit].slot
        if slot.holder is not unit:
            if slot.holder is not None:
                self.reduce(slot.holder)
            self.stream.wait(slot.idle)
            slot.holder = unit
            for place in self._sums[unit]:
                place.fresh = True
        return self._sums[unit]

    def reduce(self, unit: Unit) -> None:
        """Send off what the unit's slot holds. A unit that gets more gradients later is simply reduced again."""
        allocation = self.allocations[unit]
        entries = [entry for flat in unit.trained for entry in flat.entries]
        places = self._sums[unit]
        used = [entry.parameter for entry, place in zip(entries, places, strict=True) if not place.fresh]
        self._used.add(self._numbers[unit], used)
        for place in places:
            place.running_sum()
        with self.stream.after(self.stream.record()):
            for flat, whole in zip(unit.trained, allocation.buffers, strict=True):
                summed = self._staging[: flat.shard_size * whole.itemsize].view(whole.dtype)
                self._ranks.shards.reduce_scatter(summed, whole)
                allocation.slot.idle = self.stream.record()
                self._ranks.replicas.sum(summed)
                self.shards[flat].add(summed, self._scales[flat.master.dtype])
        allocation.slot.holder = None

    def finish(self) -> None:
        """Reduce what is left, and give a `.grad` to each parameter that any rank has used."""
        for unit, allocation in self.allocations.items():
            if allocation.slot.holder is unit:
                self.reduce(unit)
        used = self._used.agree()
        self.stream.join()
        for shard in self.shards.values():
            shard.publish(used)
        self.note_gradients()

    def note_gradients(self) -> None:
        self._versions: list[int] | None = [shard.data._version for shard in self.shards.values()]
        self._norms = self._local_norms() if self.strict and self._ranks.shards.size > 1 else None

    def expect_scaling(self) -> None:
        """The norm over all ranks was taken, and the gradients may now be clipped by it."""
        self._versions = None

    def check_before_step(self) -> None:
        if any(allocation.slot.holder is not None for allocation in self.allocations.values()):
            raise BroadloomError("Gradients from no_sync() aren't reduced yet. Run a step's last backward outside it.")
        if self._versions in (None, [shard.data._version for shard in self.shards.values()]):
            return
        if self._norms is not None and self._scaled_differently(self._norms):
            raise BroadloomError(
                "The ranks scaled their gradients by different factors, as happens when each takes the norm of its own "
                "shards. Clip with torch.nn.utils.clip_grad_norm_ or broadloom.clip_grad_norm_."
            )
        if not self._warned:
            self._warned = True
            logger.warning(
                "The sharded gradients were changed before the step. Scaling them is fine. But a norm of them, or a "
                "GradScaler, sees one rank's shard only: clip with broadloom.clip_grad_norm_."
            )

    def _local_norms(self) -> Tensor:
        """One for each parameter. Those that have no gradient count as zeros."""
        zero = torch.zeros(1, device=self._ranks.device)
        gradients = (entry.parameter.grad for flat in self.shards for entry in flat.entries)
        tensors = [gradient if gradient is not None and gradient.numel() else zero for gradient in gradients]
        return torch.stack(torch._foreach_norm([zero, *tensors])).float()

    def _scaled_differently(self, before: Tensor) -> bool:
        """Whether each rank scaled all its gradients alike, but not as the others did."""
        factors = (self._local_norms() / before).nan_to_num(0)
        highest = factors.max()
        lowest = factors.where(factors > 0, highest).min()
        extremes = torch.stack([(highest / lowest).nan_to_num(1), highest, -lowest.where(lowest > 0, torch.inf)])
        spread, most, least_negated = self._ranks.shards.max(extremes).tolist()
        return spread < _SAME_FACTOR and most > -least_negated * _SAME_FACTOR

    def abandon(self) -> None:
        """Forget a backward pass that raised."""
        self.stream.join()
        self._used.clear()
        for shard in self.shards.values():
            shard.abandon()
        for allocation in self.allocations.values():
            allocation.slot.holder = None

    def _sums_of(self, unit: Unit) -> list[Weight]:
        pairs = zip(unit.trained, self.allocations[unit].buffers, strict=True)
        return [Weight(entry.parameter, entry.in_whole(whole)) for flat, whole in pairs for entry in flat.entries]
