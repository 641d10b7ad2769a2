"""Notice when the master weights may have changed, and when the user has done something that shards can't follow."""

from torch import nn

from broadloom.dropin.buffers import FlatBuffer
from broadloom.errors import BroadloomError


class ChangeTracker:
    """Fused optimizers and writes through `.data` bump no version counter, so steps are counted too."""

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
        versions = [entry.parameter._version for entry, _ in self._addresses]
        before, self._seen = self._seen, (self._updates, self._model.training, versions)
        return before != self._seen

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
