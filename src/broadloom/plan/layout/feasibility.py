"""Which layouts a model and a number of ranks allow."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields

from broadloom.config.schema import ParallelConfig
from broadloom.errors import ConfigError
from broadloom.plan.layout.grid import Grid
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Ranks


@dataclass(frozen=True)
class Split:
    """The keys of `parallel` that have to divide something."""

    tensor: int
    context: int
    pipeline: int
    stages_per_rank: int = 1
    shard_ranks: int | None = None
    expert: int = 1


def make_grid(parallel: ParallelConfig, architecture: Architecture, ranks: int) -> Grid:
    """The grid of a job. An impossible layout is refused, with the nearest that work."""
    split = Split(*(getattr(parallel, field.name) for field in fields(Split)))
    looped = parallel.schedule in ("breadth_first", "depth_first")
    for key, problem in _obstacles(split, architecture, ranks, looped):
        nearest = "".join(f"\n  {line}" for line in _nearest(split, architecture, ranks, looped))
        raise ConfigError(f"parallel.{key}", f"{problem} The nearest layouts that work on {_ranks(ranks)}:{nearest}")
    sharing = ranks // (split.tensor * split.pipeline)
    shards = split.shard_ranks or sharing
    return Grid(split.pipeline, sharing // split.context, split.context, split.tensor, shards, split.expert)


def possible_splits(architecture: Architecture, ranks: int) -> Iterator[Split]:
    """Every way to give ranks to tensor, context, pipeline and expert parallelism."""
    for tensor in divisors(ranks):
        for context in divisors(ranks // tensor):
            for pipeline in divisors(ranks // tensor // context):
                for expert in divisors(ranks // tensor // pipeline) if architecture.has_experts else [1]:
                    split = Split(tensor, context, pipeline, expert=expert)
                    if not any(_obstacles(split, architecture, ranks, looped=True)):
                        yield split


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _obstacles(split: Split, a: Architecture, ranks: int, looped: bool) -> Iterator[tuple[str, str]]:
    tensor, context, pipeline = split.tensor, split.context, split.pipeline
    for layer in a.distinct:
        yield from layer.obstacles(Ranks(tensor, context, pipeline, split.expert))
    if split.expert > 1 and not a.has_experts:
        yield "expert", "needs a model with experts, on native layers."
    if pipeline > 1 and split.stages_per_rank > 1 and not looped:
        yield "stages_per_rank", "gpipe and 1f1b have one stage a rank. To loop, use breadth_first or depth_first."
    if pipeline > 1 and (stages := pipeline * split.stages_per_rank) > a.layers + 2:
        key = "pipeline" if pipeline > a.layers + 2 else "stages_per_rank"
        yield key, f"{a.layers} layers, the embedding and the head can't fill {stages} stages."

    if ranks % (needed := tensor * context * pipeline):
        key = max(("tensor", "context", "pipeline"), key=lambda name: getattr(split, name))
        yield key, f"tensor x context x pipeline is {needed}, so it needs a multiple of {needed} ranks (see --ranks)."
    sharing = ranks // (tensor * pipeline)
    if split.shard_ranks and sharing % split.shard_ranks:
        yield "shard_ranks", f"groups of {split.shard_ranks} don't divide the {_ranks(sharing)} with the same weights."
    if (shards := split.shard_ranks or sharing) % split.expert:
        yield (
            "expert",
            f"groups of {split.expert} don't divide the {_ranks(shards)} over which the weights are sharded.",
        )


def _nearest(asked: Split, architecture: Architecture, ranks: int, looped: bool) -> list[str]:
    """Overrides that lead to the three working layouts whose numbers are closest, as ratios, to those asked for."""

    def completed(split: Split) -> Split:
        most_stages = (architecture.layers + 2) // split.pipeline if looped else 1
        stages = min(asked.stages_per_rank, most_stages) if split.pipeline > 1 else asked.stages_per_rank
        group = asked.shard_ranks
        if group:
            sizes = (size for size in divisors(ranks // split.tensor // split.pipeline) if size % split.expert == 0)
            group = min(sizes, key=lambda size: abs(size - (group or 1)))
        return Split(split.tensor, split.context, split.pipeline, stages, group, split.expert)

    def changes(split: Split) -> list[tuple[str, int, int]]:
        values = ((field.name, getattr(asked, field.name), getattr(split, field.name)) for field in fields(Split))
        return [(key, old, new) for key, old, new in values if old != new]

    options = sorted(
        (changes(completed(split)) for split in possible_splits(architecture, ranks)),
        key=lambda option: sum(1 + abs(math.log(new / old)) for _, old, new in option),
    )
    return [" ".join(f"parallel.{key}={new}" for key, _, new in option) for option in itertools.islice(options, 3)]


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
