"""Add gathers, claims and reduces to a rank's computation, whatever its order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from broadloom.plan.schedule.actions import ALL_TO_ALLS, Action, Holding, Kind
from broadloom.spec.cost import Part
from broadloom.spec.units import Unit

_AWAITED = (Kind.SEND_ACTIVATION, Kind.SEND_GRADIENT, *ALL_TO_ALLS)


def reads_weights(action: Action, units: tuple[Unit, ...]) -> bool:
    backward = action.kind is Kind.BACKWARD and units[action.unit].layer.backward_reads_weights
    return (backward or action.kind in (Kind.FORWARD, Kind.RECOMPUTE)) and action.part is not Part.SUM


def writes_gradients(action: Action, head: int) -> bool:
    """In training, and if the unit has trained weights."""
    backward = action.kind in (Kind.BACKWARD, Kind.WEIGHT_GRADIENT) and action.part is not Part.SUM
    return backward or (action.kind is Kind.FORWARD and action.unit == head)


@dataclass
class _Stay:
    """One owner's time in a slot, as positions in the rank's computation."""

    owner: int
    free: int  # the first at which the owner before it is done
    first: int
    last: int


def add_slot_actions(
    work: list[Action], holding: Holding, units: tuple[Unit, ...], gathers: bool, training: bool
) -> tuple[Action, ...]:
    # At one position, gathers go first: compute waits for a gather soon, and for a reduce only a unit later.
    before: defaultdict[int, list[Action]] = defaultdict(list)
    if gathers:
        stays = _stays(work, holding.weight_slots, units, lambda action: reads_weights(action, units))
        for position, owner in _prefetches(stays):
            before[position].append(Action(Kind.GATHER, owner))
    if training:
        head = len(units) - 1
        stays = _stays(work, holding.gradient_slots, units, lambda action: writes_gradients(action, head))
        for stay in stays:
            before[_after(work, stay.last)].append(Action(Kind.REDUCE, stay.owner))
        for stay in stays:
            before[stay.first].append(Action(Kind.CLAIM, stay.owner))
        # A tied head's norm can be trained while the table is frozen. Then the first rank only has zeros to add.
        for owner in sorted(holding.gradient_slots.keys() - {stay.owner for stay in stays}):
            before[len(work)] += [Action(Kind.CLAIM, owner), Action(Kind.REDUCE, owner)]
    actions: list[Action] = []
    for position, action in enumerate(work):
        actions += before.get(position, ())
        actions.append(action)
    return (*actions, *before[len(work)])


def _stays(
    work: list[Action], slots: Mapping[int, int], units: tuple[Unit, ...], uses: Callable[[Action], bool]
) -> list[_Stay]:
    """An owner stays until another needs its slot. The stays come in the order of their first use."""
    stays: list[_Stay] = []
    present: dict[int, _Stay] = {}
    for position, action in enumerate(work):
        owner = units[action.unit].owner
        if owner not in slots or not uses(action):
            continue
        stay = present.get(slots[owner])
        if stay and stay.owner == owner:
            stay.last = position
        else:
            stays.append(_Stay(owner, _after(work, stay.last) if stay else 0, position, position))
            present[slots[owner]] = stays[-1]
    return stays


def _after(work: list[Action], position: int) -> int:
    """The next position, but behind a send or an all-to-all: computation waits for those sooner."""
    position += 1
    while position < len(work) and (work[position].kind in _AWAITED or _leads_to_dispatch(work[position])):
        position += 1
    return position


def _leads_to_dispatch(action: Action) -> bool:
    return action.kind is Kind.BACKWARD and action.part is Part.SUM


def _prefetches(stays: list[_Stay]) -> Iterator[tuple[int, int]]:
    """Gather in the order of need, each as soon as its slot is free.

    At most two go between two computations, so that launching them never holds up the device.
    """
    previous = before_that = -1
    for stay in stays:
        before_that, previous = previous, max(stay.free, previous, before_that + 1)
        yield previous, stay.owner
