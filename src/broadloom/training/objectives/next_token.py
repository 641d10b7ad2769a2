"""Cross-entropy on the target tokens, for pretraining and for supervised fine-tuning."""

from collections.abc import Callable

from torch import Tensor

from broadloom import ops
from broadloom.data.rows import RowSet
from broadloom.spec.objectives import OBJECTIVES
from broadloom.training.batches import MicroBatch
from broadloom.training.objectives.base import Objective, Outcome, Start


class NextToken(Objective):
    spec = OBJECTIVES["pretrain"]

    def __init__(self, z_loss: float = 0.0) -> None:
        self._z_loss = z_loss

    @classmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], Objective]:
        return lambda rows: cls(start.trainer.config.training.z_loss)

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        if scale is None:
            return Outcome(ops.token_losses(features, vocabulary, batch.labels).sum()[None], None)
        losses, gradient = ops.cross_entropy(features, vocabulary, batch.labels, batch.each(scale), self._z_loss)
        return Outcome(losses.sum()[None], gradient)
