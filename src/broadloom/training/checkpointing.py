"""When a run saves, and the proof that what it saves isn't ruined.

A step with a finite gradient may still leave weights that never give another. So a save is written at once, but becomes
a checkpoint only when its state has given a finite gradient: in the next step, or, where none follows, in a trial.
"""

from typing import TYPE_CHECKING, Self

from broadloom.checkpoint import Run
from broadloom.errors import NotFiniteError, RewardError
from broadloom.training.logs.metrics import Metrics

if TYPE_CHECKING:
    from broadloom.training.startup.work import Work

# Far above any sound weight. Larger ones can overflow a norm, whose zeros then give a finite gradient of zero.
_LARGEST_WEIGHT = 2.0**16


class Checkpointing:
    """Every rank makes the same calls, with the same values."""

    def __init__(self, run: Run, work: "Work", metrics: Metrics) -> None:
        self._run, self._work, self._metrics = run, work, metrics

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # Bad rows or rewards can stop a run too, and then the save before them is worth keeping.
        if isinstance(error, NotFiniteError | RewardError) and self._run.unproven:
            self._run.settle(sound=self._metrics.last_finite_step > self._run.step or self._passes_trial())

    def after_step(self, step: int, validation_loss: float | None, final: bool) -> None:
        """`final` says that no step follows. Neither does one if this step's loss uses up the run's patience."""
        run, metrics = self._run, self._metrics
        improved = validation_loss is not None and metrics.healthy() and run.note_validation(validation_loss)
        final = final or run.out_of_patience
        due = final or (run.is_due(step, improved) and metrics.healthy())
        if due:
            metrics.flush()
        if metrics.last_finite_step > run.step:
            run.settle(sound=True)
        if due and self._work.trainer.config.checkpoint.enabled:
            self._save(step, validation_loss, final)

    def _save(self, step: int, validation_loss: float | None, final: bool) -> None:
        trainer = self._work.trainer
        if final:
            self._run.settle(sound := self._passes_trial(step))
            if not sound:
                raise _ruined(step, "give no finite gradient")
        trainer.optimizer.finish()
        if not trainer.has_weights_below(_LARGEST_WEIGHT):
            raise _ruined(step, "are too large to give a finite step")
        extra = self._work.extra() | {"finite_step": self._finite_step}
        self._run.save(step, extra, validation_loss, proven=final)

    @property
    def _finite_step(self) -> int:
        """The last step that wasn't skipped, which may lie before this start."""
        return self._metrics.last_finite_step or self._run.extra.get("finite_step") or self._run.step or 1

    def _passes_trial(self, step: int | None = None) -> bool:
        """On rows that gave a finite gradient before. If that was just now, one micro-batch of them will do."""
        known = self._finite_step
        return self._work.trainer.has_finite_gradient(self._work.training, known, whole_step=known != step)


def _ruined(step: int, problem: str) -> NotFiniteError:
    return NotFiniteError(
        f"The weights after step {step} {problem}, so they are neither saved nor exported. "
        "The checkpoints are untouched. Lower optimizer.lr and run the same command."
    )
