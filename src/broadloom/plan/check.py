"""Prove that a schedule can run: it is complete, never touches a slot that is in use, and cannot deadlock."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from broadloom.plan.schedule.actions import ALL_TO_ALLS, Action, Holding, Kind, Schedule
from broadloom.plan.schedule.slots import reads_weights, writes_gradients
from broadloom.spec.cost import Part
from broadloom.spec.units import Unit

OTHER_END = {
    Kind.SEND_ACTIVATION: Kind.RECEIVE_ACTIVATION,
    Kind.RECEIVE_ACTIVATION: Kind.SEND_ACTIVATION,
    Kind.SEND_GRADIENT: Kind.RECEIVE_GRADIENT,
    Kind.RECEIVE_GRADIENT: Kind.SEND_GRADIENT,
}

# What each part's forward pass, and each all-to-all, takes and leaves.
_PART_FLOW = {
    Part.ROUTING: (["input"], ["routed tokens", "shared input"]),
    Part.SHARED: (["shared input"], ["shared result"]),
    Part.EXPERTS: (["arrived tokens"], ["results"]),
    Part.SUM: (["returned results", "shared result"], ["output"]),
}
_ALL_TO_ALL_FLOW = {
    Kind.DISPATCH: (["routed tokens"], ["arrived tokens"]),
    Kind.COMBINE: (["results"], ["returned results"]),
    Kind.DISPATCH_GRADIENT: (["returned results gradient"], ["results gradient"]),
    Kind.COMBINE_GRADIENT: (["arrived tokens gradient"], ["routed tokens gradient"]),
}

_Tensor = tuple[str, int, int]  # what it is, of which unit, for which micro-batch


def find_faults(schedule: Schedule, units: tuple[Unit, ...], sharded: bool) -> Iterator[str]:
    """All that is wrong with a schedule. Unless it is `sharded`, the weights are always there."""
    for rank, (actions, holding) in enumerate(zip(schedule.actions, schedule.placement.holdings, strict=True)):
        faults = (
            *_missing_work(schedule, actions, holding),
            *_broken_flow(schedule, actions),
            *_weight_faults(actions, holding, units, sharded),
            *_gradient_faults(actions, holding, units, schedule.training),
        )
        yield from (f"rank {rank}: {fault}" for fault in faults)
    yield from _deadlocks(schedule)


def _name(action: Action) -> str:
    batch = f", micro-batch {action.micro_batch}" if action.micro_batch >= 0 else ""
    return f"{action.kind.value} of unit {action.unit}{f' ({action.part})' if action.part else ''}{batch}"


def _has_backward(schedule: Schedule, unit: int) -> bool:
    return schedule.training and schedule.placement.first_trained <= unit < schedule.placement.stages[-1][-1]


def _missing_work(schedule: Schedule, actions: tuple[Action, ...], holding: Holding) -> Iterator[str]:
    path = [(Kind.FORWARD, unit) for unit in holding.units]
    path += [(Kind.BACKWARD, unit) for unit in holding.units if _has_backward(schedule, unit)]
    due = Counter(
        Action(kind, unit, batch, part=part)
        for kind, unit in path
        for part in schedule.placement.parts.get(unit, [None])
        for batch in range(schedule.micro_batches)
    )
    done = Counter(replace(a, deferred=False) for a in actions if a.kind in (Kind.FORWARD, Kind.BACKWARD))
    yield from (f"{_name(action)} is missing" for action in due - done)
    yield from (f"{_name(action)} is one too many" for action in done - due)


def _flow(schedule: Schedule, action: Action) -> tuple[list[_Tensor], list[_Tensor]]:
    """What an action takes and what it leaves. An input's gradient goes by the same unit as that input."""
    unit, batch, head = action.unit, action.micro_batch, schedule.placement.stages[-1][-1]
    activation, gradient = [("input", unit, batch)], [("input gradient", unit, batch)]
    saved, products = [("activations", unit, batch)], [("deferred products", unit, batch)]
    passed_back = gradient if schedule.training and unit > schedule.placement.first_trained else []
    if action.part or action.kind in ALL_TO_ALLS:
        borders = {"output": ("input", unit + 1, batch), "output gradient": ("input gradient", unit + 1, batch)}
        taken, left = ([borders.get(x, (x, unit, batch)) for x in names] for names in _flow_in_parts(schedule, action))
        return taken, left
    match action.kind:
        case Kind.FORWARD if unit == head:
            return activation, passed_back
        case Kind.FORWARD:
            return activation * (unit > 0), [("input", unit + 1, batch), *saved * _has_backward(schedule, unit)]
        case Kind.BACKWARD:
            return [("input gradient", unit + 1, batch), *saved], passed_back + products * action.deferred
        case Kind.WEIGHT_GRADIENT:
            return products, []
        case Kind.SEND_ACTIVATION | Kind.SEND_GRADIENT:
            return activation if action.kind is Kind.SEND_ACTIVATION else gradient, []
        case Kind.RECEIVE_ACTIVATION | Kind.RECEIVE_GRADIENT:
            return [], activation if action.kind is Kind.RECEIVE_ACTIVATION else gradient
    return [], []


def _flow_in_parts(schedule: Schedule, action: Action) -> tuple[list[str], list[str]]:
    kind, part, placement = action.kind, action.part, schedule.placement
    if part is None:
        return _ALL_TO_ALL_FLOW[kind]
    shares = Part.SHARED in placement.parts[action.unit]
    inputs, outputs = ([name for name in names if shares or "shared" not in name] for names in _PART_FLOW[part])
    saved, products, kept = [f"{part}'s activations"], [f"{part}'s products"], ["kept input"] * (part is Part.ROUTING)
    match kind:
        case Kind.FORWARD:
            again = action.unit in placement.recomputed and part is not Part.SUM
            return inputs, outputs + (kept if again else saved) * _has_backward(schedule, action.unit)
        case Kind.RECOMPUTE:  # only the routing's results are used a second time
            return (kept, outputs + saved) if kept else (inputs, saved)
        case Kind.BACKWARD:
            passed = [name for name in inputs if name != "input" or action.unit > placement.first_trained]
            taken, left = ([f"{name} gradient" for name in names] for names in (outputs, passed))
            return taken + saved, left + products * action.deferred
    return products, []


def _broken_flow(schedule: Schedule, actions: tuple[Action, ...]) -> Iterator[str]:
    live: Counter[_Tensor] = Counter()
    for action in actions:
        taken, left = _flow(schedule, action)
        yield from (f"{_name(action)} comes before its {tensor[0]}" for tensor in taken if live[tensor] < 1)
        live.subtract(taken)
        live.update(left)
    yield from (f"nothing takes the {what} of unit {unit}, micro-batch {batch}" for what, unit, batch in +live)


def _weight_faults(
    actions: tuple[Action, ...], holding: Holding, units: tuple[Unit, ...], sharded: bool
) -> Iterator[str]:
    slots = holding.weight_slots
    present = {} if sharded else {slot: owner for owner, slot in slots.items()}
    for action in actions:
        owner = units[action.unit].owner
        if action.kind is Kind.GATHER:
            if present.get(slots[owner]) == owner:
                yield f"{_name(action)} is needless"
            present[slots[owner]] = owner
        elif reads_weights(action, units) and present.get(slots[owner]) != owner:
            yield f"{_name(action)} doesn't find its weights in slot {slots[owner]}"


def _gradient_faults(
    actions: tuple[Action, ...], holding: Holding, units: tuple[Unit, ...], training: bool
) -> Iterator[str]:
    slots = holding.gradient_slots if training else {}
    claimed: dict[int, int] = {}
    reduced = set()
    for action in actions:
        owner = units[action.unit].owner
        if action.kind in (Kind.CLAIM, Kind.REDUCE) and owner not in slots:
            yield f"{_name(action)} has no gradient to act on"
        elif action.kind is Kind.CLAIM:
            if slots[owner] in claimed:
                yield f"{_name(action)} overwrites the gradients of unit {claimed[slots[owner]]}"
            claimed[slots[owner]] = owner
        elif action.kind is Kind.REDUCE:
            if claimed.pop(slots[owner], None) != owner:
                yield f"{_name(action)} follows no claim"
            reduced.add(owner)
        elif owner in slots and writes_gradients(action, len(units) - 1) and claimed.get(slots[owner]) != owner:
            yield f"{_name(action)} writes to a slot that it hasn't claimed"
    unreduced = {*claimed.values(), *(slots.keys() - reduced)}
    yield from (f"the gradients of unit {owner} are never reduced" for owner in sorted(unreduced))


def _deadlocks(schedule: Schedule) -> Iterator[str]:
    """Assume the worst: a transfer blocks its rank until the peer stands at the other end of that very transfer.

    If all get through, then each pair of ranks also agrees on the order of its transfers, and needs no tags.
    """
    queues = [[action for action in reversed(actions) if action.kind in OTHER_END] for actions in schedule.actions]
    moved = True
    while moved:
        moved = False
        for rank, queue in enumerate(queues):
            while queue:
                action = queue[-1]
                if queues[action.peer][-1:] != [Action(OTHER_END[action.kind], action.unit, action.micro_batch, rank)]:
                    break
                queue.pop()
                queues[action.peer].pop()
                moved = True
    for rank, queue in enumerate(queues):
        if queue:
            yield f"rank {rank}: {_name(queue[-1])} waits for rank {queue[-1].peer} forever"
