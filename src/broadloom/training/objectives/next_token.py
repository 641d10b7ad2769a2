"""A loss on each target token, for pretraining and supervised fine-tuning: cross-entropy, or the user's own."""

from collections.abc import Callable

from torch import Tensor

from broadloom import ops
from broadloom.data.rows import RowSet
from broadloom.errors import BroadloomError
from broadloom.spec.objectives import OBJECTIVES
from broadloom.training.batches import MicroBatch
from broadloom.training.objectives.base import Objective, Outcome, Start
from broadloom.training.parts import TokenObjective


class NextToken(Objective):
    spec = OBJECTIVES["pretrain"]

    def __init__(self, z_loss: float = 0.0) -> None:
        self._z_loss = z_loss

    @classmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], Objective]:
        shared = OwnLoss(start.parts.objective) if start.parts.objective else cls(start.trainer.config.training.z_loss)
        return lambda rows: shared

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        if scale is None:
            return Outcome(ops.token_losses(features, vocabulary, batch.labels).sum()[None], None)
        losses, gradient = ops.cross_entropy(features, vocabulary, batch.labels, batch.each(scale), self._z_loss)
        return Outcome(losses.sum()[None], gradient)


class OwnLoss(NextToken):
    """Any loss of each token's logits and label."""

    def __init__(self, objective: TokenObjective) -> None:
        self._objective = objective

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        scales = None if scale is None else batch.each(scale)
        losses, gradient = ops.custom_losses(self._checked, features, vocabulary, batch.labels, scales)
        return Outcome(losses.sum()[None], gradient)

    def _checked(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses, name = self._objective.loss(logits, labels), self._objective.name
        if not isinstance(losses, Tensor) or losses.shape != labels.shape:
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise BroadloomError(f"{name} must give a loss for each token, not {found}. Pass reduction='none'.")
        if logits.requires_grad and not losses.requires_grad:
            raise BroadloomError(f"The losses of {name} have no gradient. Work them out from the logits, in torch.")
        return losses
