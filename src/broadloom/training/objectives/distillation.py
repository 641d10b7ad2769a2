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
from broadloom.model.opening import open_architecture
from broadloom.model.sources.initial import InitialWeights
from broadloom.plan.job import Job
from broadloom.spec.architecture import Architecture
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
        self._known_tokens = self.teacher.architecture.vocab_size  # any rows after these only pad its vocabulary

    @classmethod
    def check(cls, job: Job, tokenizer: Tokenizer) -> None:
        assert job.teacher and job.config.distill
        try:
            own = load_tokenizer(ModelConfig(pretrained=job.config.distill.teacher))
        except BroadloomError as error:
            raise ConfigError("distill.teacher", str(error)) from None
        size, students = _as_stored(job.config.distill).vocab_size, job.architecture.vocab_size
        if size != students and max(own.vocab_size, tokenizer.vocab_size) > min(size, students):
            sizes = f"has {size} tokens, and the student {students}, and the extra ones aren't just padding"
            raise ConfigError("distill.teacher", f"{sizes}. Choose a teacher with the student's vocabulary.")
        for token in range(min(own.vocab_size, tokenizer.vocab_size)):
            if (theirs := own.decode([token])) != (ours := tokenizer.decode([token])):
                difference = f"reads token {token} as {theirs!r}, and the student as {ours!r}"
                raise ConfigError("distill.teacher", f"{difference}. Set model.tokenizer to the teacher's.")

    @classmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], Objective]:
        shared = cls(start.trainer)
        teacher, stored = shared.teacher, _as_stored(shared._settings)
        shared._known_tokens = min(stored.vocab_size, teacher.architecture.vocab_size)
        teacher.load(open_weights(shared._settings.teacher, stored, None, teacher.world.host))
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
        teachers = self.teacher.vocabulary  # still in its slot, since the head was the last unit to run
        losses, gradient = ops.distillation(
            features,
            vocabulary,
            self._features.pop(id(batch)),
            replace(teachers, size=max(0, min(teachers.size, self._known_tokens - teachers.first_id))),
            batch.labels,
            None if scale is None else batch.each(scale),
            self._settings.temperature,
            self._settings.label_weight,
        )
        return Outcome(losses.sum()[None], gradient)


def _as_stored(settings: DistillConfig) -> Architecture:
    return open_architecture(ModelConfig(pretrained=settings.teacher))
