"""Rough time and memory in closed form, to choose which of many layouts are worth simulating."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from broadloom.config.schema import PipelineSchedule
from broadloom.plan.estimate.costs import crossing_seconds, owner_costs, unit_costs, update_costs
from broadloom.plan.estimate.hardware import Hardware
from broadloom.plan.estimate.memory import usable_bytes
from broadloom.plan.estimate.work import forward_flops
from broadloom.plan.job import Job
from broadloom.plan.layout.placement import cut_stages
from broadloom.spec.units import Unit

Order = PipelineSchedule | None  # None is no pipeline

_LOOPS = (1, 2, 3, 4, 5, 6, 8, 10, 16, 20)


class Scope(NamedTuple):
    """What a search may use."""

    orders: tuple[Order, ...]
    zeros: tuple[int, ...] = (1, 2, 3)


EVERYTHING = Scope((None, "breadth_first", "depth_first", "1f1b"))


class Variant(NamedTuple):
    zero: int
    schedule: Order
    loops: int  # stages on each rank
    breadth: int | None


class Candidate(NamedTuple):
    seconds: float
    job: Job  # has the grid and the micro-batch size
    variant: Variant


class _Cut(NamedTuple):
    """How evenly a model falls into stages. Loads are relative to the mean rank's."""

    busiest: float
    lockstep: float  # if, in each loop, every stage took as long as the longest
    blocks: int  # the most on a rank
    slots: float  # the share of a rank's blocks that have a slot at once under ZeRO


@lru_cache(maxsize=256)
def _cut(units: tuple[Unit, ...], sequence_length: int, ranks: int, loops: int) -> _Cut:
    work, layers = forward_flops(units, sequence_length), len(units) - 2
    stages = cut_stages(units, work, ranks, loops)
    loads = [ranks * sum(work[stage.start : stage.stop]) / sum(work) for stage in stages]
    sizes = [sum(1 <= unit <= layers for unit in stage) for stage in stages]
    blocks = max(sum(sizes[rank::ranks]) for rank in range(ranks))
    return _Cut(
        busiest=max(sum(loads[rank::ranks]) for rank in range(ranks)),
        lockstep=sum(max(loads[start : start + ranks]) for start in range(0, len(loads), ranks)),
        blocks=blocks,
        slots=min(1, 2 * (max(sizes) if ranks > 1 else 1) / blocks),
    )


class Formulas:
    """For the variants of one grid and micro-batch size. Figures are those of the mean pipeline rank."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        job, ranks = replace(job, recompute_activations=False), job.grid.pipeline
        self._job, self._ranks, self._count = job, ranks, -(-job.rows // job.micro_batch_size)
        layouts = list(itertools.chain(*job.layout_sets))
        weights = sum(layout.size / layout.trained.shards for layout in layouts) / ranks
        trained = sum(layout.trained.shard_size for layout in layouts) / ranks
        state = weights * job.element + trained * (
            4 if job.config.optimizer.offload else 4 + job.update_cost().state_bytes
        )
        self._state, self._usable = state, usable_bytes(job, hardware)
        sharded, block = job.grid.shards > 1, job.architecture.layers
        gathered = [layout for layout in layouts if layout.trained.shards > 1]
        self._slots = (
            sum(layout.size for layout in gathered) * job.element / ranks,
            sum(layout.trained.size for layout in gathered) * job.reduced_element / ranks,
        )
        self._head_slots = job.layouts[0].size * (job.element + job.reduced_element) * sharded
        self._kept = job.cost(block).kept
        self._least_kept = replace(job, recompute_activations=True).cost(block).kept
        self._input = job.stream_bytes

        units, owners = unit_costs(job, hardware), owner_costs(job, hardware)
        self._forward = sum(unit.forward.seconds for unit in units) / ranks
        self._again = sum(unit.recomputation.seconds for unit in units) / ranks
        self._backward = sum(unit.backward.seconds + unit.weight_gradient.seconds for unit in units) / ranks
        self._host = sum(unit.forward.host + unit.backward.host + unit.weight_gradient.host for unit in units) / ranks
        self._gather = sum(owner.gather.link + owner.gather_frozen.link for owner in owners) / ranks
        self._reduce = sum(owner.reduce.link for owner in owners) / ranks
        self._replicas = sum(owner.sum_replicas.link for owner in owners) / ranks
        self._beside_gather = sum(owner.gather.device + owner.gather_frozen.device for owner in owners) / ranks
        self._beside_reduce = sum(owner.reduce.device for owner in owners) / ranks
        update = update_costs(job, hardware, int(trained), len(units) // ranks).seconds
        self._update = max(update, crossing_seconds(job, hardware, int(trained)) - self._forward)

    def candidates(self, scope: Scope) -> Iterator[Candidate]:
        for variant in self._variants(scope):
            cut = _cut(self._job.units, self._job.config.data.sequence_length, self._ranks, variant.loops)
            if (again := self._recomputation(variant, cut)) is not None:
                yield Candidate(self._seconds(variant, cut, again), self._job, variant)

    def _variants(self, scope: Scope) -> Iterator[Variant]:
        breadths = [factor * self._ranks for factor in (1, 2, 4) if factor * self._ranks < self._count]
        loops = [loops for loops in _LOOPS if loops * self._ranks <= self._job.architecture.layers + 2]
        waves = {None: [None, *breadths[1:]], "breadth_first": [None, *breadths], "gpipe": [None, *breadths]}
        for order in (order for order in scope.orders if (order is None) == (self._ranks == 1)):
            own_loops = loops if order in ("breadth_first", "depth_first") else [1]
            for count, breadth in itertools.product(own_loops, waves.get(order, [None])):
                # With up to two stages a rank, every unit has its own slot whatever the ZeRO stage.
                zeros = scope.zeros if self._job.grid.shards > 1 and (order is None or count > 2) else scope.zeros[-1:]
                yield from (Variant(zero, order, count, breadth) for zero in zeros)

    def _wave(self, variant: Variant) -> int:
        """Micro-batches that pass through a stage together."""
        usual = {None: 1, "1f1b": 1, "depth_first": self._ranks}.get(variant.schedule, self._count)
        return min(self._count, variant.breadth or usual)

    def _recomputation(self, variant: Variant, cut: _Cut) -> float | None:
        """The share of the forward pass that runs again. None if nothing makes the variant fit."""
        (weights, gradients), ranks = self._slots, self._ranks
        slots = weights * (cut.slots if variant.zero == 3 else 1) + gradients * (cut.slots if variant.zero >= 2 else 1)
        fixed = (self._state + slots) * cut.blocks * ranks / self._job.architecture.layers + self._head_slots
        in_flight: dict[str, float] = {"1f1b": ranks, "depth_first": ranks + (ranks - 1) / variant.loops}
        if variant.schedule == "breadth_first":
            wave = self._wave(variant)
            in_flight["breadth_first"] = wave - max(0, wave - 2 * ranks + 1) / variant.loops
        blocks = cut.blocks * min(self._count, in_flight.get(variant.schedule or "", self._wave(variant)))
        allowed = (self._usable - fixed - self._kept) / blocks
        if allowed < self._input:
            return None
        plainly, cheaply = (
            max(0.0, (kept - allowed) / (kept - self._input)) for kept in (self._kept, self._least_kept)
        )
        return min(plainly, cheaply + 0.05)

    def _seconds(self, variant: Variant, cut: _Cut, again: float) -> float:
        ranks, wave, loops = self._ranks, self._wave(variant), variant.loops
        forward, backward, waves = self._forward, self._backward + again * self._again, -(-self._count // wave)
        # A wave that only just fills the loop has no slack to even out its stages.
        load = cut.busiest if wave >= 2 * ranks else (cut.busiest + cut.lockstep) / 2
        stage = load * max(forward + backward, self._host) / loops
        # Deferred weight gradients fill over half of the bubble. A wave too small to fill the loop adds to it.
        idle: float = (ranks - 1) + (loops - 1) * max(0, ranks - wave)
        idle *= waves if variant.schedule in ("breadth_first", "gpipe") else 1
        if self._job.parallel.defer_weight_gradients:
            idle *= 0.4 if min(self._count, variant.breadth or ranks) >= ranks else 0.67
        return stage * (self._count * loops + idle) + self._update + self._exposed(variant, cut, forward, backward)

    def _exposed(self, variant: Variant, cut: _Cut, forward: float, backward: float) -> float:
        """The waits for the weights' collectives, and what these cost the matmuls beside them."""
        wave = self._wave(variant)
        waves, cycles = -(-self._count // wave), cut.slots < 1
        regathers, rereduces = cycles and variant.zero == 3, cycles and variant.zero >= 2
        seconds = (waves if regathers else 1) * max(0.0, self._gather - wave * forward)
        if regathers and variant.schedule == "depth_first":
            seconds += waves * self._gather / 2  # the forward and the backward stage often want the same slots
        in_backward = self._gather * regathers + self._reduce
        seconds += (waves - 1) * rereduces * max(0, in_backward - wave * backward)
        # The last stage's reduces hide only behind its last micro-batch, and the very last one behind nothing.
        tail = (self._reduce + self._replicas - backward) / variant.loops if self._ranks > 1 else 0
        seconds += max(0, tail, in_backward + self._replicas - wave * backward)
        seconds += self._beside_gather * (2 * waves if regathers else 1)
        seconds += self._beside_reduce * (waves if rereduces else 1)
        return seconds + (self._gather + self._reduce + self._replicas) / cut.blocks
