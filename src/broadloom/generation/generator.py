"""The generation loop. Each row of the batch takes the next prompt as soon as it has finished its last."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from broadloom.errors import BroadloomError
from broadloom.generation.decoder import Decoder
from broadloom.generation.sampling import NOT_FINITE, Sampling
from broadloom.generation.transcript import Transcript
from broadloom.model.standalone import Transformer
from broadloom.text import Conversation, Tokenizer

log = logging.getLogger(__name__)

Prompt = str | Conversation | Sequence[int] | NDArray[np.integer[Any]]
Finish = Literal["stop_token", "stop_text", "max_new_tokens", "context"]


@dataclass(frozen=True)
class Generation:
    text: str  # new text only, without the stop token or stop string
    token_ids: list[int]  # new tokens only, with the stop token
    finish: Finish
    prompt_tokens: int
    cache_bytes: int  # of the whole batch
    prefill_seconds: float
    decode_seconds: float  # from its first token to its last


@dataclass(frozen=True)
class Update:
    """One new token of one prompt."""

    prompt: int
    text: str  # empty while a character is unfinished, or a stop string may be starting
    result: Generation | None  # comes with the last token


@dataclass(frozen=True)
class _Request:
    index: int
    tokens: NDArray[np.integer[Any]]
    budget: int  # new tokens
    stops: frozenset[int]


@dataclass
class _Row:
    request: _Request
    transcript: Transcript
    randomness: torch.Generator
    times: list[float]  # before the prefill, and at each token
    tokens: list[int] = field(default_factory=list)


class Generator:
    """A loaded model and its tokenizer."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        rope = model.architecture.rope
        # With YaRN, a config may give the length before the stretch.
        stretched = int(rope.original_positions * rope.factor) if rope.kind == "yarn" else 0
        self.max_positions = max(model.architecture.max_positions, stretched)

    def generate(self, prompts: Sequence[Prompt], batch_size: int = 8, **sampling: Any) -> list[Generation]:
        """A result for each prompt, in order. `sampling` holds the fields of `Sampling`."""
        results = {update.prompt: update.result for update in self.stream(prompts, batch_size, **sampling)}
        return [result for _, result in sorted(results.items()) if result is not None]

    def stream(self, prompts: Sequence[Prompt], batch_size: int = 8, **sampling: Any) -> Iterator[Update]:
        """Each token as it is chosen. All prompts are checked before any is run."""
        settings = Sampling(**sampling)
        if isinstance(prompts, str | Conversation):
            prompts = [prompts]
        if batch_size < 1:
            raise BroadloomError(f"batch_size must be at least 1, not {batch_size}.")
        self._check_ids("stop_tokens", np.asarray(settings.stop_tokens))
        requests = [self._request(index, prompt, settings, len(prompts)) for index, prompt in enumerate(prompts)]
        return self._run(deque(requests), min(batch_size, len(requests)), settings) if requests else iter(())

    def _run(self, waiting: deque[_Request], batch: int, sampling: Sampling) -> Iterator[Update]:
        device = self.model.device
        # The last token is chosen but never fed back, so it needs no room.
        decoder = Decoder(self.model, batch, max(len(request.tokens) + request.budget - 1 for request in waiting))
        rows: list[_Row | None] = [None] * batch
        logits = torch.zeros(batch, self.model.architecture.vocab_size, device=device)
        while True:
            for index in range(batch):
                if rows[index] is None and waiting:
                    request = waiting.popleft()
                    transcript = Transcript(self.tokenizer, request.tokens[-8:].tolist(), sampling.stop)
                    rows[index] = _Row(
                        request, transcript, sampling.randomness(request.index, device), [time.monotonic()]
                    )
                    decoder.reset(index)
                    logits[index] = decoder.prefill(index, torch.from_numpy(request.tokens.astype(np.int64)))
            tokens = sampling.choose(logits, [row.randomness if row else None for row in rows])
            for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
                if row is not None:
                    update = self._advance(row, token, sampling, decoder.cache_bytes)
                    if update.result is not None:
                        rows[index] = None
                        decoder.reset(index)  # an idle row still takes steps, and must not run out of room
                    yield update
            if any(rows):
                logits = decoder.step(tokens.clamp(min=0))
            elif not waiting:
                return

    def _advance(self, row: _Row, token: int, sampling: Sampling, cache_bytes: int) -> Update:
        request, transcript = row.request, row.transcript
        if token == NOT_FINITE:
            raise BroadloomError("The model's logits aren't finite. Its weights are damaged, or its run had diverged.")
        row.tokens.append(token)
        row.times.append(time.monotonic())
        is_stop = token in request.stops
        text = "" if is_stop else transcript.add(token)
        if not (is_stop or transcript.stopped or len(row.tokens) == request.budget):
            return Update(request.index, text, None)

        text += transcript.close()
        finish: Finish = "max_new_tokens" if request.budget == sampling.max_new_tokens else "context"
        finish = "stop_text" if transcript.stopped else "stop_token" if is_stop else finish
        if finish == "context":
            log.warning("Generation stopped at the model's limit of %d positions.", self.max_positions)
        prefill, decode = row.times[1] - row.times[0], row.times[-1] - row.times[1]
        result = Generation(transcript.text, row.tokens, finish, len(request.tokens), cache_bytes, prefill, decode)
        return Update(request.index, text, result)

    def _request(self, index: int, prompt: Prompt, sampling: Sampling, count: int) -> _Request:
        name = "The prompt" if count == 1 else f"Prompt {index + 1}"
        tokens = np.asarray(self._encode(name, prompt))
        if len(tokens) == 0:
            raise BroadloomError(
                f"{name} is empty, and this tokenizer has no start token. Give some text to go on from."
            )
        if len(tokens) > self.max_positions:
            raise BroadloomError(
                f"{name} has {len(tokens):,} tokens, but the model allows {self.max_positions:,} "
                "(its max_position_embeddings). Shorten it."
            )
        self._check_ids(name, tokens)
        own = () if sampling.ignore_end else self.tokenizer.stops(chat=isinstance(prompt, Conversation))
        budget = min(sampling.max_new_tokens, self.max_positions - len(tokens) + 1)
        return _Request(index, tokens, budget, frozenset([*own, *sampling.stop_tokens]))

    def _encode(self, name: str, prompt: Prompt) -> Sequence[int] | NDArray[np.integer[Any]]:
        if not isinstance(prompt, Conversation):
            return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not prompt.messages:
            raise BroadloomError(f"{name} has no messages.")
        try:
            return self.tokenizer.encode_chat(prompt)
        except BroadloomError as error:
            raise BroadloomError(f"{name}: {error}") from None

    def _check_ids(self, name: str, ids: NDArray[Any]) -> None:
        size = self.model.architecture.vocab_size
        if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
            raise BroadloomError(f"{name} must be a flat list of token ids, if it isn't text or a Conversation.")
        if ids.size and (ids.min() < 0 or ids.max() >= size):
            stray = ids.min() if ids.min() < 0 else ids.max()
            raise BroadloomError(f"{name} has token {stray}, but the model's vocabulary has only {size:,}.")
