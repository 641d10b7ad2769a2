"""Cut the passes of blocks with experts into parts, and put other work beside the all-to-alls between them.

That work is the shared expert, the products for the weights' gradients, and in a wave the next micro-batch.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from broadloom.plan.schedule.actions import COMPUTATIONS, Action, Kind, Placement
from broadloom.spec.cost import Part
from broadloom.spec.units import Unit

Leg = list[Action]
"""What a pass can do before it has to wait for an all-to-all."""


def add_all_to_alls(work: list[Action], placement: Placement, units: tuple[Unit, ...]) -> list[Action]:
    """The expert ranks of a stage all take the same actions, so their all-to-alls match."""
    if not placement.parts:
        return work
    actions: list[Action] = []
    for action in _interleaved(work, placement):
        actions.append(action)
        if action.kind is Kind.COMBINE_GRADIENT:
            _put_off_products(actions, -2, units)
        elif action.kind is Kind.DISPATCH_GRADIENT:
            _put_off_products(actions, -3, units)  # the sum between them has none
    return actions


def _put_off_products(actions: list[Action], index: int, units: tuple[Unit, ...]) -> None:
    """If that action is a part's backward, its products move behind the all-to-all that has just been started."""
    action = actions[index]
    if action.kind is Kind.BACKWARD and action.part and units[action.unit].trained and not action.deferred:
        actions[index] = replace(action, deferred=True)
        actions.append(replace(action, kind=Kind.WEIGHT_GRADIENT))


def _interleaved(work: list[Action], placement: Placement) -> Iterator[Action]:
    """Two micro-batches of a wave take turns, a leg at a time. Not in a pipeline, whose stages may share slots."""
    at_once = 2 if len(placement.holdings) == 1 else 1
    begun: deque[tuple[Action, list[Leg]]] = deque()

    def turn() -> Leg:
        action, (leg, *rest) = begun.popleft()
        begun.extend([(action, rest)] if rest else [])
        return leg

    for action in work:
        while len(begun) == at_once or any(
            a.micro_batch == action.micro_batch or a.kind != action.kind for a, _ in begun
        ):
            yield from turn()
        begun.appendleft((action, _legs(action, placement)))
        yield from turn()
    while begun:
        yield from turn()


def _legs(action: Action, placement: Placement) -> list[Leg]:
    if action.kind not in COMPUTATIONS or action.unit not in placement.parts:
        return [[action]]

    def step(kind: Kind, part: Part | None = None) -> Leg:
        deferred = action.deferred and kind is Kind.BACKWARD and part is not Part.SUM
        is_there = part is None or part in placement.parts[action.unit]
        is_there &= kind is not Kind.RECOMPUTE or action.unit in placement.recomputed
        return [Action(kind, action.unit, action.micro_batch, deferred=deferred, part=part)] * is_there

    own = action.kind
    if own is Kind.WEIGHT_GRADIENT:
        return [step(own, Part.SHARED) + step(own, Part.EXPERTS) + step(own, Part.ROUTING)]
    if own is Kind.FORWARD:
        return [
            step(own, Part.ROUTING) + step(Kind.DISPATCH) + step(own, Part.SHARED),
            step(own, Part.EXPERTS) + step(Kind.COMBINE),
            step(own, Part.SUM),
        ]
    again = step(Kind.RECOMPUTE, Part.ROUTING)
    shared = step(Kind.RECOMPUTE, Part.SHARED) + step(own, Part.SHARED)
    return [
        again + step(Kind.DISPATCH) * len(again) + step(own, Part.SUM) + step(Kind.DISPATCH_GRADIENT) + shared,
        step(Kind.RECOMPUTE, Part.EXPERTS) + step(own, Part.EXPERTS) + step(Kind.COMBINE_GRADIENT),
        step(own, Part.ROUTING),
    ]
