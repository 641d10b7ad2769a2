"""AdamW over a rank's shards, beside the next forward pass. The clipping and the choice to skip stay on the device."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom import ops
from broadloom.comm.streams import Lane
from broadloom.config.schema import OptimizerConfig
from broadloom.engine.offload import Offload, Update
from broadloom.engine.state import State, UnitState


class Moments(NamedTuple):
    """fp32 shards of one unit, named as in a checkpoint."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class AdamW:
    def __init__(self, state: State, config: OptimizerConfig, early_masters: Mapping[int, int]) -> None:
        device = state.world.device
        self._state, self._config, self._lane = state, config, Lane(device)
        self.updates = torch.zeros((), device=device)  # steps so far, less the skipped ones
        elements = sum(len(unit.gradient) for unit in state.units.values())
        self._offload = offload = Offload(elements, device, state.handover, early_masters) if config.offload else None
        self.moments = moments = {owner: self._allocate(unit) for owner, unit in state.units.items()}
        if offload:
            state.handover.after_last_gradient = lambda owner: offload.fetch_early(owner, moments[owner].weight)
            state.handover.queue_update = self._queue
        self._unqueued: deque[tuple[int, Callable[[], None]]] = deque()
        self._follows_compute = True

    def step(self, lr: float, norm: Tensor, updated: Callable[[int], None]) -> None:
        """Start to clip by the global `norm`, update, and write the shadows. A norm that isn't finite changes nothing.

        `updated` is called on the update's stream, after each owner. The engine waits for each as it needs it.
        """
        step = self._step = self._begin(lr, norm)  # held, so that the compute stream doesn't reuse its memory
        owners = [owner for owner, unit in self._state.units.items() if len(unit.gradient)]
        self._unqueued.extend((owner, partial(self._update_owner, owner, step, updated)) for owner in owners)
        self._follows_compute = False
        # Offloaded state is queued as the next pass nears it. Its copies would keep that pass's tokens off the bus.
        if not self._offload:
            self._queue(None)

    def finish(self) -> None:
        """Make the current stream wait for the whole update. Anything but the engine needs this to read the state."""
        self._queue(None)
        self._lane.join()
        self._state.handover.clear()

    def _queue(self, last: int | None) -> None:
        while self._unqueued and (last is None or self._unqueued[0][0] <= last):
            with self._lane.after(None if self._follows_compute else self._lane.mark()):
                self._follows_compute = True
                self._unqueued.popleft()[1]()
                if self._offload and not self._unqueued:
                    self._offload.end_step()

    def _update_owner(self, owner: int, step: ops.AdamWStep, updated: Callable[[int], None]) -> None:
        update, apply = self._update(owner, self._state.units[owner]), partial(_apply, step=step)
        if self._offload:
            self._offload.update(owner, update, apply)
        else:
            apply(update)
        updated(owner)
        self._state.handover.weights_ready[owner] = self._lane.mark()

    def _begin(self, lr: float, norm: Tensor) -> ops.AdamWStep:
        config, finite = self._config, norm.isfinite()
        factor = (config.clip / (norm + 1e-6)).clamp(max=1.0) if config.clip else torch.ones_like(norm)
        self.updates += finite
        scale = torch.where(finite, factor, torch.nan)
        return ops.AdamWStep(lr, config.betas, config.eps, config.weight_decay, self.updates, scale)

    def _update(self, owner: int, unit: UnitState) -> Update:
        layout = unit.layout.trained
        decayed = min(max(layout.decayed - layout.span(self._state.world.shards.rank).start, 0), layout.shard_size)
        return Update(*self.moments[owner], unit.gradient, unit.shadow, decayed)

    def _allocate(self, unit: UnitState) -> Moments:
        if self._offload:
            return Moments(*(self._offload.take(len(unit.gradient)) for _ in Moments._fields))
        master = unit.shadow if unit.shadow.dtype == torch.float32 else torch.zeros_like(unit.gradient)
        return Moments(master, torch.zeros_like(master), torch.zeros_like(master))


def _apply(update: Update, step: ops.AdamWStep) -> None:
    master, exp_avg, exp_avg_sq, gradient, shadow, decayed = update
    ops.adamw(master, gradient, exp_avg, exp_avg_sq, None if shadow is master else shadow, decayed, step)
