"""All that the scheduler asks of a model."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Prefill:
    tokens: NDArray[np.int64]
    rows: list[int]  # all of these start with the tokens
    watch: Callable[[Tensor], None] | None = None  # is given the logits after each token, in order, some at a time
    watch_from: int = 0  # the first of those tokens
    reach: int = 0  # the length that these rows may grow to, by which LongRoPE chooses its frequencies


class Decoder(Protocol):
    """A model with numbered rows, each of which remembers one sequence."""

    device: torch.device

    @property
    def cache_bytes(self) -> int: ...

    def reserve(self, row: int, tokens: int) -> bool:
        """Promise a row room for this many tokens in all, or return False and change nothing."""

    def prefill(self, prompts: Sequence[Prefill]) -> Tensor:
        """Fill empty rows. Returns the logits [prompts, vocabulary] that follow each prompt."""

    def prepare(self) -> Hashable | None:
        """Get ready for steps. None if a CUDA graph can't hold them; else a graph is good while this stays the same."""

    def step(self, rows: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Append a token to each of these rows. Returns logits [rows, vocabulary].

        Only a decoder that can be captured is ever given idle entries. Their position is -1, and they change no row.
        """

    def free(self, row: int) -> None: ...
