"""Scoring rows without training on them."""

from dataclasses import dataclass

import torch

from broadloom.checkpoint.weights import open_frozen
from broadloom.comm.connect import connect
from broadloom.comm.world import World
from broadloom.config.loading import load_source
from broadloom.config.schema import ModelConfig, Objective, ParallelConfig, Precision
from broadloom.data import evaluation_rows
from broadloom.engine.engine import Engine
from broadloom.model.opening import open_architecture
from broadloom.model.precision import default_precision
from broadloom.plan.job import Model
from broadloom.plan.layout.grid import Grid
from broadloom.plan.layout.placement import place
from broadloom.text import load_tokenizer
from broadloom.training.batches import DataLoader
from broadloom.training.objectives import NextToken, Task, run_objective

_TOKENS_AT_ONCE = 8192
_LONGEST_DEFAULT_ROW = 2048


@dataclass(frozen=True)
class Score:
    means: dict[str, float]  # of each of the objective's metrics
    target_tokens: int

    @property
    def loss(self) -> float:
        return self.means["loss"]


def score_rows(engine: Engine, loader: DataLoader, task: Task, batch_size: int, limit: int | None = None) -> Score:
    """Every rank calls this together. It writes no gradient."""
    objective, rows = task.objective, range(task.rows.length)[:limit]
    sums = torch.zeros(len(objective.spec.metrics), dtype=torch.float64, device=engine.world.device)
    divisor = targets = 0
    for start in rows[::batch_size]:
        micro_batches, counts = loader.load(task.rows, rows[start : start + batch_size])
        sums += run_objective(engine, objective, micro_batches, scale=None)
        divisor, targets = divisor + objective.divisor(counts), targets + counts.targets
    means = (engine.world.everyone.sum(sums) / divisor).tolist()
    return Score(dict(zip(objective.spec.metrics, means, strict=True)), targets)


def evaluate(
    model: str,
    data: str,
    objective: Objective = "pretrain",
    sequence_length: int | None = None,
    precision: Precision | None = None,
) -> Score:
    """The mean loss per target token of a hub name, a Hugging Face folder or a run folder."""
    tokenizer = load_tokenizer(ModelConfig(pretrained=model))
    architecture = open_architecture(ModelConfig(pretrained=model))
    length = sequence_length or min(architecture.max_positions, _LONGEST_DEFAULT_ROW)
    rows = evaluation_rows(load_source(data), tokenizer, objective, length, architecture.vocab_size)
    parallel, (units, source) = ParallelConfig(), open_frozen(model, architecture)
    with connect(None, parallel.timeout_minutes) as connection:
        world = World(connection.device, Grid())
        placement = place(units, parallel, world.grid, length, recompute_layers=0)
        engine = Engine(
            Model(architecture, units), placement, parallel, world, precision or default_precision(world.device)
        )
        engine.load(source)
        rows_at_once = max(1, _TOKENS_AT_ONCE // length)
        return score_rows(engine, DataLoader(units, world, rows_at_once), Task(rows, NextToken()), rows_at_once)
