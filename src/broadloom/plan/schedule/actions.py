"""A schedule as data: which units and slots each pipeline rank has, and the actions that it takes in a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from broadloom.spec.cost import Part


class Kind(StrEnum):
    GATHER = "gather"
    """Fill the unit's weight slot, on the side stream, once every action before this one is done with the slot."""

    CLAIM = "claim"
    """Take the unit's gradient slot, once the last reduce has read it. The next gradients overwrite it."""

    FORWARD = "forward"
    """Run a micro-batch through the unit. In training, the head also makes all its gradients here."""

    RECOMPUTE = "recompute"
    """A part's forward pass again. A unit that isn't split does this inside its backward."""

    BACKWARD = "backward"
    """The gradient of the unit's input, and of its weights, unless their products are `deferred`. Not for the head."""

    WEIGHT_GRADIENT = "weight gradient"
    """The products that a backward deferred. They need the gradient slot, and not the weights."""

    REDUCE = "reduce"
    """Sum the gradient slot into the ranks' shards, on the side stream. With one shard, it only closes the claim."""

    SEND_ACTIVATION = "send activation"
    RECEIVE_ACTIVATION = "receive activation"
    SEND_GRADIENT = "send gradient"
    RECEIVE_GRADIENT = "receive gradient"
    """All four start a transfer and go on. `unit` is the one after the border; whoever uses a received tensor waits."""

    DISPATCH = "dispatch"
    COMBINE = "combine"
    DISPATCH_GRADIENT = "dispatch gradient"
    COMBINE_GRADIENT = "combine gradient"
    """All four start an all-to-all between expert ranks and go on: to the experts, or back. The next part waits."""


COMPUTATIONS = (Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHT_GRADIENT)
ALL_TO_ALLS = (Kind.DISPATCH, Kind.COMBINE, Kind.DISPATCH_GRADIENT, Kind.COMBINE_GRADIENT)


@dataclass(frozen=True, slots=True)
class Action:
    kind: Kind
    unit: int  # for a gather, claim or reduce, the owner of the weights
    micro_batch: int = -1
    peer: int = -1  # the pipeline rank at the other end of a transfer
    deferred: bool = False
    part: Part | None = None  # of a split block; None is a whole unit


@dataclass(frozen=True)
class Holding:
    """What one pipeline rank runs and stores. Training and evaluation share it.

    Slots are numbered from 0, and each is as large as its largest unit. They are keyed by the owners of weights, so a
    rank with a tied head has unit 0's. With one shard, every owner has slots of its own, which are its shards.
    """

    units: tuple[int, ...]
    weight_slots: Mapping[int, int]
    gradient_slots: Mapping[int, int]  # only owners with trained weights


@dataclass(frozen=True)
class Placement:
    stages: tuple[range, ...]  # of units; stage s is on pipeline rank s % len(holdings)
    holdings: tuple[Holding, ...]
    first_trained: int  # no gradient flows into this unit's input, and no unit before it has a backward
    recomputed: frozenset[int]  # units that keep only their input, and run forward again inside their backward
    work: tuple[float, ...]  # each unit's forward FLOPs for a token, by which stages are balanced and transfers ordered
    parts: Mapping[int, tuple[Part, ...]]  # of the blocks that are split, since their experts lie on several ranks


@dataclass(frozen=True)
class Schedule:
    placement: Placement
    micro_batches: int
    training: bool  # otherwise only gathers, forwards and their transfers
    actions: tuple[tuple[Action, ...], ...]  # for each pipeline rank
