"""Rows together with the objective that scores them, and one pass of the model over some of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.data.rows import RowSet
from broadloom.engine.engine import Engine
from broadloom.training.batches import MicroBatch
from broadloom.training.objectives import Objective


@dataclass(frozen=True)
class Task:
    rows: RowSet
    objective: Objective


def run_objective(
    engine: Engine, objective: Objective, micro_batches: list[MicroBatch], scale: Tensor | None
) -> Tensor:
    """This rank's term of the metrics' sums. Given a `scale`, the gradients are left in the engine's shards."""
    sums = torch.zeros(len(objective.metrics), device=engine.world.device)

    def score(index: int, features: Tensor) -> Tensor | None:
        batch = micro_batches[index]
        picked = features if batch.scored is None else features[batch.scored]
        outcome = objective.score(picked, engine.vocabulary, batch, scale)
        if engine.world.tensor.rank == 0:
            sums.add_(outcome.sums)
        if outcome.gradient is None or batch.scored is None:
            return outcome.gradient
        return torch.zeros_like(features).index_copy_(0, batch.scored, outcome.gradient)

    objective.prepare(micro_batches)
    engine.run([batch.inputs for batch in micro_batches], score, training=scale is not None)
    return sums
