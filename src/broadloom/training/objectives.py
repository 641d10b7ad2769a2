"""What a model is trained for. An objective turns final features into sums of its metrics, and into their gradient."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom import ops
from broadloom.comm.group import Group
from broadloom.config.schema import DistillConfig
from broadloom.engine.engine import Engine
from broadloom.training.batches import Counts, MicroBatch


class Outcome(NamedTuple):
    sums: Tensor  # one for each metric; the context ranks' add up
    gradient: Tensor | None


class Objective(ABC):
    metrics: tuple[str, ...] = ("loss",)

    def divisor(self, counts: Counts) -> int:
        """What the metrics are means over."""
        return counts.targets

    def prepare(self, micro_batches: list[MicroBatch]) -> None:  # noqa: B027
        """Called on every rank, before the model runs."""

    @abstractmethod
    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        """Given a `scale`, also make the gradients of that multiple of the loss, for the features and for the head."""


class NextToken(Objective):
    """Cross-entropy on the target tokens, for pretraining and for supervised fine-tuning."""

    def __init__(self, z_loss: float = 0.0) -> None:
        self._z_loss = z_loss

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        if scale is None:
            return Outcome(ops.token_losses(features, vocabulary, batch.labels).sum()[None], None)
        losses, gradient = ops.cross_entropy(features, vocabulary, batch.labels, _each(batch, scale), self._z_loss)
        return Outcome(losses.sum()[None], gradient)


class Distillation(Objective):
    """Hinton et al., arXiv 1503.02531. Only the teacher's final features are kept: its logits come chunk by chunk."""

    def __init__(self, teacher: Engine, config: DistillConfig) -> None:
        self._teacher, self._config = teacher, config
        self._features: dict[int, Tensor] = {}

    def prepare(self, micro_batches: list[MicroBatch]) -> None:
        def keep(index: int, features: Tensor) -> None:
            batch = micro_batches[index]
            self._features[id(batch)] = features if batch.scored is None else features[batch.scored]

        inputs = [replace(b.inputs, rotation=self._teacher.rotary.at(b.positions), noise=None) for b in micro_batches]
        self._teacher.run(inputs, keep, training=False)

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        losses, gradient = ops.distillation(
            features,
            vocabulary,
            self._features.pop(id(batch)),
            self._teacher.vocabulary,  # still in its slot, since the head was the last unit to run
            batch.labels,
            None if scale is None else _each(batch, scale),
            self._config.temperature,
            self._config.label_weight,
        )
        return Outcome(losses.sum()[None], gradient)


class Preference(Objective):
    """DPO, arXiv 2305.18290. The head runs twice, since a token's weight depends on both whole sequences."""

    metrics = ("loss", "margin", "accuracy")

    def __init__(self, reference: Tensor, beta: float, context: Group) -> None:
        self._reference, self._beta, self._context = reference, beta, context

    def divisor(self, counts: Counts) -> int:
        return counts.pairs

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        assert batch.pairs is not None
        gains = _log_probabilities(features, vocabulary, batch, self._context) - self._reference[batch.pairs.numbers]
        margins = (self._beta * (gains[:, 0] - gains[:, 1])).float()
        sums = torch.stack([-F.logsigmoid(margins), margins, margins > 0]).sum(1) / self._context.size
        if scale is None:
            return Outcome(sums, None)
        pull = scale * self._beta * torch.sigmoid(-margins)
        by_sequence = F.pad(torch.stack([pull, -pull], dim=1).flatten(), (0, 1))
        return Outcome(
            sums, ops.cross_entropy(features, vocabulary, batch.labels, by_sequence[batch.pairs.sequences])[1]
        )


class ReferencePass(Objective):
    """Fills a table [pairs, 2] with the log-probabilities of the chosen and rejected answers that this rank sees."""

    def __init__(self, table: Tensor, context: Group) -> None:
        self._table, self._context = table, context

    def score(self, features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, scale: Tensor | None) -> Outcome:
        assert batch.pairs is not None
        self._table[batch.pairs.numbers] = _log_probabilities(features, vocabulary, batch, self._context)
        return Outcome(features.new_zeros(1, dtype=torch.float32), None)


def _log_probabilities(features: Tensor, vocabulary: ops.Vocabulary, batch: MicroBatch, context: Group) -> Tensor:
    """[pairs, 2]. The sums are in fp64, because a margin is a small difference of four large ones."""
    assert batch.pairs is not None
    losses = ops.token_losses(features, vocabulary, batch.labels).double()
    sums = losses.new_zeros(2 * len(batch.pairs.numbers) + 1).index_add_(0, batch.pairs.sequences, losses)
    return -context.sum(sums)[:-1].view(-1, 2)


def _each(batch: MicroBatch, scale: Tensor) -> Tensor:
    return scale.expand(len(batch.labels))
