"""From prompts to text: runs them through a scheduler and decodes what comes back."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from broadloom.errors import BroadloomError
from broadloom.generation.native_decoder import NativeDecoder
from broadloom.generation.prompts import Prompt, check_ids, encode_prompts
from broadloom.generation.sampling import Finish, Sample, Sampling
from broadloom.generation.scheduler import Scheduler
from broadloom.generation.transcript import Reader
from broadloom.generation.transformers_decoder import TransformersDecoder, TransformersModel
from broadloom.model.standalone import Transformer
from broadloom.text import Conversation, Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generation:
    text: str  # new text only, without the stop token or stop string
    token_ids: list[int]  # new tokens only, with the stop token
    finish: Finish
    prompt_tokens: int
    cache_bytes: int  # of the whole batch
    prefill_seconds: float  # its share of the prefill that it was in
    decode_seconds: float  # from its first token to its last
    logprobs: list[float] = field(default_factory=list)  # of each new token at the temperature, before top-k and top-p


@dataclass(frozen=True)
class Update:
    """One new token of one prompt."""

    prompt: int
    text: str  # empty while a character is unfinished, or a stop string may be starting
    result: Generation | None  # comes with the last token


class Generator:
    """A model and its tokenizer. A call's KV cache is freed when the call ends."""

    def __init__(self, model: Transformer | TransformersModel, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.max_positions = model.architecture.context_length

    def generate(
        self, prompts: Sequence[Prompt], batch_size: int = 8, *, samples: int = 1, **sampling: Any
    ) -> list[Generation]:
        """A result for each prompt, in order. `sampling` holds the fields of `Sampling`.

        `samples` is the same as giving each prompt that many times in a row. Either way they share one prefill.
        """
        wanted = self.samples(prompts, Sampling(**sampling), samples)
        results = {update.prompt: update.result for update in self.run(wanted, batch_size)}
        return [result for _, result in sorted(results.items()) if result is not None]

    def stream(
        self, prompts: Sequence[Prompt], batch_size: int = 8, *, samples: int = 1, **sampling: Any
    ) -> Iterator[Update]:
        """Each token as it reaches the host. All prompts are checked before any is run."""
        return self.run(self.samples(prompts, Sampling(**sampling), samples), batch_size, each_token=True)

    def samples(self, prompts: Sequence[Prompt], sampling: Sampling, each: int = 1, first: int = 0) -> list[Sample]:
        """Checked prompts, ready to `run`. Their places, which decide their random numbers, count from `first`."""
        if isinstance(prompts, str | Conversation):
            prompts = [prompts]
        if each < 1:
            raise BroadloomError(f"samples must be at least 1, not {each}.")
        check_ids("stop_tokens", np.asarray(sampling.stop_tokens), self.model.architecture.vocab_size)
        encoded = encode_prompts(prompts, self.tokenizer, self.model.architecture)
        samples: list[Sample] = []
        for index, (prompt, tokens) in enumerate(zip(prompts, encoded, strict=True)):
            own = () if sampling.ignore_end else self.tokenizer.stops(chat=isinstance(prompt, Conversation))
            budget = min(sampling.max_new_tokens, self.max_positions - len(tokens) + 1)
            stops, places = frozenset([*own, *sampling.stop_tokens]), range(index * each, (index + 1) * each)
            samples += [Sample(tokens, sampling, sampling.key(first + place), budget, stops) for place in places]
        return samples

    def run(self, samples: Sequence[Sample], batch_size: int, each_token: bool = False) -> Iterator[Update]:
        """An update as each sample ends, with all of its text, or else one for each token."""
        if batch_size < 1:
            raise BroadloomError(f"batch_size must be at least 1, not {batch_size}.")
        return self._run(samples, min(batch_size, len(samples)), each_token) if samples else iter(())

    def scheduler(
        self, rows: int, max_tokens: int, cache_limit: int | None = None, prefill_tokens: float = math.inf
    ) -> Scheduler:
        if isinstance(self.model, TransformersModel):
            return Scheduler(TransformersDecoder(self.model), rows, prefill_tokens)
        return Scheduler(NativeDecoder(self.model, rows, max_tokens, cache_limit), rows, prefill_tokens)

    def _run(self, samples: Sequence[Sample], rows: int, each_token: bool) -> Iterator[Update]:
        scheduler = self.scheduler(rows, max(len(sample.prompt) + sample.budget - 1 for sample in samples))
        scheduler.waiting += samples
        readers = {sample: (index, Reader(self.tokenizer, sample)) for index, sample in enumerate(samples)}
        while scheduler.busy:
            for sample in scheduler.advance():
                if sample.error:
                    raise sample.error
                index, reader = readers[sample]
                while reader.behind and (each_token or sample.done or sample.sampling.stop):
                    text = reader.read(1 if each_token else None)
                    if reader.finish:
                        scheduler.cancel(sample)
                        result = self._result(reader, reader.finish, scheduler.decoder.cache_bytes)
                        yield Update(index, text if each_token else result.text, result)
                    elif each_token:
                        yield Update(index, text, None)

    def _result(self, reader: Reader, finish: Finish, cache_bytes: int) -> Generation:
        if finish == "context":
            logger.warning("Generation stopped at the model's limit of %d positions.", self.max_positions)
        sample, count = reader.sample, reader.count
        times = sample.prefill_seconds, sample.last_time - sample.first_time
        tokens, logprobs = sample.tokens[:count], sample.logprobs[:count]
        return Generation(reader.transcript.text, tokens, finish, len(sample.prompt), cache_bytes, *times, logprobs)
