"""Direct preference optimisation (arXiv 2305.18290), and the log-probabilities of its reference."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from broadloom import ops
from broadloom.checkpoint.files import write_bytes
from broadloom.comm.group import Group
from broadloom.data.rows import RowSet
from broadloom.spec.objectives import OBJECTIVES
from broadloom.training.batches import MicroBatch
from broadloom.training.objectives.base import Objective, Outcome, Start, Task
from broadloom.training.objectives.next_token import NextToken

if TYPE_CHECKING:
    from broadloom.training.trainer import Trainer

logger = logging.getLogger(__name__)

FORMAT_VERSION = "1"


class Preference(Objective):
    """The head runs twice, since a token's weight depends on both whole sequences."""

    spec = OBJECTIVES["dpo"]

    def __init__(self, reference: Tensor, beta: float, context: Group) -> None:
        self._reference, self._beta, self._context = reference, beta, context

    @classmethod
    def for_run(cls, start: Start) -> Callable[[RowSet], Objective]:
        return lambda rows: cls(_reference(start, rows), start.trainer.config.dpo.beta, start.trainer.world.context)

    @classmethod
    def for_rehearsal(cls, trainer: "Trainer", rows: RowSet) -> Objective:
        reference = torch.zeros(rows.pairs, 2, dtype=torch.float64, device=trainer.world.device)
        return cls(reference, trainer.config.dpo.beta, trainer.world.context)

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


class ReferencePass(NextToken):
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


def _reference(start: Start, rows: RowSet) -> Tensor:
    """[pairs, 2], for the chosen and the rejected answers. The initial weights work it out, and the run keeps it."""
    trainer, world = start.trainer, start.trainer.world
    key = hashlib.sha256(f"{rows.fingerprint} {rows.pairs} {trainer.job.precision}".encode()).hexdigest()[:16]
    path = trainer.config.output / "reference" / f"{key}.safetensors"
    stored = _read(path) if start.resumed else None  # until its first checkpoint, a run's model may still be changed
    missing = world.host.max(torch.tensor([int(stored is None)]))
    if stored is not None and not missing:
        return stored.to(world.device)
    logger.info(f"Scoring {rows.pairs:,} pairs with the initial weights, which are DPO's reference.")
    start.load_initial_weights()
    # A pair's entry is the same on all ranks that saw it, and the others leave it at minus infinity.
    table = torch.full((rows.pairs, 2), -torch.inf, dtype=torch.float64, device=world.device)
    trainer.evaluate(Task(rows, ReferencePass(table, world.context)))
    world.everyone.max(table)
    if world.host.rank == 0 and trainer.config.checkpoint.enabled:
        _write(path, table.cpu())
    return table


def _read(path: Path) -> Tensor | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            table = file.get_tensor("log_probabilities")
            if file.metadata() == _metadata(table):
                return table
    except SafetensorError:
        pass
    logger.warning(f"{path} is damaged, so it is worked out again.")
    return None


def _write(path: Path, table: Tensor) -> None:
    path.parent.mkdir(exist_ok=True)
    write_bytes(path, save({"log_probabilities": table}, _metadata(table)))


def _metadata(table: Tensor) -> dict[str, str]:
    return {"format_version": FORMAT_VERSION, "sha256": hashlib.sha256(table.numpy().tobytes()).hexdigest()}
