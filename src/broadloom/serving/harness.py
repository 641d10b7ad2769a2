"""A generator as a model of EleutherAI's lm-eval. It cuts and frames texts as lm-eval's own `hf` model does."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from broadloom.errors import BroadloomError
from broadloom.generation.generator import Generation
from broadloom.generation.sampling import Sample, Sampling
from broadloom.serving.loading import load_generator
from broadloom.text import Conversation

BATCH_SIZE = 64
NEW_TOKENS = 256  # for a task that doesn't say


@register_model("broadloom")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        pretrained: str,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | str = "auto",
        max_length: int | None = None,
        **others: Any,
    ) -> None:
        super().__init__()
        if others:
            raise BroadloomError(f"This model doesn't take {', '.join(others)}. Its one model argument is max_length.")
        self._generator = load_generator(pretrained, device, precision)
        self._tokenizer = self._generator.tokenizer
        self.batch_size = BATCH_SIZE if str(batch_size).startswith("auto") else int(batch_size)
        self.max_length = max_length or self._generator.max_positions
        self._seed = int(np.random.randint(2**31))  # lm-eval's --seed has set it

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.end_token

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.config_ids(chat=False)["bos_token_id"]
        return start if isinstance(start, int) else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.fingerprint

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens, start = self._tokenizer.encode(string, special_tokens=False), self._tokenizer.start_tokens
        return tokens if add_special_tokens is False or tokens[: len(start)] == start else start + tokens

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if add_generation_prompt:
            return self._tokenizer.chat.prompt(Conversation(chat_history))
        return self._tokenizer.chat.prompt(Conversation(chat_history[:-1])) + chat_history[-1]["content"]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        prompts = [(context + continuation)[-self.max_length - 1 : -1] for _, context, continuation in requests]
        samples = self._generator.samples(prompts, Sampling(max_new_tokens=1, temperature=0, seed=0))
        for sample, (*_, continuation) in zip(samples, requests, strict=True):
            if len(continuation) > self.max_length:
                raise BroadloomError(f"An answer has {len(continuation):,} tokens, but only {self.max_length:,} fit.")
            sample.alternatives, sample.targets = 1, np.array(continuation, np.int64)
        results = [(0.0, True)] * len(samples)
        for index, _ in self._run(samples, "Scoring", disable_tqdm):
            scores, key = samples[index].target_scores, requests[index][0]
            greedy = [score.alternatives[0][0] for score in scores] == requests[index][2]
            results[index] = sum(score.logprob for score in scores), greedy
            scores.clear()
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[index])
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        pairs: list[Any] = [(None, *make_disjoint_window(window)) for own in windows for window in own]
        scores = iter(self._loglikelihood_tokens(pairs, disable_tqdm))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        samples: list[Sample] = []
        for place, (context, options) in enumerate(request.args for request in requests):
            sampling = self._sampling(dict(normalize_gen_kwargs(options, NEW_TOKENS)))
            if (room := self.max_length - sampling.max_new_tokens) < 1:
                raise BroadloomError(
                    f"The task asks for {sampling.max_new_tokens:,} new tokens, so no prompt fits among "
                    f"{self.max_length:,}. Lower it with --gen_kwargs max_gen_toks=N."
                )
            prompt = self.tok_encode(context)[-room:] or [self.prefix_token_id]
            samples += self._generator.samples([prompt], sampling, first=place)
        texts = [""] * len(samples)
        for index, result in self._run(samples, "Generating", disable_tqdm):
            texts[index] = result.text
            self.cache_hook.add_partial("generate_until", requests[index].args, result.text)
        return texts

    def _sampling(self, options: dict[str, Any]) -> Sampling:
        sampling = Sampling(
            max_new_tokens=options.pop("max_gen_toks"),
            temperature=options.pop("temperature", 1.0) if options.pop("do_sample") else 0,
            top_k=options.pop("top_k", None) or None,
            top_p=options.pop("top_p", 1.0),
            seed=self._seed,
            stop=[stop for stop in options.pop("until") if stop],
        )
        if others := options.keys() - {"temperature"}:
            raise BroadloomError(
                f"The task's generation_kwargs have {', '.join(sorted(others))}, which isn't supported."
            )
        return sampling

    def _run(self, samples: list[Sample], label: str, quiet: bool) -> Iterator[tuple[int, Generation]]:
        for update in tqdm(self._generator.run(samples, self.batch_size), label, len(samples), disable=quiet):
            yield update.prompt, update.result
