"""Learning from a frozen teacher's distribution (Hinton et al., arXiv 1503.02531)."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from broadloom import ops
from broadloom.checkpoint import open_weights
from broadloom.config.schema import DistillConfig, ModelConfig
from broadloom.data.rows import RowSet
from broadloom.engine.engine import Engine
from broadloom.errors import BroadloomError, ConfigError
from broadloom.model.initial import InitialWeights
from broadloom.plan.job import Job
from broadloom.spec.objectives import OBJECTIVES
from broadloom.text import Tokenizer, load_tokenizer
from broadloom.training.batches import MicroBatch
from broadloom.training.objectives.base import Objective, Outcome, Start

if TYPE_CHECKING:
    from broadloom.training.trainer import Trainer


class Distillation(Objective):
    """The teacher is split over the ranks as the student is. Only its final features are kept, and never its logits."""

    spec = OBJECTIVES["distill"]

    def __init__(self, trainer: "Trainer") -> None:
        """Its teacher has no weights yet."""
        assert trainer.job.teaching and trainer.config.distill
        self.teacher = Engine.of(trainer.job.teaching, trainer.world)
        self._settings: DistillConfig = trainer.config.distill
        self._features: dict[int, Tensor] = {}

    @classmethod
    def check(cls, job: Job, tokenizer: Tokenizer) -> None:
        assert job.teacher and job.config.distill
        try:
            own = load_tokenizer(ModelConfig(pretrained=job.config.distill.teacher))
        except BroadloomError as error:
            raise ConfigError("distill.teacher", str(error)) from None
        if (size := job.teacher.architecture.vocab_size) != job.architecture.vocab_size:
            sizes = f"has {size} tokens, and the student {job.architecture.vocab_size}"
            raise ConfigError("distill.teacher", f"{sizes}. Choose a teacher with the student's vocabulary.")
        for token in range(min(own.vocab_size, tokenizer.vocab_size)):
            if (theirs := own.decode([token])) != (ours := tokenizer.decode([token])):
                difference = f"reads token {token} as {theirs!r}, and the student as {ours!r}"
                raise ConfigError("distill.teacher", f"{difference}. Set model.tokenizer to the teacher's.")

    @classmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], Objective]:
        shared = cls(start.trainer)
        teacher = shared.teacher
        teacher.load(open_weights(shared._settings.teacher, teacher.architecture, None, teacher.world.host))
        return lambda rows: shared

    @classmethod
    def for_rehearsal(cls, trainer: "Trainer", rows: RowSet) -> Objective:
        objective = cls(trainer)
        objective.teacher.load(InitialWeights(trainer.config.seed, trainer.world.device))
        return objective

    def prepare(self, micro_batches: list[MicroBatch]) -> None:
        def keep(index: int, features: Tensor) -> None:
            self._features[id(micro_batches[index])] = micro_batches[index].picked(features)

        self.teacher.run([replace(batch.inputs, noise=None) for batch in micro_batches], keep, training=False)

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        losses, gradient = ops.distillation(
            features,
            vocabulary,
            self._features.pop(id(batch)),
            self.teacher.vocabulary,  # still in its slot, since the head was the last unit to run
            batch.labels,
            None if scale is None else batch.each(scale),
            self._settings.temperature,
            self._settings.label_weight,
        )
        return Outcome(losses.sum()[None], gradient)
