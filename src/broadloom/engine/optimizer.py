"""AdamW over a rank's shards. The clip factor and the decision to skip a step stay on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom import ops
from broadloom.config.schema import OptimizerConfig
from broadloom.engine.offload import Offload, Update
from broadloom.engine.state import State, UnitState


class Moments(NamedTuple):
    """fp32 shards of one unit, named as in a checkpoint."""

    weight: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class AdamW:
    def __init__(self, state: State, config: OptimizerConfig) -> None:
        self._state, self._config = state, config
        self.updates = torch.zeros((), device=state.world.device)  # steps so far, less the skipped ones
        elements = sum(len(unit.gradient) for unit in state.units.values())
        self._offload = Offload(elements, state.world.device) if config.offload else None
        self.moments = {owner: self._allocate(unit) for owner, unit in state.units.items()}

    def step(self, lr: float, norm: Tensor, updated: Callable[[int], None] = lambda owner: None) -> None:
        """Clip by the global `norm`, update, and write the shadows. A norm that isn't finite changes nothing."""
        config, finite = self._config, norm.isfinite()
        factor = (config.clip / (norm + 1e-6)).clamp(max=1.0) if config.clip else torch.ones_like(norm)
        self.updates += finite
        scale = torch.where(finite, factor, torch.nan)
        step = ops.AdamWStep(lr, config.betas, config.eps, config.weight_decay, self.updates, scale)
        updates = {owner: self._update(owner, unit) for owner, unit in self._state.units.items() if len(unit.gradient)}
        if self._offload:
            for chunk in self._offload.stream(list(updates.values())):
                _apply(chunk, step)
            return
        for owner, update in updates.items():
            _apply(update, step)
            updated(owner)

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
