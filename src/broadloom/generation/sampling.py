"""How the next token is chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from broadloom.errors import BroadloomError

NOT_FINITE = -1  # stands for a token where the logits hold NaN or infinity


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

    def randomness(self, prompt: int, device: torch.device) -> torch.Generator:
        """Each prompt draws from its own stream, so its sample doesn't depend on the rest of the batch."""
        seed = np.random.SeedSequence(self.seed, spawn_key=(prompt,)).generate_state(1, np.uint64)[0]
        return torch.Generator(device).manual_seed(int(seed))

    def choose(self, logits: Tensor, streams: Sequence[torch.Generator | None]) -> Tensor:
        """A token for each row of logits [rows, vocabulary]. A row with no stream is idle."""
        highest, tokens = logits.max(dim=-1)
        if self.temperature > 0:
            # Whichever token's exponential clock, run at the rate of its probability, rings first is a fair sample.
            clocks = torch.ones_like(logits)
            for clock, stream in zip(clocks, streams, strict=True):
                if stream is not None:
                    clock.exponential_(generator=stream)
            tokens = (self.probabilities(logits) / clocks.clamp_(min=1e-30)).argmax(dim=-1)
        return torch.where(highest.isfinite(), tokens, NOT_FINITE)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p, as transformers orders them."""
        logits = (logits - logits.amax(dim=-1, keepdim=True)) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p == 1:
            return logits.softmax(dim=-1)
        best, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        if self.top_p < 1:
            shares = best.softmax(dim=-1)
            best[..., 1:].masked_fill_(shares.cumsum(dim=-1)[..., :-1] >= self.top_p, -torch.inf)
        return torch.zeros_like(logits).scatter_(-1, tokens, best.softmax(dim=-1))
