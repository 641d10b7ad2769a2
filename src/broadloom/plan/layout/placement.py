"""Which pipeline rank runs each unit, and the slots that its weights and gradients always return to."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

from broadloom.config.schema import ParallelConfig
from broadloom.errors import ConfigError
from broadloom.plan.estimate.work import forward_flops
from broadloom.plan.layout.grid import Grid
from broadloom.plan.schedule.actions import Holding, Placement
from broadloom.spec.units import Unit, first_trained

_SETS = 2
# A third slot lets the gathers get a block further ahead, which is the time that the head's long gather needs.
_WEIGHT_SETS_WITHOUT_PIPELINE = 3


def place(
    units: tuple[Unit, ...],
    parallel: ParallelConfig,
    grid: Grid,
    sequence_length: int,
    recompute_layers: int,
) -> Placement:
    if recompute_layers > (layers := len(units) - 2):
        problem = f"the model has only {layers} layers. Give at most that, or `all`."
        raise ConfigError("training.recompute_layers", problem)
    work, first = forward_flops(units, sequence_length), first_trained(units)
    stages = cut_stages(units, work, grid.pipeline, parallel.stages_per_rank if grid.pipeline > 1 else 1)
    holdings = tuple(_hold(stages[rank :: grid.pipeline], units, parallel.zero, grid) for rank in range(grid.pipeline))
    return Placement(stages, holdings, first, _recomputed(holdings, units, first, recompute_layers), work)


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


def _hold(stages: tuple[range, ...], units: tuple[Unit, ...], zero: int, grid: Grid) -> Holding:
    held = tuple(itertools.chain(*stages))
    owners = sorted({units[index].owner for index in held})
    trained = [owner for owner in owners if units[owner].trained]
    # A run is what a wave passes through before it moves on.
    runs = stages if grid.pipeline > 1 else tuple(range(index, index + 1) for index in held)

    def slots(members: list[int], shared: bool, sets: int) -> dict[int, int]:
        if shared:
            return _share_slots(members, runs, units, sets)
        return {owner: slot for slot, owner in enumerate(members)}

    sharded = grid.shards > 1
    weights = slots(owners, sharded and zero >= 3, _SETS if grid.pipeline > 1 else _WEIGHT_SETS_WITHOUT_PIPELINE)
    return Holding(held, weights, slots(trained, sharded and zero >= 2, _SETS))


def _share_slots(owners: list[int], runs: tuple[range, ...], units: tuple[Unit, ...], sets: int) -> dict[int, int]:
    """Runs take turns at a few sets of slots, so that one set is on the link while the other computes.

    The embedding and the head have one more slot between them, because they are far larger than a block.
    """
    blocks = {owner for owner in owners if units[owner].kind == "block"}
    used = [members for run in runs if (members := [index for index in run if index in blocks])]
    seats = {owner: (turn % sets, seat) for turn, run in enumerate(used) for seat, owner in enumerate(run)}
    numbers: dict[tuple[int, int] | None, int] = {}
    return {owner: numbers.setdefault(seats.get(owner), len(numbers)) for owner in owners}


def _recomputed(holdings: tuple[Holding, ...], units: tuple[Unit, ...], first: int, count: int) -> frozenset[int]:
    """Ranks give their earliest blocks in turn. Those run again last, when the others' activations are gone."""
    blocks = (
        [index for index in holding.units if index >= first and units[index].kind == "block"] for holding in holdings
    )
    in_turn = (index for turn in itertools.zip_longest(*blocks) for index in turn if index is not None)
    return frozenset(itertools.islice(in_turn, count))
