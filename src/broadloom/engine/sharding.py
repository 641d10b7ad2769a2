"""Gathers and reduces. They run on one side stream, straight into and out of the slots, with no copy or allocation."""

from collections import Counter

from broadloom.comm.streams import Event, SideStream
from broadloom.engine.float8 import Float8Blocks
from broadloom.engine.state import State, UnitState
from broadloom.plan.schedule.actions import Action, Kind


class Sharding:
    def __init__(self, state: State, float8: Float8Blocks) -> None:
        self._state, self._world, self._float8 = state, state.world, float8
        self._communicates = state.world.shards.size * state.world.replicas.size > 1
        self._stream = SideStream(state.world.device)
        self._gathered: dict[int, Event] = {}  # by owner: its weights are in their slot
        self._drained: dict[int, Event] = {}  # by gradient slot: the last reduce has read it
        self._tenants: dict[int, int] = {}  # by weight slot: whose frozen weights it has
        self._reduces_left: Counter[int] = Counter()
        self._reduced: set[int] = set()

    def begin(self, actions: tuple[Action, ...]) -> None:
        self._reduces_left = Counter(action.unit for action in actions if action.kind is Kind.REDUCE)
        self._reduced.clear()

    def end(self) -> None:
        if self._communicates:  # a CUDA graph can't wait for a stream that took no part in it
            self._stream.join()

    def forget_slots(self) -> None:
        """The frozen shards have changed."""
        self._tenants.clear()

    def gather(self, owner: int) -> None:
        slot = self._state.holding.weight_slots[owner]
        with self._stream.after(self._stream.record()):
            for key, unit in self._state.of(owner).items():
                self._state.pending.wait_for_weights(key, computing=False)
                if unit.layout.trained.shards == 1:
                    continue
                if key in self._float8:
                    self._float8.gather(key)
                else:
                    self._gather(unit, with_frozen=self._tenants.get(slot) != owner)
            self._gathered[owner] = self._stream.record()
        self._tenants[slot] = owner

    def wait_for_weights(self, owner: int) -> None:
        for key in self._state.of(owner):
            self._state.pending.wait_for_weights(key)
        self._stream.wait(self._gathered.pop(owner, None))

    def claim(self, owner: int) -> None:
        self._state.pending.wait_for_gradient(owner)
        self._stream.wait(self._drained.pop(self._state.holding.gradient_slots[owner], None))
        for unit in self._state.of(owner).values():
            if unit.layout.trained.shards > 1 or owner not in self._reduced:  # a single shard holds the step's sum
                unit.weights.claim_gradients()

    def reduce(self, owner: int) -> None:
        units = [unit for unit in self._state.of(owner).values() if len(unit.gradient)]
        for unit in units:
            unit.weights.complete_gradients()
        self._reduces_left[owner] -= 1
        if not self._reduces_left[owner]:
            self._state.pending.after_last_gradient(owner)
        if not self._communicates:
            return
        with self._stream.after(self._stream.record()):
            for unit in units:
                if unit.layout.trained.shards > 1:
                    self._reduce_scatter(unit, first=owner not in self._reduced)
                    self._drained[self._state.holding.gradient_slots[owner]] = self._stream.record()
            for unit in units if self._world.replicas.size > 1 and not self._reduces_left[owner] else ():
                self._sum_replicas(unit)
        self._reduced.add(owner)

    def _gather(self, unit: UnitState, with_frozen: bool) -> None:
        border, shards = unit.layout.trained.size, self._world.shards_of(unit.layout.trained)
        if border:
            shards.all_gather(unit.weight_slot[:border], unit.shadow)
        if unit.layout.frozen.size and with_frozen:
            shards.all_gather(unit.weight_slot[border:], unit.frozen)

    def _reduce_scatter(self, unit: UnitState, first: bool) -> None:
        shards = self._world.shards_of(unit.layout.trained)
        if first and unit.gradient_slot.dtype == unit.gradient.dtype:
            shards.reduce_scatter(unit.gradient, unit.gradient_slot)
            return
        staged = shards.reduce_scatter(self._state.staging[: len(unit.gradient)], unit.gradient_slot)
        if first:
            unit.gradient.copy_(staged)
        else:
            unit.gradient.add_(staged)

    def _sum_replicas(self, unit: UnitState) -> None:
        if self._state.staging.dtype == unit.gradient.dtype:
            self._world.replicas.sum(unit.gradient)
        else:
            staged = self._state.staging[: len(unit.gradient)].copy_(unit.gradient)
            unit.gradient.copy_(self._world.replicas.sum(staged))
