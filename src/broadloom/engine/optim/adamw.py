"""AdamW over a rank's shards, beside the next forward pass. The clipping and the choice to skip stay on the device."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from broadloom import ops
from broadloom.comm.streams import SideStream
from broadloom.config.schema import OptimizerConfig
from broadloom.engine.optim.offload import Moments, Offload
from broadloom.engine.state import State, UnitState


class AdamW:
    def __init__(self, state: State, config: OptimizerConfig, early_moments: Mapping[int, int]) -> None:
        device = state.world.device
        self._state, self._config, self._stream = state, config, SideStream(device)
        self.updates = torch.zeros((), device=device)  # steps so far, less the skipped ones
        self._offload = offload = Offload(state, early_moments) if config.offload else None
        self.moments = offload.moments if offload else {owner: _allocate(unit) for owner, unit in state.units.items()}
        self.shards = {owner: moments._asdict() for owner, moments in self.moments.items()}

    def step(self, lr: float, norm: Tensor, updated: Callable[[int], None]) -> None:
        """Start to clip by the global `norm`, update, and write the shadows. A norm that isn't finite changes nothing.

        `updated` is called on the update's stream, after each owner. The engine waits for each as it needs it.
        """
        step = self._step = self._begin(lr, norm)  # held, so that the compute stream doesn't reuse its memory
        if self._offload:
            self._offload.halve_masters()
        with self._stream.after(self._stream.record()):
            for owner, unit in self._state.units.items():
                if len(unit.gradient):
                    self._update(owner, unit, step)
                    updated(owner)
                    self._state.pending.weights_ready[owner] = self._stream.record()

    def wait(self) -> None:
        """Make the current stream wait for the whole update."""
        self._stream.join()
        if self._offload:
            self._offload.wait()
        self._state.pending.clear()

    def finish(self) -> None:
        """Wait, and leave `shards` as a checkpoint holds them. Anything but the engine needs this to read them."""
        self.wait()
        if self._offload:
            self._offload.restore_masters()

    def _begin(self, lr: float, norm: Tensor) -> ops.AdamWStep:
        config, finite = self._config, norm.isfinite()
        factor = (config.clip / (norm + 1e-6)).clamp(max=1.0) if config.clip else torch.ones_like(norm)
        self.updates += finite
        scale = torch.where(finite, factor, torch.nan)
        return ops.AdamWStep(lr, config.betas, config.eps, config.weight_decay, self.updates, scale)

    def _update(self, owner: int, unit: UnitState, step: ops.AdamWStep) -> None:
        layout = unit.layout.trained
        decayed = min(max(layout.decayed - layout.span(self._state.world.shards.rank).start, 0), layout.shard_size)
        if self._offload:
            self._offload.update(owner, decayed, step)
        else:
            master, exp_avg, exp_avg_sq = self.moments[owner]
            shadow = None if master is unit.shadow else unit.shadow
            ops.adamw(master, unit.gradient, exp_avg, exp_avg_sq, shadow, decayed, step)


def _allocate(unit: UnitState) -> Moments:
    master = unit.shadow if unit.shadow.dtype == torch.float32 else torch.zeros_like(unit.gradient)
    return Moments(master, torch.zeros_like(master), torch.zeros_like(master))
