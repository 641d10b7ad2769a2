"""What a layer asks of a device and its links. The planner sums these, and turns them into seconds and bytes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from operator import add, attrgetter, mul, sub
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from broadloom.spec.parameters import Parameter

# Below this share of targets, picking them out costs less than the head's work on the other tokens.
SPARSE_TARGETS = 0.95


@dataclass(frozen=True, slots=True)
class Load:
    """Arithmetic, memory traffic and launches. Time is a weighted sum of these."""

    flops: float = 0  # in bf16 or fp32 matmuls
    fp8_flops: float = 0
    dense_attention_flops: float = 0  # with a causal mask alone
    sparse_attention_flops: float = 0  # with a pattern, a window or a cap
    pairs: float = 0  # of a query and a key, for each pass of the softmax
    operand_bytes: float = 0  # moved by matmuls, and mostly hidden behind their arithmetic
    streamed_bytes: float = 0  # moved by kernels that do little else
    launches: float = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(add, amounts(self), amounts(other)))

    def __sub__(self, other: "Load") -> "Load":
        return Load(*map(sub, amounts(self), amounts(other)))

    def seconds(self, rates: "Load") -> float:
        """`rates` has the seconds that one of each takes."""
        return sum(map(mul, amounts(self), amounts(rates)))


amounts = attrgetter(*(field.name for field in fields(Load)))


class Exchange(NamedTuple):
    """A collective inside a pass. The backward pass makes the same one the other way."""

    group: Literal["tensor", "context"]  # tensor ranks gather or sum, and context ranks trade
    size: int  # bytes of the whole tensor


class Part(StrEnum):
    """Under expert parallelism a block runs in parts, and the schedule has all-to-alls between them."""

    ROUTING = "routing"  # all up to the choice of experts
    SHARED = "shared expert"
    EXPERTS = "experts"
    SUM = "sum"  # of each token's results. It reads no weight


@dataclass(frozen=True, slots=True)
class Cost:
    """Of one micro-batch on one rank."""

    forward: Load = Load()
    backward: Load = Load()  # without the matmuls for the weights' gradients
    weight_gradient: Load = Load()
    kept: int = 0  # bytes, from the forward pass to the backward pass
    deferred: int = 0  # bytes, from the backward pass to the weights' gradients
    passing: int = 0  # the most bytes that come and go within a pass
    exchanges: tuple[Exchange, ...] = ()
    parts: tuple[tuple[Part, "Cost"], ...] = ()  # the shares of the above that lie after the routing
    dispatched: int = 0  # bytes of each all-to-all between the parts
    output: Load = Load()  # the share of `forward` that only makes the unit's output

    @property
    def recomputation(self) -> Load:
        return self.forward - self.output

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(add, _terms(self), _terms(other)))


_terms = attrgetter(*(field.name for field in fields(Cost)))


@dataclass(frozen=True)
class Operand:
    """How the backward pass gets a matmul's input back. By default the matmul keeps it."""

    shared: bool = False  # the op that made it keeps it anyway
    remade_from: float = 0  # under `recompute_activations`, it is made again from this many values a token
    recast: bool = False  # in FP8, the op that made it casts it again


@dataclass(frozen=True)
class Scoring:
    """What an objective adds to the head's work."""

    picks_targets: bool = False  # only some tokens are scored, so their features are copied out
    width: int = 0  # of the features of a second set of logits, if there is one
    sweeps: int = 0  # over those logits
    beside: bool = False  # both sets exist at once
    cross_entropy: bool = True  # only its gradient goes back in FP8


class Contents(NamedTuple):
    """What rows hold. It changes their time, while memory is always planned for the worst."""

    documents: tuple[int, ...]  # lengths, each of which stands for an equal share of the tokens
    scored: float = 1.0  # the share of the tokens that goes through the head
    filled: float = 1.0  # and the share that isn't padding

    def per_token(self, work: Callable[[NDArray[np.int64]], float]) -> float:
        """Given the work for documents of some lengths."""
        return sum(work(np.array([length])) / length for length in self.documents) / len(self.documents)


@dataclass(frozen=True)
class Usage:
    """How a layer is run."""

    parameters: Mapping[str, Parameter]  # by the names that the layer gives them, with adapters and what is frozen
    tokens: int  # of a context rank
    sequence_length: int
    contents: Contents
    hidden_size: int
    element: int  # bytes of an activation
    tensor: int = 1
    context: int = 1
    expert: int = 1
    float8: bool = False
    hopper: bool = False  # its kernels for attention need other memory
    recompute_activations: bool = False
    slice_tokens: int | None = None  # of the feed-forward part
    training: bool = True
    scoring: Scoring = Scoring()
    operand: Operand = Operand()  # the layer's input

    def size(self, width: float) -> int:
        """The bytes of so many activations for each token."""
        return int(width * self.tokens * self.element)

    def streamed(self, width: float, launches: int) -> Load:
        return Load(streamed_bytes=width * self.tokens * self.element, launches=launches)

    def across_tensor_ranks(self, count: int) -> tuple[Exchange, ...]:
        """So many gathers or sums of the residual stream."""
        return (Exchange("tensor", self.size(self.hidden_size)),) * count if self.tensor > 1 else ()
