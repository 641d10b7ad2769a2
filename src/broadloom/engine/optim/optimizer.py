"""The update of a rank's shards. The clipping and the choice to skip stay on the device.

AdamW only streams memory, so it runs on a side stream beside the next forward pass. Muon's matmuls would gain nothing
there, so they run first, in the memory that the activations have left.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from broadloom import ops
from broadloom.comm.streams import SideStream
from broadloom.config.schema import OptimizerConfig
from broadloom.engine.optim.muon import Muon
from broadloom.engine.optim.offload import Offload, check_host_memory
from broadloom.engine.optim.segments import Segment, allocate, rule_spans
from broadloom.engine.pinned import pinned_zeros
from broadloom.engine.state import State, Stretch
from broadloom.spec.optimizers import OptimizerSpec


class Optimizer:
    def __init__(self, state: State, config: OptimizerConfig, early_moments: Mapping[int, int]) -> None:
        world, spec = state.world, OptimizerSpec.of(config)
        self._state, self._config, self._stream = state, config, SideStream(world.device)
        self.updates = torch.zeros((), device=world.device)  # steps so far, less the skipped ones
        self._offload = Offload(state, early_moments) if config.offload and spec.is_uniform else None
        self.segments = self._offload.segments() if self._offload else self._allocate(spec)
        by_group, dtype = defaultdict(list), next(iter(state.units.values())).shadow.dtype
        for owner, unit in state.units.items():
            by_group[world.shards_of(unit.layout.trained)].append((unit.layout.trained, self.segments[owner]))
        self._muons = [Muon(buffers, spec, shards, world, dtype) for shards, buffers in by_group.items()]

    def step(self, lr: float, norm: Tensor, updated: Callable[[int], None]) -> None:
        """Start to clip by the global `norm`, update, and write the shadows. A norm that isn't finite changes nothing.

        `updated` is called on the update's stream, after each owner. The engine waits for each as it needs it.
        """
        step = self._step = self._begin(lr, norm)  # held, so that the compute stream doesn't reuse its memory
        if self._offload:
            self._offload.halve_masters()
        for muon in self._muons:
            muon.step(self._config.momentum, step)
        with self._stream.after(self._stream.record()):
            for owner, unit in self._state.units.items():
                if len(unit.gradient):
                    for segment in self.segments[owner]:
                        if not segment.rule.orthogonal:
                            self._adamw(owner, segment, step)
                    updated(owner)
                    self._state.pending.weights_ready[owner] = self._stream.record()

    def wait(self) -> None:
        """Make the current stream wait for the whole update."""
        self._stream.join()
        if self._offload:
            self._offload.wait()
        self._state.pending.clear()

    def finish(self) -> None:
        """Wait, and leave `stretches` as a checkpoint holds them. Anything but the engine needs this to read them."""
        self.wait()
        if self._offload:
            self._offload.restore_masters()

    def stretches(self) -> list[Stretch]:
        return [segment.stretch() for segments in self.segments.values() for segment in segments]

    def filling(self, moments: bool) -> Iterator[Stretch]:
        """Write to each stretch before asking for the next, and ask until there is none."""
        for segments in self.segments.values():
            for segment in segments:
                yield from segment.filling(moments)

    def _begin(self, lr: float, norm: Tensor) -> ops.AdamWStep:
        config, finite = self._config, norm.isfinite()
        factor = (config.clip / (norm + 1e-6)).clamp(max=1.0) if config.clip else torch.ones_like(norm)
        self.updates += finite
        scale = torch.where(finite, factor, torch.nan)
        return ops.AdamWStep(lr, config.betas, config.eps, config.weight_decay, self.updates, scale)

    def _adamw(self, owner: int, segment: Segment, step: ops.AdamWStep) -> None:
        (shadow, rest), (mean, square) = segment.master, segment.moments
        if self._offload:
            self._offload.update(owner, segment.decayed, step)
        elif segment.rule.compact or self._config.offload:
            ops.stored_adamw(segment.gradient, segment.master, mean, square, segment.decayed, step)
        else:
            master, cast = (shadow, None) if rest is None else (rest, shadow)
            ops.adamw(master, segment.gradient, mean.values, square.values, cast, segment.decayed, step)

    def _allocate(self, spec: OptimizerSpec) -> dict[int, list[Segment]]:
        units, world = self._state.units, self._state.world
        shards = {owner: world.span_of(unit.layout.trained) for owner, unit in units.items()}
        if self._config.offload:
            sizes = (
                len(span) * rule.state_bytes(unit.shadow.itemsize)
                for owner, unit in units.items()
                for rule, span in rule_spans(unit.layout.trained, spec, shards[owner])
            )
            check_host_memory(int(sum(sizes)))
        return {owner: allocate(unit, shards[owner], spec, self._zeros) for owner, unit in units.items()}

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        device = self._state.world.device
        if self._config.offload and device.type == "cuda":
            return pinned_zeros(-(-size * dtype.itemsize // 4), self).view(dtype)[:size]
        return torch.zeros(size, dtype=dtype, device=device)
