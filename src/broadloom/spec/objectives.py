"""What each objective needs and costs. The planner, the data and the run folder read this, and never its name."""

from dataclasses import dataclass
from typing import Literal

from broadloom.config.schema import Objective
from broadloom.spec.cost import Scoring


@dataclass(frozen=True)
class ObjectiveSpec:
    # Running text, examples whose answers are the targets, pairs of answers, or whichever the data holds.
    rows: Literal["text", "answers", "pairs", "text or answers"]
    metrics: tuple[str, ...] = ("loss",)
    divisor: Literal["targets", "pairs"] = "targets"  # what the metrics are means over
    # A reference is the model's own initial weights, and a teacher runs beside the model in every step.
    second_model: Literal["reference", "teacher"] | None = None
    sweeps: int = 0  # over a second set of logits, if it makes one

    def scoring(self, width: int, teacher_width: int | None) -> Scoring:
        """Given the widths of the model's and the teacher's features."""
        second = (teacher_width or width) if self.sweeps else 0
        return Scoring(self.rows != "text", second, self.sweeps, beside=teacher_width is not None)


OBJECTIVES: dict[Objective, ObjectiveSpec] = {
    "pretrain": ObjectiveSpec("text"),
    "sft": ObjectiveSpec("answers"),
    "dpo": ObjectiveSpec("pairs", ("loss", "margin", "accuracy"), "pairs", "reference", sweeps=1),
    "distill": ObjectiveSpec("text or answers", second_model="teacher", sweeps=3),
}
