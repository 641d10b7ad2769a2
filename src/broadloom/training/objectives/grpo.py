"""Group relative policy optimisation (arXiv 2402.03300), with DAPO's mean over a step's tokens (arXiv 2503.14476)."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broadloom import ops
from broadloom.data.prompts import prompts_at
from broadloom.data.rows import IGNORED, RowSet
from broadloom.engine.engine import Engine
from broadloom.errors import ConfigError
from broadloom.ops.dispatch import upload
from broadloom.plan.job import Job
from broadloom.report.history import ROLLOUTS_FILE, Answer, Answers
from broadloom.text import Tokenizer
from broadloom.training.batches import DataLoader, MicroBatch
from broadloom.training.logs.journal import record_answers
from broadloom.training.objectives.base import Objective, Outcome, Score, Start, StepData
from broadloom.training.objectives.next_token import NextToken
from broadloom.training.rollouts import PackedRollouts, Rollouts, RolloutSampler

if TYPE_CHECKING:
    from broadloom.training.trainer import Trainer


class Grpo(Objective):
    """What is known of each sampled token lies in tables of [samples + 1, max_new_tokens], which `origins` index flat.

    The last row takes the slots that are no targets.
    """

    def __init__(self, trainer: "Trainer", sampler: RolloutSampler, reference: Engine) -> None:
        """If `reference` is the trainer's own engine, it runs without its adapters."""
        self.spec, self._config, self._settings = trainer.job.objective, trainer.config, trainer.config.grpo
        self._world, self._sampler, self._reference_engine = trainer.world, sampler, reference

    @classmethod
    def check(cls, job: Job, tokenizer: Tokenizer) -> None:
        if job.config.data.sequence_length > (limit := job.architecture.context_length):
            raise ConfigError(
                "data.sequence_length", f"is more than the {limit:,} positions that this model can sample. Lower it."
            )

    @classmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], Objective]:
        trainer, reference = start.trainer, start.trainer.engine
        assert start.tokenizer and start.initial_weights
        if trainer.job.teaching:
            reference = Engine.of(trainer.job.teaching, trainer.world)
            reference.load(start.initial_weights())
        sampler = RolloutSampler(trainer.config, trainer.engine, start.tokenizer, start.parts.rewards)
        shared = cls(trainer, sampler, reference)
        return lambda rows: shared

    @classmethod
    def for_rehearsal(cls, trainer: "Trainer", rows: RowSet) -> Objective:
        raise ConfigError("objective", "grpo can't be rehearsed, since its rows are sampled. Use `broadloom plan`.")

    def for_trial(self) -> Objective:
        """The prompts themselves show whether the weights are sound, with no sample and no reward."""
        return NextToken()

    def load(self, loader: DataLoader, rows: RowSet, span: range, noise_key: tuple[int, int] | None) -> StepData:
        """Dropout stays off, as it is in the sampler."""
        settings, device = self._settings, self._world.device
        rollouts = self._sampler.sample(prompts_at(rows, span), span.start, settings.samples, settings.temperature)
        if self._world.host.rank == 0:
            self._log(1 + span.start // self._config.training.batch_size, rollouts)
        groups = rollouts.rewards.reshape(-1, settings.samples)
        self._advantages = upload(np.append(advantages(groups, settings.scale_rewards), 0).astype(np.float32), device)
        self._sampled = upload(np.pad(rollouts.logprobs, ((0, 1), (0, 0))).ravel(), device)
        self._lengths = upload(np.append(rollouts.lengths, 1), device)
        self._old, self._reference, self._updates = torch.zeros_like(self._sampled), torch.zeros_like(self._sampled), 0

        kept = np.flatnonzero(~(rollouts.cut_off & settings.mask_truncated))
        packed = PackedRollouts(rollouts, kept.tolist(), self._config.data.sequence_length)
        values = rollouts.metrics() | rollouts.spreads() | {"no_signal": float(_alike(groups).mean())}
        return StepData(*loader.load(packed, range(packed.length)), values | rollouts.seconds)

    def prepare(self, micro_batches: list[MicroBatch]) -> None:
        self._updates += 1
        engine = self._reference_engine

        def keep(index: int, features: Tensor) -> None:
            batch = micro_batches[index]
            self._reference[batch.origins] = self._logprobs(batch.picked(features), engine.vocabulary, batch)

        if self._settings.beta and self._updates == 1:
            engine.run([replace(batch.inputs, adapters=False) for batch in micro_batches], keep, training=False)

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        assert batch.origins is not None and scale is not None
        origins, settings = batch.origins % len(self._old), self._settings
        by_sequence = settings.ratio == "sequence" and self._updates > 1  # in the first update, every ratio is 1
        ratios = self._sequence_ratios(self._logprobs(features, vocabulary, batch), origins) if by_sequence else None
        terms = features.new_empty((len(self.spec.metrics), len(origins)), dtype=torch.float32)

        def slopes(chunk: slice, logprobs: Tensor) -> Tensor:
            if self._updates == 1:
                self._old[origins[chunk]] = logprobs
            values, slope = self._token_terms(logprobs, origins[chunk], None if ratios is None else ratios[chunk])
            terms[:-1, chunk] = torch.stack([values[name] for name in self.spec.metrics[:-1]])
            return slope * scale

        terms[-1], gradient = ops.policy_gradient(features, vocabulary, batch.labels, settings.temperature, slopes)
        return Outcome(terms.masked_fill_(batch.labels == IGNORED, 0).sum(1), gradient)

    def evaluate(self, engine: Engine, loader: DataLoader, rows: RowSet, batch_size: int, limit: int | None) -> Score:
        """Of one greedy answer to each prompt. The loss is minus the reward, so the best checkpoint has the most."""
        sums: defaultdict[str, float] = defaultdict(float)
        numbers, size, tokens = range(rows.length)[:limit], batch_size * self._settings.samples, 0
        for start in numbers[::size]:
            rollouts = self._sampler.sample(prompts_at(rows, numbers[start : start + size]), start, 1, temperature=0)
            for name, mean in rollouts.metrics().items():
                sums[name] += mean * len(rollouts.prompts)
            tokens += int(rollouts.lengths.sum())
        means = {name: total / len(numbers) for name, total in sums.items()}
        return Score({"loss": 0.0 - means["reward"], **means}, tokens)

    def _token_terms(
        self, logprobs: Tensor, origins: Tensor, shared: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Each token's metrics, and the derivative of the summed loss by its log-probability."""
        settings, old = self._settings, self._old[origins]
        advantage, own = self._advantages[origins // settings.max_new_tokens], (logprobs - old).exp()
        ratio = own if shared is None else shared
        high = settings.clip_low if settings.clip_high is None else settings.clip_high
        free, bounded = -advantage * ratio, -advantage * ratio.clamp(1 - settings.clip_low, 1 + high)
        clipped = bounded > free
        loss, slope = torch.maximum(free, bounded), free.masked_fill(clipped, 0)
        values = {"clipped": clipped.float(), "logprob_gap": (old - self._sampled[origins]).abs()}
        if settings.beta:  # Schulman's estimator, weighted by the ratio so that its gradient is unbiased too
            difference = self._reference[origins] - logprobs
            values["kl"] = (difference.expm1() - difference) * own
            loss, slope = loss + settings.beta * values["kl"], slope - settings.beta * difference * own
        return {"loss": loss, **values}, slope

    def _sequence_ratios(self, logprobs: Tensor, origins: Tensor) -> Tensor:
        """For each token, the geometric mean of its sample's ratios (GSPO, arXiv 2507.18071)."""
        changes, width = torch.zeros_like(self._old), self._settings.max_new_tokens
        changes[origins] = logprobs - self._old[origins]
        sums = self._world.context.sum(changes.view(-1, width).sum(1))
        return (sums / self._lengths).exp()[origins // width]

    def _logprobs(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch) -> Tensor:
        return -ops.token_losses(features, vocabulary, batch.labels, self._settings.temperature)

    def _log(self, step: int, rollouts: Rollouts) -> None:
        """The best and the worst sample of the first prompt."""
        rewards, prompt = rollouts.rewards[: self._settings.samples], rollouts.prompts[0].content
        shown = (
            [{"role": turn["role"], "content": str(turn["content"])} for turn in prompt]
            if isinstance(prompt, list)
            else prompt
        )
        picks = [(rollouts.own[index], float(rewards[index])) for index in np.argsort(-rewards, kind="stable")[[0, -1]]]
        answers = Answers(step, [Answer(shown, result.text, result.finish, reward) for result, reward in picks])
        record_answers(self._config.output, ROLLOUTS_FILE, answers)


def advantages(groups: NDArray[np.float64], scaled: bool) -> NDArray[np.float64]:
    """Of rewards [prompts, samples]. They are exactly 0 in a group whose rewards are all alike."""
    centred = np.where(_alike(groups), 0, groups - groups.mean(1, keepdims=True))
    return centred / (groups.std(1, ddof=1, keepdims=True) + 1e-4) if scaled else centred


def _alike(groups: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.ptp(groups, axis=1, keepdims=True) == 0
