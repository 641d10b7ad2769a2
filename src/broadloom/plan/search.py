"""Find the fastest layouts that fit. Formulas rank tens of thousands of them, and the simulator times the best."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from broadloom.config.schema import PipelineSchedule
from broadloom.errors import ConfigError
from broadloom.plan.choice import least_recomputation, micro_batch_sizes
from broadloom.plan.costs import owner_costs, unit_costs, update_costs
from broadloom.plan.feasibility import make_grid, possible_splits
from broadloom.plan.grid import Grid
from broadloom.plan.hardware import Hardware
from broadloom.plan.job import Job
from broadloom.plan.memory import block_bytes, peak_memory, usable_bytes
from broadloom.plan.timing import time_step

Order = PipelineSchedule | None  # None is no pipeline

_LOOPS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20)
_NODES_IN_A_SHARD_GROUP = (1, 4, 16)
# Context ranks only reach beyond a node where each still has this many tokens of a row.
_LONG_STRETCH = 4096
# The effort on layouts after the first of each split, in simulated unit passes. It's a count, so that results repeat.
_EFFORT, _EFFORT_OF_A_FIT = 60_000, 500


class Found(NamedTuple):
    job: Job
    seconds: float


class _Variant(NamedTuple):
    zero: int
    schedule: Order
    loops: int
    breadth: int | None


class _Candidate(NamedTuple):
    seconds: float
    job: Job  # with the grid and the micro-batch size
    variant: _Variant


def search(
    job: Job,
    hardware: Hardware,
    count: int = 8,
    orders: Collection[Order] = (None, "breadth_first", "depth_first", "1f1b"),
) -> list[Found]:
    """The best settings for each of the `count` best splits into tensor, context and pipeline ranks, fastest first."""
    candidates = sorted(
        (
            candidate
            for sized in _sized_jobs(job, hardware)
            for candidate in _Formulas(sized, hardware).candidates(orders)
        ),
        key=lambda candidate: candidate.seconds,
    )
    best: dict[tuple[int, int, int], Found] = {}
    effort = 0
    for candidate in candidates:
        grid = candidate.job.grid
        rival = best.get(split := (grid.tensor, grid.context, grid.pipeline))
        if len(best) >= count and effort > _EFFORT:
            break
        if (effort > _EFFORT or candidate.seconds >= rival.seconds) if rival else len(best) >= count:
            continue
        effort += _EFFORT_OF_A_FIT
        if fitted := _fit(candidate, hardware):
            found = Found(fitted, time_step(fitted, hardware).seconds)
            best[split] = min(rival or found, found, key=_merit)
            effort += len(job.model.units) * min(len(fitted.micro_batches), 5 * fitted.breadth) if rival else 0
    return sorted(best.values(), key=_merit)


def _merit(found: Found) -> tuple[float, int]:
    return round(math.log(found.seconds), 3), peak_memory(found.job)


def _sized_jobs(job: Job, hardware: Hardware) -> Iterator[Job]:
    ranks, length = job.grid.ranks, job.config.data.sequence_length
    for split in possible_splits(job.architecture, ranks):
        tensor, context, pipeline = split.tensor, split.context, split.pipeline
        if tensor > hardware.node_size or (tensor * context > hardware.node_size and length < context * _LONG_STRETCH):
            continue
        sharing = ranks // (tensor * pipeline)
        groups = {nodes * hardware.node_size // tensor for nodes in _NODES_IN_A_SHARD_GROUP}
        for shards in sorted({sharing, *(size for size in groups if size > 1 and sharing % size == 0)}, reverse=True):
            placed = replace(job, grid=Grid(pipeline, sharing // context, context, tensor, shards), recompute_layers=0)
            yield from (replace(placed, micro_batch_size=size) for size in micro_batch_sizes(placed, hardware))


def _fit(candidate: _Candidate, hardware: Hardware) -> Job | None:
    job, (zero, schedule, loops, breadth), grid = candidate.job, candidate.variant, candidate.job.grid
    keys = {"tensor": grid.tensor, "context": grid.context, "pipeline": grid.pipeline, "stages_per_rank": loops}
    keys |= {"zero": zero}
    others = {"schedule": schedule or "breadth_first", "breadth": breadth}
    parallel = job.parallel.model_copy(
        update={**keys, **others, "shard_ranks": grid.shards if grid.replicas > 1 else None}
    )
    if job.teacher:
        try:
            make_grid(parallel, job.teacher.architecture, grid.ranks)
        except ConfigError:
            return None
    return least_recomputation(replace(job, parallel=parallel), hardware)


class _Formulas:
    """Rough time and memory for the variants of one grid and micro-batch size. All figures are one rank's."""

    def __init__(self, job: Job, hardware: Hardware) -> None:
        self._job, self._count, ranks = job, len(job.micro_batches), job.grid.pipeline
        self._layers = -(-job.architecture.layers // ranks)
        units, owners = unit_costs(job, hardware), owner_costs(job, hardware)
        self._forward = sum(unit.forward.seconds for unit in units) / ranks
        self._backward = sum(unit.backward.seconds + unit.weight_gradient.seconds for unit in units) / ranks
        block = units[-2].forward + units[-2].backward + units[-2].weight_gradient
        blocks = (self._forward + self._backward) / block.seconds
        blocks = blocks if ranks == 1 else math.ceil(blocks - 0.1)  # stages are made of whole blocks
        self._pass = max(blocks * block.seconds, self._layers * block.host, units[-1].forward.seconds)
        self._gather = sum(owner.gather.link + owner.gather_frozen.link for owner in owners) / ranks
        self._reduce = sum(owner.reduce.link for owner in owners) / ranks
        self._replicas = sum(owner.sum_replicas.link for owner in owners) / ranks

        self._weights = sum(layout.size for layout in job.layouts) / ranks
        self._trained = sum(layout.trained.size for layout in job.layouts) / ranks
        self._update = update_costs(job, hardware, int(self._trained / job.grid.shards), self._layers).seconds
        state = self._weights * job.element + self._trained * (4 if job.config.optimizer.offload else 16)
        self._room = usable_bytes(hardware, job.grid.ranks) - state / job.grid.shards
        self._kept = block_bytes(job, job.architecture.layers).kept
        self._input = job.tokens() // job.grid.tensor * job.architecture.hidden_size * job.element

    def candidates(self, orders: Collection[Order]) -> Iterator[_Candidate]:
        for variant in self._variants(orders) if self._room > 0 else ():
            if (recomputed := self._recomputed_share(variant)) <= 1:
                yield _Candidate(self._seconds(variant, recomputed), self._job, variant)

    def _variants(self, orders: Collection[Order]) -> Iterator[_Variant]:
        grid = self._job.grid
        breadths = [factor * grid.pipeline for factor in (1, 2, 4) if factor * grid.pipeline < self._count]
        loops = [loops for loops in _LOOPS if loops * grid.pipeline <= self._job.architecture.layers + 2]
        for order in (order for order in orders if (order is None) == (grid.pipeline == 1)):
            all_loops = loops if order in ("breadth_first", "depth_first") else [1]
            waves = {None: [None, *breadths[1:]], "breadth_first": [None, *breadths], "gpipe": [None, *breadths]}
            for own_loops, breadth in itertools.product(all_loops, waves.get(order, [None])):
                # With up to two stages a rank, every unit has its own slot whatever the ZeRO stage.
                zeros = (3, 2, 1) if grid.shards > 1 and (order is None or own_loops > 2) else (3,)
                yield from (_Variant(zero, order, own_loops, breadth) for zero in zeros)

    def _wave(self, variant: _Variant) -> int:
        """Micro-batches that pass through a stage together."""
        usual = {None: 1, "1f1b": 1, "depth_first": self._job.grid.pipeline}.get(variant.schedule, self._count)
        return min(self._count, variant.breadth or usual)

    def _recomputed_share(self, variant: _Variant) -> float:
        job, ranks = self._job, self._job.grid.pipeline
        share = min(1, 2 / (self._layers if ranks == 1 else variant.loops))
        slots = self._weights * job.element * (share if variant.zero == 3 else 1)
        slots += self._trained * job.reduced_element * (share if variant.zero >= 2 else 1)
        in_flight = {"1f1b": ranks, "depth_first": ranks + (ranks - 1) / variant.loops}
        blocks = self._layers * min(self._count, in_flight.get(variant.schedule or "", self._wave(variant)))
        lacking = blocks * self._kept + slots * (job.grid.shards > 1) - self._room
        return max(0.0, lacking / (blocks * (self._kept - self._input)))

    def _seconds(self, variant: _Variant, recomputed: float) -> float:
        ranks, wave = self._job.grid.pipeline, self._wave(variant)
        waves, stage = -(-self._count // wave), (self._pass + recomputed * self._forward) / variant.loops
        # Deferred weight gradients fill over half of the bubble. A wave too small to fill the loop adds to it.
        fills = waves if variant.schedule in ("breadth_first", "gpipe") else 1
        idle = (ranks - 1) + (variant.loops - 1) * max(0, ranks - wave)
        shrink = 1 if not self._job.parallel.defer_weight_gradients else 0.4 if wave >= ranks else 0.67
        seconds = stage * (self._count * variant.loops + fills * idle * shrink) + self._update

        cycles = ranks == 1 or variant.loops > 2
        regathers, rereduces = cycles and variant.zero == 3, cycles and variant.zero >= 2
        forward, backward = wave * self._forward, wave * (self._backward + recomputed * self._forward)
        seconds += (waves if regathers else 1) * max(0, self._gather - forward)
        in_backward = self._gather * regathers + self._reduce
        seconds += (waves - 1) * rereduces * max(0, in_backward - backward)
        # The first gather has nothing to hide behind, and the last stage's reduces only its last micro-batch.
        tail = (self._reduce + self._replicas) / variant.loops - self._backward / variant.loops if ranks > 1 else 0
        seconds += max(0, tail, in_backward + self._replicas - backward)
        return seconds + (self._gather + self._reduce + self._replicas) / self._layers
