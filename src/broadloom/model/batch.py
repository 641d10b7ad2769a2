"""What the model is told about its input."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from broadloom.attention import LocalStride, attention
from broadloom.ops import Rotation


@dataclass(frozen=True)
class Reach:
    """Which keys one layer's queries read."""

    layer: int
    pattern: LocalStride | None
    window: int | None
    first_kv_head: int  # this rank's first among all the model's, which decides the stripes
    kv_heads: int  # of the whole model


Attend = Callable[[Reach, Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values of shape [tokens, heads, dim] to outputs like the queries."""


@dataclass(frozen=True)
class Documents:
    """Attention within the documents of a micro-batch."""

    count: int
    bounds: Tensor | None  # int32 [count + 1]; None when each row is one document

    def __call__(self, reach: Reach, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.bounds is None:
            q, k, v = (x.unflatten(0, (self.count, -1)) for x in (q, k, v))
        output = attention(
            q,
            k,
            v,
            reach.pattern,
            cu_seqlens=self.bounds,
            window=reach.window,
            kv_head_offset=reach.first_kv_head,
            total_kv_heads=reach.kv_heads,
        )
        return output.flatten(0, -3)


@dataclass(frozen=True)
class Noise:
    """What dropout draws from, so that a token gets the same mask in any layout and when it is recomputed."""

    key: tuple[int, int]  # the seed and the step
    places: Tensor  # int32 [tokens]: each token's place among the step's


@dataclass(frozen=True)
class Batch:
    """Rows laid end to end. Under context parallelism it has this rank's stretch, but `attend` gets all tokens."""

    tokens: Tensor  # int64 [tokens]
    rotation: Rotation
    attend: Attend
    noise: Noise | None = None  # None turns dropout off
