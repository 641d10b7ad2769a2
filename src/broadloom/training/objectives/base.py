"""An objective turns final features into sums of its metrics, and into their gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from broadloom import ops
from broadloom.data.rows import RowSet
from broadloom.engine.engine import Engine
from broadloom.model.weights import WeightSource
from broadloom.plan.job import Job
from broadloom.spec.objectives import ObjectiveSpec
from broadloom.text import Tokenizer
from broadloom.training.batches import Counts, DataLoader, MicroBatch
from broadloom.training.parts import NO_PARTS, Parts

if TYPE_CHECKING:
    from broadloom.training.trainer import Trainer


class Start(NamedTuple):
    """What an objective may use to get ready for a run."""

    trainer: "Trainer"
    load_initial_weights: Callable[[], object]  # into the trainer; those of a checkpoint come later
    resumed: bool
    parts: Parts = NO_PARTS
    tokenizer: Tokenizer | None = None
    initial_weights: Callable[[], WeightSource] | None = None


class StepData(NamedTuple):
    micro_batches: list[MicroBatch]
    counts: Counts
    values: Mapping[str, float] = {}  # metrics of the rows themselves, the same on every rank


@dataclass(frozen=True)
class Score:
    means: dict[str, float]  # of each of the objective's metrics
    target_tokens: int

    @property
    def loss(self) -> float:
        return self.means["loss"]


class Outcome(NamedTuple):
    sums: Tensor  # one for each metric; the context ranks' add up
    gradient: Tensor | None


class Objective(ABC):
    spec: ObjectiveSpec

    @classmethod  # noqa: B027
    def check(cls, job: Job, tokenizer: Tokenizer) -> None:
        """Refuse what it can't do, before anything is written."""

    @classmethod
    @abstractmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], "Objective"]:
        """The objective for each set of rows. Every rank calls this and its result together."""

    @classmethod
    def for_rehearsal(cls, trainer: "Trainer", rows: RowSet) -> "Objective":
        """With stand-ins for whatever a run would read."""
        return cls.for_run(Start(trainer, lambda: None, resumed=False))(rows)

    def for_trial(self) -> "Objective":
        """What shows whether some weights still give a finite gradient."""
        return self

    def load(self, loader: DataLoader, rows: RowSet, span: range, noise_key: tuple[int, int] | None) -> StepData:
        """What a step trains on. Every rank calls this together."""
        return StepData(*loader.load(rows, span, noise_key))

    def evaluate(self, engine: Engine, loader: DataLoader, rows: RowSet, batch_size: int, limit: int | None) -> Score:
        """Every rank calls this together. It writes no gradient."""
        numbers, divisor, targets = range(rows.length)[:limit], 0, 0
        sums = torch.zeros(len(self.spec.metrics), dtype=torch.float64, device=engine.world.device)
        for start in numbers[::batch_size]:
            micro_batches, counts = loader.load(rows, numbers[start : start + batch_size])
            sums += run_objective(engine, self, micro_batches, scale=None)
            divisor, targets = divisor + self.divisor(counts), targets + counts.targets
        means = (engine.world.everyone.sum(sums) / divisor).tolist()
        return Score(dict(zip(self.spec.metrics, means, strict=True)), targets)

    def divisor(self, counts: Counts) -> int:
        """What the metrics are means over."""
        return getattr(counts, self.spec.divisor)

    def prepare(self, micro_batches: list[MicroBatch]) -> None:  # noqa: B027
        """Called on every rank, before the model runs."""

    @abstractmethod
    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        """Given a `scale`, also make the gradients of that multiple of the loss, for the features and for the head."""


@dataclass(frozen=True)
class Task:
    """Rows, and the objective that scores them."""

    rows: RowSet
    objective: Objective


def run_objective(
    engine: Engine, objective: Objective, micro_batches: list[MicroBatch], scale: Tensor | None
) -> Tensor:
    """This rank's term of the metrics' sums. Given a `scale`, the gradients are left in the engine's shards."""
    sums = torch.zeros(len(objective.spec.metrics), device=engine.world.device)

    def score(index: int, features: Tensor) -> Tensor | None:
        batch = micro_batches[index]
        outcome = objective.score(batch.picked(features), engine.vocabulary, batch, scale)
        if engine.world.tensor.rank == 0:
            sums.add_(outcome.sums)
        if outcome.gradient is None or batch.scored is None:
            return outcome.gradient
        return torch.zeros_like(features).index_copy_(0, batch.scored, outcome.gradient)

    objective.prepare(micro_batches)
    engine.run([batch.inputs for batch in micro_batches], score, training=scale is not None)
    return sums
