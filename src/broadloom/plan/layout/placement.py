"""Which pipeline rank runs each unit, and the slots that its weights and gradients always return to."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from broadloom.config.schema import ParallelConfig
from broadloom.errors import ConfigError
from broadloom.plan.estimate.work import forward_flops
from broadloom.plan.layout.grid import Grid
from broadloom.plan.schedule.actions import Holding, Placement
from broadloom.spec.layers import Experts
from broadloom.spec.units import Unit, first_trained

_Item = TypeVar("_Item")

_SETS = 2
# A third slot lets the gathers get a block further ahead, which is the time that the head's long gather needs.
_WEIGHT_SETS_WITHOUT_PIPELINE = 3


def place(
    units: tuple[Unit, ...],
    parallel: ParallelConfig,
    grid: Grid,
    sequence_length: int,
    recompute_layers: int,
    keep_gathered: int = 0,
) -> Placement:
    if recompute_layers > (layers := len(units) - 2):
        problem = f"the model has only {layers} layers. Give at most that, or `all`."
        raise ConfigError("training.recompute_layers", problem)
    work, first = forward_flops(units, sequence_length), first_trained(units)
    stages = cut_stages(units, work, grid.pipeline, parallel.stages_per_rank if grid.pipeline > 1 else 1)
    by_rank = [stages[rank :: grid.pipeline] for rank in range(grid.pipeline)]
    recomputed = _recomputed(by_rank, units, first, recompute_layers)
    holdings = tuple(_hold(own, units, parallel.zero, grid, keep_gathered, recomputed) for own in by_rank)
    parts = {unit.index: each.split for unit in units if grid.expert > 1 for each in unit.layer.find(Experts)}
    return Placement(stages, holdings, first, recomputed, work, parts)


def spread(items: Sequence[_Item], count: int) -> list[_Item]:
    """Up to so many of the items, at even distances."""
    count = min(count, len(items))
    return [items[(2 * turn + 1) * len(items) // (2 * count)] for turn in range(count)]


def cut_stages(units: tuple[Unit, ...], work: tuple[float, ...], ranks: int, stages_per_rank: int) -> tuple[range, ...]:
    first = first_trained(units)
    # A backward costs as much as the forward for the input's gradient, and as much again for the weights'.
    passes = (1 + (unit.index >= first) + units[unit.owner].trained for unit in units)
    return _balance(tuple(flops * count for flops, count in zip(work, passes, strict=True)), ranks, stages_per_rank)


@lru_cache(maxsize=256)
def _balance(costs: tuple[float, ...], ranks: int, stages_per_rank: int) -> tuple[range, ...]:
    """Cut the units into stages, so that first the ranks and then the stages have about the same cost."""
    count = ranks * stages_per_rank
    if count == 1:
        return (range(len(costs)),)
    totals = [0.0, *itertools.accumulate(costs)]

    def loads(sizes: list[int]) -> tuple[list[float], list[float]]:
        stages = [totals[stage.stop] - totals[stage.start] for stage in _ranges(sizes)]
        return [sum(stages[rank::ranks]) for rank in range(ranks)], stages

    def unevenness(sizes: list[int]) -> tuple[int, ...]:
        return tuple(sum(round(load) ** 2 for load in part) for part in loads(sizes))

    sizes = _deal(costs, ranks, count)
    # Dealing took all blocks to cost the same. Where they don't, move one at a time off the busiest rank.
    while True:
        of_rank, of_stage = loads(sizes)
        busiest = of_rank.index(max(of_rank))
        source = max(range(busiest, count, ranks), key=lambda stage: (sizes[stage] > 1, of_stage[stage]))
        targets = [min(range(rank, count, ranks), key=of_stage.__getitem__) for rank in range(ranks)]
        moves = [[size - (s == source) + (s == target) for s, size in enumerate(sizes)] for target in targets]
        best = min([sizes, *(move for move in moves if min(move) > 0)], key=unevenness)
        if best is sizes:
            return _ranges(sizes)
        sizes = best


def _deal(costs: Sequence[float], ranks: int, count: int) -> list[int]:
    """Units in each stage. Ties go to later ranks, which keep their activations for less long."""
    block = sum(costs[1:-1]) / (len(costs) - 2)
    sizes, of_stage = [1] * count, [costs[0], *[block] * (count - 2), costs[-1]]
    for _ in range(len(costs) - count):
        rank = min(reversed(range(ranks)), key=lambda rank: sum(of_stage[rank::ranks]))
        stage = min(range(rank, count, ranks), key=of_stage.__getitem__)
        sizes[stage] += 1
        of_stage[stage] += block
    return sizes


def _ranges(sizes: list[int]) -> tuple[range, ...]:
    return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def _hold(
    stages: tuple[range, ...], units: tuple[Unit, ...], zero: int, grid: Grid, keep: int, recomputed: frozenset[int]
) -> Holding:
    held = tuple(itertools.chain(*stages))
    owners = sorted({units[index].owner for index in held})
    trained = [owner for owner in owners if units[owner].trained]
    # A run is what a wave passes through before it moves on.
    runs = stages if grid.pipeline > 1 else tuple(range(index, index + 1) for index in held)
    sets = _SETS if grid.pipeline > 1 else _WEIGHT_SETS_WITHOUT_PIPELINE

    def slots(members: list[int], shared: bool, sets: int, keep: int = 0) -> dict[int, int]:
        if not shared:
            return {owner: slot for slot, owner in enumerate(members)}
        blocks = {owner for owner in members if units[owner].kind == "block"}
        turns = [turn for run in runs if (turn := [index for index in run if index in blocks])]
        return _share_slots(members, turns, sets, _kept(list(itertools.chain(*turns[:-sets])), keep, recomputed))

    sharded = grid.shards > 1
    return Holding(held, slots(owners, sharded and zero >= 3, sets, keep), slots(trained, sharded and zero >= 2, _SETS))


def _kept(blocks: list[int], count: int, recomputed: frozenset[int]) -> set[int]:
    """Spread out, so that the link always has work. Recomputed blocks hide their gathers best, so they come last."""
    plain = spread([block for block in blocks if block not in recomputed], count)
    return {*plain, *spread([block for block in blocks if block in recomputed], count - len(plain))}


def _share_slots(owners: list[int], turns: list[list[int]], sets: int, kept: set[int]) -> dict[int, int]:
    """Runs of blocks take turns at a few sets of slots, so that one set is on the link while the other computes.

    A kept block has a slot of its own. The embedding and the head have one between them, as they are far larger.
    """
    used = [sharers for turn in turns if (sharers := [owner for owner in turn if owner not in kept])]
    seats = {owner: (turn % sets, seat) for turn, run in enumerate(used) for seat, owner in enumerate(run)}
    seats |= {owner: (sets, owner) for owner in kept}
    numbers: dict[tuple[int, int] | None, int] = {}
    return {owner: numbers.setdefault(seats.get(owner), len(numbers)) for owner in owners}


def _recomputed(by_rank: list[tuple[range, ...]], units: tuple[Unit, ...], first: int, count: int) -> frozenset[int]:
    """Ranks give their earliest blocks in turn. Those run again last, when the others' activations are gone."""
    blocks = (
        [index for index in itertools.chain(*stages) if index >= first and units[index].kind == "block"]
        for stages in by_rank
    )
    in_turn = (index for turn in itertools.zip_longest(*blocks) for index in turn if index is not None)
    return frozenset(itertools.islice(in_turn, count))
