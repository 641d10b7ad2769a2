"""Samples completions from the weights that train, scores them, and packs them into rows."""

import bisect
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from broadloom.comm.agreement import exchange, unhurried
from broadloom.config.schema import Config
from broadloom.data.prompts import Prompt
from broadloom.data.rows import IGNORED, Rows
from broadloom.engine.engine import Engine
from broadloom.errors import BroadloomError, RewardError
from broadloom.generation.generator import Generation, Generator
from broadloom.generation.sampling import Sampling
from broadloom.generation.whole import whole_model
from broadloom.spec.objectives import MOST_DECODED
from broadloom.text import Tokenizer
from broadloom.training.rewards.calling import Completion, Reward


@dataclass(frozen=True)
class Rollouts:
    """The samples of all ranks. Those of one prompt, which are a group, are neighbours."""

    prompts: list[Prompt]  # of each sample
    tokens: NDArray[np.int64]  # [samples, max_new_tokens], as they were drawn, with the stop token
    logprobs: NDArray[np.float32]  # the sampler's, of those tokens
    lengths: NDArray[np.int64]
    cut_off: NDArray[np.bool_]
    scores: dict[str, NDArray[np.float64]]  # by reward function
    rewards: NDArray[np.float64]  # their weighted sums
    seconds: dict[str, float]  # of the slowest rank
    own: list[Generation]  # what this rank drew. The first rank drew the first group

    def metrics(self) -> dict[str, float]:
        """Means over the samples."""
        each = {f"reward/{name}": scores for name, scores in self.scores.items()}
        columns: dict[str, NDArray[Any]] = {
            "reward": self.rewards,
            **each,
            "completion_tokens": self.lengths,
            "cut_off": self.cut_off,
        }
        return {name: float(np.mean(column)) for name, column in columns.items()}

    def spreads(self) -> dict[str, float]:
        columns = {"reward_std": self.rewards} | {f"reward_std/{name}": each for name, each in self.scores.items()}
        deviations = {name: float(column.std(ddof=1)) for name, column in columns.items()}
        return deviations | {"longest_completion": int(self.lengths.max())}


class RolloutSampler:
    def __init__(self, config: Config, engine: Engine, tokenizer: Tokenizer, rewards: Sequence[Reward]) -> None:
        self._engine, self._tokenizer, self._rewards = engine, tokenizer, rewards
        self._settings, self._seed = config.grpo, config.seed

    def sample(self, prompts: list[Prompt], first: int, each: int, temperature: float) -> Rollouts:
        """All ranks call this together, and share the prompts out. `first` is the first prompt's number in the run.

        A sample's random numbers depend only on its place in the run, and so on neither the layout nor a restart.
        """
        host = self._engine.world.host
        share = -(-len(prompts) // host.size)
        start = min(host.rank * share, len(prompts))
        own = [prompt for prompt in prompts[start : start + share] for _ in range(each)]
        sampling = Sampling(max_new_tokens=self._settings.max_new_tokens, temperature=temperature, seed=self._seed)
        generator = Generator(whole_model(self._engine), self._tokenizer)
        results: list[Generation] = []
        with unhurried(host):  # no collective runs until every rank has ended
            try:
                results, outcome = self._draw_and_score(generator, own, sampling, (first + start) * each)
            except BroadloomError as error:
                if host.size == 1:
                    raise
                outcome = {"error": str(error), "of_reward": isinstance(error, RewardError)}
        outcomes = exchange(host, outcome)
        for failed in filter(lambda one: "error" in one, outcomes):
            raise (RewardError if failed["of_reward"] else BroadloomError)(failed["error"])
        return self._gather([prompt for prompt in prompts for _ in range(each)], outcomes, results, start * each)

    def _gather(
        self, prompts: list[Prompt], outcomes: list[dict[str, Any]], own: list[Generation], start: int
    ) -> Rollouts:
        """`prompts` has each sample's, and this rank's samples begin at `start`."""
        table = np.zeros((2, len(prompts), self._settings.max_new_tokens), np.float32)  # a token's id is exact in fp32
        for place, result in enumerate(own, start):
            table[:, place, : len(result.token_ids)] = result.token_ids, result.logprobs
        self._engine.world.host.sum(torch.from_numpy(table))
        lengths, cut_off, *scores = np.array([row for one in outcomes for row in one["samples"]], np.float64).T
        return Rollouts(
            prompts=prompts,
            tokens=table[0].astype(np.int64),
            logprobs=table[1],
            lengths=lengths.astype(np.int64),
            cut_off=cut_off.astype(bool),
            scores={reward.name: column for reward, column in zip(self._rewards, scores, strict=True)},
            rewards=np.sum([reward.weight * column for reward, column in zip(self._rewards, scores, strict=True)], 0),
            seconds={key: max(one[key] for one in outcomes) for key in ("sampling_seconds", "reward_seconds")},
            own=own,
        )

    def _draw_and_score(
        self, generator: Generator, prompts: list[Prompt], sampling: Sampling, first: int
    ) -> tuple[list[Generation], dict[str, Any]]:
        if generator.model.device.type == "cuda":
            torch.cuda.synchronize()  # or the last update would count as sampling
        started = time.perf_counter()
        samples = generator.samples([prompt.tokens for prompt in prompts], sampling, first=first)
        pairs = zip(samples, prompts, strict=True)
        samples = [replace(sample, stops=frozenset(self._tokenizer.stops(prompt.is_chat))) for sample, prompt in pairs]
        ended = {update.prompt: update.result for update in generator.run(samples, MOST_DECODED)}
        results = [result for _, result in sorted(ended.items()) if result]
        sampled = time.perf_counter()
        completions = [Completion(p, result.text, result.token_ids) for p, result in zip(prompts, results, strict=True)]
        minutes = self._settings.reward_timeout_minutes
        scores = [reward.scores(completions, minutes) for reward in self._rewards if completions]
        facts = [len(one.token_ids) for one in results], [one.finish != "stop_token" for one in results]
        seconds = {"sampling_seconds": sampled - started, "reward_seconds": time.perf_counter() - sampled}
        return results, {"samples": list(zip(*facts, *scores, strict=True)), **seconds}


class PackedRollouts:
    """Rows that hold some samples whole, each after its prompt. Only the sampled tokens are targets."""

    pairs, fingerprint = 0, ""

    def __init__(self, rollouts: Rollouts, kept: Sequence[int], sequence_length: int) -> None:
        self._rollouts, self._width = rollouts, sequence_length
        sizes = {sample: len(rollouts.prompts[sample].tokens) + int(rollouts.lengths[sample]) - 1 for sample in kept}
        self._rows: list[list[int]] = [[]]
        rooms = [(sequence_length, 0)]  # and their rows, in order
        for sample in sorted(sizes, key=sizes.__getitem__, reverse=True):  # each goes where it fits most tightly
            if rooms[-1][0] < sizes[sample]:
                rooms.append((sequence_length, len(self._rows)))
                self._rows.append([])
            room, row = rooms.pop(bisect.bisect_left(rooms, (sizes[sample], 0)))
            self._rows[row].append(sample)
            bisect.insort(rooms, (room - sizes[sample], row))
        self.length = len(self._rows)

    def read(self, start: int, stop: int) -> Rows:
        tokens, labels, positions, origins = (np.full((stop - start, self._width), x) for x in (0, IGNORED, 0, -1))
        rollouts = self._rollouts
        for line, row in enumerate(range(start, stop)):
            end = 0
            for sample in self._rows[row] if row < self.length else ():
                prompt, drawn = rollouts.prompts[sample].tokens, rollouts.tokens[sample, : rollouts.lengths[sample]]
                begin, end = end, end + len(prompt) + len(drawn) - 1
                tokens[line, begin:end] = np.concatenate([prompt, drawn[:-1]])
                positions[line, begin:end] = np.arange(end - begin)
                labels[line, end - len(drawn) : end] = drawn
                origins[line, end - len(drawn) : end] = sample * rollouts.tokens.shape[1] + np.arange(len(drawn))
            positions[line, end:] = np.arange(self._width - end)
        return Rows(tokens, labels, positions, origins=origins)
