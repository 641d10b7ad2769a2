"""Notice when the master weights may have changed, and when the user has done something that shards can't follow."""

import torch
from torch import Tensor, nn

from broadloom.dropin.buffers import Entry, FlatBuffer
from broadloom.dropin.ranks import Ranks
from broadloom.dropin.units import Unit
from broadloom.errors import BroadloomError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**24


class ChangeTracker:
    """Fused optimizers bump no version counter, so steps are counted too."""

    def __init__(self, model: nn.Module, flats: list[FlatBuffer]) -> None:
        self._model = model
        self._frozen = [entry for flat in flats if not flat.trained for entry in flat.entries]
        self._addresses = [(entry, entry.parameter.data_ptr()) for flat in flats for entry in flat.entries]
        self._updates = 0
        self._has_optimizer = False
        self._seen: object = None

    def note_step(self, own: bool) -> None:
        """Another model's step counts as well: this one may be its moving average."""
        self._updates += 1
        self._has_optimizer |= own

    def note_backward(self, last_of_step: bool) -> None:
        """A loop without an optimizer may update the weights by hand after any backward pass."""
        if last_of_step and not self._has_optimizer:
            self._updates += 1

    def since_last_time(self) -> bool:
        self._check()
        before, self._seen = self._seen, (self._updates, self._model.training, self.versions())
        return before != self._seen

    def versions(self) -> list[int]:
        return [entry.parameter._version for entry, _ in self._addresses]

    def _check(self) -> None:
        for entry, address in self._addresses:
            if entry.parameter.data_ptr() != address:
                raise BroadloomError(
                    f"{entry.name} was given new memory after shard(), as .to() and `.data = ...` do. "
                    "Pass device and dtype to shard(), and change weights in place."
                )
            if entry.parameter._backward_hooks or entry.parameter._post_accumulate_grad_hooks:
                raise BroadloomError(
                    f"{entry.name} has a gradient hook, but a shard's gradient doesn't pass through autograd. "
                    "Remove the hook, and use `.grad` after the backward pass."
                )
        for entry in self._frozen:
            if entry.parameter.requires_grad:
                raise BroadloomError(
                    f"{entry.name} was frozen when the model was sharded, so it has no room for a gradient. "
                    "Shard it unfrozen: then it can be frozen and unfrozen at any time."
                )


class WriteBack:
    """Carries writes to the whole weights that `whole_weights()` hands out into the shards."""

    def __init__(self, changes: ChangeTracker, ranks: Ranks) -> None:
        self._changes, self._ranks = changes, ranks
        self._versions = changes.versions()
        self._weights: list[tuple[Entry, Tensor, Tensor]] = []  # each whole, and this rank's part as it was at first

    def watch(self, unit: Unit, weights: list[Tensor]) -> None:
        for entry, whole in zip(unit.entries, weights, strict=True):
            self._weights.append((entry, whole, entry.own_part(whole.detach()).clone()))

    def check_before_forward(self) -> None:
        if self._versions != self._changes.versions():
            raise BroadloomError(
                "The shards were changed inside whole_weights(), where the model would still run on the old weights. "
                "Leave the context first, or change the weights by name, as in model.head.weight.zero_()."
            )

    @torch.no_grad()
    def commit(self) -> bool:
        """Whether anything was written. Other elements keep their master weights' full precision."""
        if not self._weights:
            return False
        for entry, whole, _ in self._weights:
            if whole.shape != entry.shape:
                raise replaced(entry)
        changed = [entry.own_part(whole) != before for entry, whole, before in self._weights]
        sums = torch.stack([_checksum(whole) for _, whole, _ in self._weights])
        written = torch.stack([elements.any() for elements in changed]).long()
        highest, lowest_negated, anywhere = self._ranks.everyone.max(torch.stack([sums, -sums, written])).tolist()
        for (entry, _, _), high, low in zip(self._weights, highest, lowest_negated, strict=True):
            if high != -low:
                raise BroadloomError(
                    f"The ranks wrote different values to {entry.name} inside whole_weights(), so no write was kept. "
                    "Make the same change on every rank, from the same seed."
                )
        for (entry, whole, _), elements, wrote in zip(self._weights, changed, anywhere, strict=True):
            if wrote:
                entry.parameter.copy_(torch.where(elements, entry.own_part(whole), entry.parameter))
        return any(anywhere)


def replaced(entry: Entry) -> BroadloomError:
    return BroadloomError(
        f"{entry.name} can't be replaced by another tensor after shard(). Copy the new values into it, "
        "with load_state_dict (without assign=True) or inside broadloom.whole_weights(model)."
    )


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of integers widens its input first, so it goes in chunks."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS[min(tensor.itemsize, 8)])
    return torch.stack([chunk.sum() for chunk in bits.split(_CHUNK)]).sum()
