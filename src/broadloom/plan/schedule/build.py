"""Build a schedule: order the computation, add the transfers between ranks, then add what fills and empties slots."""

import itertools
from dataclasses import dataclass

from broadloom.config.schema import ParallelConfig
from broadloom.plan.layout.grid import Grid
from broadloom.plan.schedule.actions import Action, Kind, Placement, Schedule
from broadloom.plan.schedule.experts import add_all_to_alls
from broadloom.plan.schedule.order import Task, order_tasks, waves_of
from broadloom.plan.schedule.slots import add_slot_actions
from broadloom.spec.units import Unit


def build_schedule(
    placement: Placement,
    units: tuple[Unit, ...],
    parallel: ParallelConfig,
    grid: Grid,
    micro_batches: int,
    training: bool = True,
) -> Schedule:
    """The actions of every pipeline rank in one step, in which each data rank has `micro_batches`."""
    if grid.pipeline == 1:
        work = [_unit_by_unit(placement, waves_of(micro_batches, parallel.breadth or 1), training)]
    else:
        stages = len(placement.stages)
        tasks = [order_tasks(parallel, rank, stages, micro_batches, training) for rank in range(grid.pipeline)]
        work = _Pipeline(placement, units, training, parallel.defer_weight_gradients).actions(tasks)
    actions = (
        add_slot_actions(
            add_all_to_alls(own, placement, units), holding, units, gathers=grid.shards > 1, training=training
        )
        for own, holding in zip(work, placement.holdings, strict=True)
    )
    return Schedule(placement, micro_batches, training, tuple(actions))


def _unit_by_unit(placement: Placement, waves: list[range], training: bool) -> list[Action]:
    (stage,) = placement.stages
    path = [(Kind.FORWARD, unit) for unit in stage]
    if training:
        path += [(Kind.BACKWARD, unit) for unit in reversed(stage[placement.first_trained : -1])]
    return [Action(kind, unit, micro_batch) for wave in waves for kind, unit in path for micro_batch in wave]


@dataclass(frozen=True)
class _Pipeline:
    """Turns tasks into actions, and gives all ranks one order of transfers.

    A rough clock gives each task the time at which it ends, and each transfer that of the task that makes its tensor.
    Every rank then acts in order of those times. So nothing ever waits for something later, even if transfers block
    and share one queue, and a receive is posted before the task during which its tensor is due.
    """

    placement: Placement
    units: tuple[Unit, ...]
    training: bool
    defers: bool

    def actions(self, tasks: list[tuple[Task, ...]]) -> list[list[Action]]:
        ranks = len(tasks)
        keys = {(task.kind, task.stage) for task in itertools.chain(*tasks)}
        members = {key: self._members(*key) for key in keys}
        ends = self._clock(tasks, {key: self._cost(key[0], units) for key, units in members.items()})
        actions: list[list[Action]] = [[] for _ in tasks]
        for task in sorted(ends, key=ends.__getitem__):  # stable, and the clock met each task after those it needs
            kind, stage, micro_batch = task
            rank = stage % ranks
            later = members.get((Kind.WEIGHT_GRADIENT, stage), ()) if kind is Kind.BACKWARD else ()
            actions[rank] += [Action(kind, unit, micro_batch, deferred=unit in later) for unit in members[kind, stage]]
            if (reader := self._reader(task)) is not None:
                send, receive = _TRANSFERS[kind]
                border, peer = self.placement.stages[max(stage, reader.stage)].start, reader.stage % ranks
                actions[rank].append(Action(send, border, micro_batch, peer))
                actions[peer].append(Action(receive, border, micro_batch, rank))
        return actions

    def _members(self, kind: Kind, stage: int) -> list[int]:
        """The units of a stage that have work of this kind, in order."""
        units = self.placement.stages[stage]
        if kind is Kind.FORWARD:
            return list(units)
        backward = [unit for unit in reversed(units) if self.placement.first_trained <= unit < len(self.units) - 1]
        return backward if kind is Kind.BACKWARD else [unit for unit in backward if self.units[unit].trained]

    def _cost(self, kind: Kind, members: list[int]) -> float:
        def passes(unit: int) -> int:
            if kind is Kind.BACKWARD:
                undeferred = not self.defers or unit in self.placement.stages[0]
                return 1 + undeferred + (unit in self.placement.recomputed)
            return 3 if self.training and self.units[unit].kind == "head" else 1

        return sum(self.placement.work[unit] * passes(unit) for unit in members)

    def _reader(self, task: Task) -> Task | None:
        """The task on another rank that takes this one's result."""
        kind, stage, micro_batch = task
        stages = self.placement.stages
        if kind is Kind.FORWARD and stage + 1 < len(stages):
            return Task(kind, stage + 1, micro_batch)
        if kind is Kind.BACKWARD and stages[stage].start > self.placement.first_trained:
            return Task(kind, stage - 1, micro_batch)
        return None

    def _clock(self, tasks: list[tuple[Task, ...]], costs: dict[tuple[Kind, int], float]) -> dict[Task, float]:
        # Some time in flight puts a sender a little ahead, so that in a steady stream the receive is a task early.
        flight = max(costs.values(), default=0) / 100
        sources = {reader: task for task in itertools.chain(*tasks) if (reader := self._reader(task))}
        ends: dict[Task, float] = {}
        done, now = [0] * len(tasks), [0.0] * len(tasks)
        while len(ends) < sum(map(len, tasks)):
            before = len(ends)
            for rank, own in enumerate(tasks):
                while done[rank] < len(own):
                    task = own[done[rank]]
                    if source := sources.get(task):
                        if source not in ends:
                            break
                        now[rank] = max(now[rank], ends[source] + flight)
                    ends[task] = now[rank] = now[rank] + costs[task.kind, task.stage]
                    done[rank] += 1
            assert len(ends) > before, "the ranks' orders of tasks wait for each other"
        return ends


_TRANSFERS = {
    Kind.FORWARD: (Kind.SEND_ACTIVATION, Kind.RECEIVE_ACTIVATION),
    Kind.BACKWARD: (Kind.SEND_GRADIENT, Kind.RECEIVE_GRADIENT),
}
