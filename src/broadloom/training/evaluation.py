"""Scoring a model without training it."""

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
from broadloom.training.objectives import NextToken
from broadloom.training.objectives.base import Score

_TOKENS_AT_ONCE = 8192
_LONGEST_DEFAULT_ROW = 2048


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
        return NextToken().evaluate(engine, DataLoader(units, world, rows_at_once), rows, rows_at_once, None)
