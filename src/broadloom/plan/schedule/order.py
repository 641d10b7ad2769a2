"""The order in which a pipeline rank takes its stages and micro-batches. This is all that tells schedules apart."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from broadloom.config.schema import ParallelConfig
from broadloom.plan.schedule.actions import Kind


class Task(NamedTuple):
    """One micro-batch through one stage: a forward, a backward, or the weight gradients that a backward left."""

    kind: Kind
    stage: int
    micro_batch: int


def waves_of(micro_batches: int, breadth: int) -> list[range]:
    return [range(start, min(start + breadth, micro_batches)) for start in range(0, micro_batches, breadth)]


@lru_cache(maxsize=256)
def order_tasks(
    parallel: ParallelConfig, rank: int, stages: int, micro_batches: int, training: bool
) -> tuple[Task, ...]:
    """The tasks of one rank of a pipeline that has `stages` stages in all."""
    own = range(rank, stages, parallel.pipeline)
    waves = waves_of(micro_batches, parallel.breadth or max(1, micro_batches))
    if not training:
        return tuple(task for wave in waves for task in _sweep(Kind.FORWARD, own, wave))
    match parallel.schedule:
        case "breadth_first":
            rounds = [_breadth_first(own, wave, ahead=2 * (parallel.pipeline - 1 - rank)) for wave in waves]
        case "gpipe":
            rounds = [_breadth_first(own, wave, ahead=len(wave)) for wave in waves]
        case "1f1b":
            rounds = [_alternate(own, [range(micro_batches)], micro_batches, ahead=parallel.pipeline - 1 - rank)]
        case "depth_first":
            rounds = [_depth_first(own, parallel, rank, micro_batches)]
    if parallel.defer_weight_gradients:
        rounds = [_defer(tasks, lag=rank) for tasks in rounds]
    return tuple(itertools.chain(*rounds))


def _sweep(kind: Kind, stages: Iterable[int], wave: range) -> list[Task]:
    return [Task(kind, stage, micro_batch) for stage in stages for micro_batch in wave]


def _breadth_first(own: range, wave: range, ahead: int) -> list[Task]:
    """The whole wave through one stage, then the next (Lamy-Poirier, arXiv 2211.05953).

    Unlike in the paper, a rank's last stage starts on its backwards when its forwards are only `ahead` micro-batches
    further. Both use the same weights, so this costs no gather, and gradients set out sooner.
    """
    turn = _alternate(own[-1:], [wave], len(wave), ahead)
    return [*_sweep(Kind.FORWARD, own[:-1], wave), *turn, *_sweep(Kind.BACKWARD, reversed(own[:-1]), wave)]


def _depth_first(own: range, parallel: ParallelConfig, rank: int, micro_batches: int) -> list[Task]:
    """Megatron's interleaved schedule (Narayanan et al., arXiv 2104.04473), for any number of micro-batches."""
    ranks = parallel.pipeline
    if parallel.breadth:
        groups = waves_of(micro_batches, parallel.breadth)
    else:
        count = max(1, micro_batches // ranks)
        groups = [range(micro_batches * i // count, micro_batches * (i + 1) // count) for i in range(count)]
    # A micro-batch needs `ranks` turns to come round the loop.
    turns = max([ranks, *map(len, groups)])
    return _alternate(own, groups, turns, ahead=(len(own) - 1) * turns + 2 * (ranks - 1 - rank))


def _alternate(own: range, groups: list[range], turns: int, ahead: int) -> list[Task]:
    """A forward and a backward in turn, with the forwards `ahead`. A group has `turns` at each stage, some unused."""

    def table(kind: Kind, stages: range) -> list[Task | None]:
        cells = itertools.product(groups, stages, range(turns))
        return [Task(kind, stage, group[turn]) if turn < len(group) else None for group, stage, turn in cells]

    pairs = itertools.zip_longest(table(Kind.FORWARD, own), [*[None] * ahead, *table(Kind.BACKWARD, own[::-1])])
    return [task for pair in pairs for task in pair if task]


def _defer(tasks: list[Task], lag: int) -> list[Task]:
    """Let weight gradients trail their backward by `lag` backwards (after Qi et al., arXiv 2401.10241).

    Rank r would idle for r backwards at the end, while the gradient travels to rank 0. Its last products fill that
    time, and all its gradients leave that much sooner. Stage 0 sends no gradient, so it has nothing to gain.
    """

    def trailing() -> Iterator[Task]:
        pending: deque[Task] = deque()
        for task in tasks:
            yield task
            if task.kind is Kind.BACKWARD and task.stage > 0:
                pending.append(task._replace(kind=Kind.WEIGHT_GRADIENT))
                if len(pending) > lag:
                    yield pending.popleft()
        yield from pending

    return list(trailing())
