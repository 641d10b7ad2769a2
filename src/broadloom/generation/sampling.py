"""What is asked of a sample, and what it has become so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from broadloom.errors import BroadloomError

Finish = Literal["stop_token", "stop_text", "max_new_tokens", "context"]
MAX_ALTERNATIVES = 20


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.8  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None  # None differs each time
    stop: Sequence[str] = ()  # texts that end a generation, and are left out of it
    stop_tokens: Sequence[int] = ()  # besides the model's own
    ignore_end: bool = False  # go on past the model's own stop tokens

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        for name, is_valid, rule in [
            ("max_new_tokens", self.max_new_tokens >= 1, "at least 1"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k is None or self.top_k >= 1, "at least 1"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
            ("stop", all(self.stop), "texts that aren't empty"),
        ]:
            if not is_valid:
                raise BroadloomError(f"{name} must be {rule}, not {getattr(self, name)!r}.")

    @property
    def truncates(self) -> bool:
        """Whether some tokens are left out of the draw."""
        return self.temperature > 0 and (self.top_k is not None or self.top_p < 1)

    def key(self, place: int) -> int:
        """Each place among the prompts has its own random numbers, so a sample doesn't depend on the batch."""
        return int(np.random.SeedSequence(self.seed, spawn_key=(place,)).generate_state(1, np.uint64).view(np.int64)[0])


class Score(NamedTuple):
    """The model's own log-probabilities at one position, whatever the sampling settings."""

    logprob: float  # of the token that stands there
    alternatives: list[tuple[int, float]]  # the likeliest tokens, best first


@dataclass(eq=False)
class Sample:
    """One continuation of one prompt. The scheduler fills in the fields from `tokens` on."""

    prompt: NDArray[np.int64]
    sampling: Sampling
    key: int
    budget: int  # new tokens
    stops: frozenset[int]
    alternatives: int | None = None  # if set, each new token gets a `Score` with this many
    targets: NDArray[np.int64] | None = None  # so does each of these, as if it followed one of the prompt's last tokens

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the sampling temperature, before top-k and top-p
    scores: list[Score] = field(default_factory=list)
    target_scores: list[Score] = field(default_factory=list)
    finish: Finish | None = None
    error: BroadloomError | None = None
    cancelled: bool = False
    prefill_seconds: float = 0.0  # its share of the prefill that it was in
    first_time: float = 0.0  # when the host saw its first token
    last_time: float = 0.0

    @property
    def done(self) -> bool:
        return self.finish is not None or self.error is not None or self.cancelled
