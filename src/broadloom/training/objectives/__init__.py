"""What a model is trained for. Each objective has a spec in `spec.objectives`, and a file here."""

from broadloom.config.schema import Objective as Name
from broadloom.training.objectives.base import Objective, Start, Task, run_objective
from broadloom.training.objectives.distillation import Distillation
from broadloom.training.objectives.grpo import Grpo
from broadloom.training.objectives.next_token import NextToken
from broadloom.training.objectives.preference import Preference

OBJECTIVES: dict[Name, type[Objective]] = {
    "pretrain": NextToken,
    "sft": NextToken,
    "dpo": Preference,
    "distill": Distillation,
    "grpo": Grpo,
}

__all__ = ["OBJECTIVES", "Distillation", "NextToken", "Objective", "Preference", "Start", "Task", "run_objective"]
