"""Play a schedule on clocks: a compute stream and a side stream for each rank, a queue of transfers for each pair."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from broadloom.plan.estimate.costs import Collective, Computation, Costs
from broadloom.plan.schedule.actions import ALL_TO_ALLS, COMPUTATIONS, Action, Kind, Schedule
from broadloom.spec.cost import Part
from broadloom.spec.units import Unit


class Span(NamedTuple):
    rank: int
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timing:
    """A step's seconds, and what the mean rank does with them. The five parts add up to the whole."""

    seconds: float
    compute: float
    update: float
    exposed_communication: float
    bubble: float  # waiting for another pipeline rank
    host_bound: float  # waiting for kernels to be launched
    spans: tuple[Span, ...] = ()


def simulate(
    schedule: Schedule, units: tuple[Unit, ...], costs: Costs, only: int | None = None, record: bool = False
) -> Timing:
    """With `only`, that pipeline rank runs alone and its peers are always ready, as in a rehearsal."""
    spans: list[Span] | None = [] if record else None
    numbers = range(len(schedule.actions)) if only is None else [only]
    wires = _Wires(costs.transfer, alone=only is not None, spans=spans)
    ranks = [_Rank(number, schedule, units, costs, wires, spans) for number in numbers]
    running = ranks
    while running:
        moved = [rank.advance() for rank in running]
        assert any(moved), "the schedule deadlocks"
        running = [rank for rank in running if not rank.finished]

    for rank in ranks:
        rank.wait(rank.side)
    if costs.tied_sum:
        ends = [rank for rank in ranks if rank.number in (0, len(schedule.actions) - 1)]
        met = max((rank.now for rank in ends), default=0.0)
        for rank in ends:
            rank.now, rank.exposed = met + costs.tied_sum, rank.exposed + costs.tied_sum
    # The global norm joins all ranks, and the next step starts when the slowest has updated its weights.
    updates = [costs.updates[rank.number] for rank in ranks]
    device = max(rank.now for rank in ranks) + max(update.seconds for update in updates)
    # A host that never waits within a step only matters when all its launches take longer than the device.
    seconds = max(device, *(rank.host + update.host for rank, update in zip(ranks, updates, strict=True)))
    compute, exposed, starved = (
        sum(getattr(rank, part) for rank in ranks) / len(ranks) for part in ("busy", "exposed", "starved")
    )
    update = sum(update.seconds + rank.stalled for rank, update in zip(ranks, updates, strict=True)) / len(ranks)
    bubble = max(0.0, device - compute - exposed - update - starved)
    return Timing(seconds, compute, update, exposed, bubble, seconds - device + starved, tuple(spans or ()))


_Message = tuple[bool, int, int]  # whether it is a gradient, its unit and its micro-batch


class _Wires:
    """A transfer starts when both ends have posted it, and the one before it between those two ranks is through."""

    def __init__(self, seconds: float, alone: bool, spans: list[Span] | None) -> None:
        self.seconds, self._alone, self._spans = seconds, alone, spans
        self.arrivals: dict[_Message, float] = {}
        self._posted: dict[_Message, float] = {}
        self._free: dict[frozenset[int], float] = {}

    def post(self, rank: int, action: Action, message: _Message, now: float) -> None:
        if not self._alone and message not in self._posted:
            self._posted[message] = now
            return
        pair = frozenset((rank, action.peer))
        start = max(now, self._posted.pop(message, now), self._free.get(pair, 0.0))
        self._free[pair] = self.arrivals[message] = start + self.seconds
        if self._spans is not None:
            sent = action.kind in (Kind.SEND_ACTIVATION, Kind.SEND_GRADIENT)
            sender, receiver = (rank, action.peer) if sent else (action.peer, rank)
            send = Action(Kind.SEND_GRADIENT if message[0] else Kind.SEND_ACTIVATION, *message[1:], receiver)
            self._spans.append(Span(sender, send, start, start + self.seconds))


class _Rank:
    def __init__(
        self,
        number: int,
        schedule: Schedule,
        units: tuple[Unit, ...],
        costs: Costs,
        wires: _Wires,
        spans: list[Span] | None,
    ) -> None:
        self.number, self._actions, self._next = number, schedule.actions[number], 0
        self._placement, self._holding = schedule.placement, schedule.placement.holdings[number]
        self._units, self._costs, self._wires, self._spans = units, costs, wires, spans
        self.now = self.side = self.host = self.busy = self.exposed = self.stalled = self.starved = 0.0
        updated = sorted(self._holding.gradient_slots) if costs.crossings else []
        self._updated = dict(zip(updated, accumulate(costs.crossings[owner] for owner in updated), strict=True))
        self._expert_link = 0.0  # when it is free, if it isn't the side stream's
        self._flights: defaultdict[tuple[int, int], deque[float]] = defaultdict(deque)  # by unit and micro-batch
        self._counted: set[tuple[int, int]] = set()  # the host has waited for these counts of tokens
        self._interference = 0.0  # that collectives under way still owe to the computation beside them
        self._gathered: dict[int, float] = {}
        self._drained: dict[int, float] = {}
        self._awaited: set[_Message] = set()
        self._reduces_left = Counter(action.unit for action in self._actions if action.kind is Kind.REDUCE)
        self._tenants = Counter(self._holding.weight_slots.values())

    @property
    def finished(self) -> bool:
        return self._next == len(self._actions)

    def advance(self) -> bool:
        """Go on until the end, or until a tensor is needed that hasn't been sent. Returns whether anything happened."""
        first = self._next
        while not self.finished and self._take(self._actions[self._next]):
            self._next += 1
        return self._next > first

    def wait(self, until: float) -> None:
        """For the side stream."""
        if until > self.now:
            self._interference = max(0.0, self._interference - (until - self.now))
            self.exposed, self.now = self.exposed + until - self.now, until

    def _take(self, action: Action) -> bool:
        kind, unit = action.kind, action.unit
        if kind in COMPUTATIONS or kind is Kind.RECOMPUTE:
            return self._compute(action)
        costs = self._costs.owners[unit]
        if kind is Kind.GATHER:
            self.side = max(self.side, self._updated.get(unit, 0.0))
            shared = self._tenants[self._holding.weight_slots[unit]] > 1
            self._gathered[unit] = self._aside(action, costs.gather, costs.gather_frozen if shared else Collective())
        elif kind in ALL_TO_ALLS:
            self._all_to_all(action)
        elif kind is Kind.CLAIM:
            self.wait(self._drained.get(self._holding.gradient_slots[unit], 0.0))
            self.now, self.busy = self.now + costs.clear, self.busy + costs.clear
        elif kind is Kind.REDUCE:
            self._drained[self._holding.gradient_slots[unit]] = self._aside(action, costs.reduce)
            self._reduces_left[unit] -= 1
            if not self._reduces_left[unit]:
                self._aside(action, costs.sum_replicas)
        else:
            message = (kind is Kind.SEND_GRADIENT or kind is Kind.RECEIVE_GRADIENT, unit, action.micro_batch)
            if kind is Kind.RECEIVE_ACTIVATION or kind is Kind.RECEIVE_GRADIENT:
                self._awaited.add(message)
            self.host += self._costs.collective_host
            self._wires.post(self.number, action, message, self.now)
        return True

    def _aside(self, action: Action, *collectives: Collective) -> float:
        """Put collectives on the side stream, behind the computation so far. Returns when they end."""
        real = [collective for collective in collectives if collective.link]
        if not real:
            return 0.0
        start = max(self.side, self.now)
        self.side = start + sum(collective.link for collective in real)
        self._interference += sum(collective.device for collective in real)
        self.host += len(real) * self._costs.collective_host
        if self._spans is not None:
            self._spans.append(Span(self.number, action, start, self.side))
        return self.side

    def _all_to_all(self, action: Action) -> None:
        key, trip = (action.unit, action.micro_batch), self._costs.units[action.micro_batch][action.unit].all_to_all
        if key not in self._counted:
            self._counted.add(key)
            self.host = max(self.host, self.now)
        self.host += self._costs.collective_host * (1 + (action.kind in (Kind.DISPATCH, Kind.COMBINE_GRADIENT)))
        self._wait_for_host()
        start = max(self.now, self.side if self._costs.one_link else self._expert_link)
        self._expert_link, self._interference = start + trip.link, self._interference + trip.device
        if self._costs.one_link:
            self.side = self._expert_link
        self._flights[key].append(self._expert_link)
        if self._spans is not None:
            self._spans.append(Span(self.number, action, start, self._expert_link))

    def _wait_for_host(self) -> None:
        """Once the host has waited for the device, it has no lead, and nothing can end before it is launched."""
        if self._counted and self.host > self.now:
            self.starved, self.now = self.starved + self.host - self.now, self.host

    def _compute(self, action: Action) -> bool:
        if _takes_arrivals(action):
            self.wait(self._flights[action.unit, action.micro_batch].popleft())
        if action.kind is not Kind.WEIGHT_GRADIENT:
            backward = action.kind is Kind.BACKWARD
            message = (backward, action.unit + backward, action.micro_batch)
            if message in self._awaited and action.part in (None, Part.SUM if backward else Part.ROUTING):
                if message not in self._wires.arrivals:
                    return False
                self._awaited.remove(message)
                self._receive(self._wires.arrivals.pop(message))
            owner = self._units[action.unit].owner
            if (stall := self._updated.get(owner, 0.0) - self.now) > 0:
                self.now, self.stalled = self.now + stall, self.stalled + stall
            if action.part is not Part.SUM:
                self.wait(self._gathered.get(owner, 0.0))
        parts = self._parts(action)
        device, collectives = sum(part.device for part in parts), sum(part.collectives for part in parts)
        if collectives and self._costs.one_link:
            self.wait(self.side - device / 2)
        start, device, self._interference = self.now, device + self._interference, 0.0
        self.now, self.busy, self.exposed = start + device + collectives, self.busy + device, self.exposed + collectives
        self.host += sum(part.host for part in parts)
        self._wait_for_host()
        if self._spans is not None:
            self._spans.append(Span(self.number, action, start, self.now))
        return True

    def _receive(self, arrival: float) -> None:
        if arrival > self.now:
            self.exposed += min(arrival - self.now, self._wires.seconds)
            self.now = arrival

    def _parts(self, action: Action) -> list[Computation]:
        costs = self._costs.units[action.micro_batch][action.unit]
        costs = costs.parts[action.part] if action.part else costs
        if action.kind is Kind.RECOMPUTE:
            return [costs.recomputation]
        if action.kind is not Kind.BACKWARD:
            return [costs.weight_gradient if action.kind is Kind.WEIGHT_GRADIENT else costs.forward]
        again = [costs.recomputation] if action.unit in self._placement.recomputed and not action.part else []
        return [*again, costs.backward] if action.deferred else [*again, costs.backward, costs.weight_gradient]


def _takes_arrivals(action: Action) -> bool:
    """Whether it is the part after an all-to-all."""
    last = Part.ROUTING if action.kind is Kind.BACKWARD else Part.SUM
    return action.kind is not Kind.WEIGHT_GRADIENT and action.part in (Part.EXPERTS, last)
