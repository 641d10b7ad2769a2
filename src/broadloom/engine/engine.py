"""A rank's part of a model: its state, its units, and the schedules that run them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from broadloom.comm.world import World
from broadloom.config.schema import LoraConfig, ParallelConfig
from broadloom.engine.float8 import Float8Blocks
from broadloom.engine.optim.adamw import AdamW
from broadloom.engine.pieces import Piece, Quantity
from broadloom.engine.runner import Runner, Score
from broadloom.engine.sharding import Sharding
from broadloom.engine.state import State
from broadloom.model.batch import Batch
from broadloom.model.precision import DTYPES
from broadloom.model.rope import Rotary
from broadloom.model.source import WeightSource
from broadloom.model.splits import Splits
from broadloom.model.transformer import Blueprint, Head
from broadloom.model.weights import fill
from broadloom.ops import Vocabulary
from broadloom.plan.layout.buffers import FlatLayout
from broadloom.plan.schedule.actions import Placement, Schedule
from broadloom.plan.schedule.build import build_schedule
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Unit


class Engine:
    def __init__(
        self,
        architecture: Architecture,
        units: tuple[Unit, ...],
        placement: Placement,
        parallel: ParallelConfig,
        world: World,
        dtype: torch.dtype,
        lora: LoraConfig | None = None,
        float8: bool = False,
        recompute_activations: bool = False,
    ) -> None:
        self.architecture, self.units, self.placement, self.world = architecture, units, placement, world
        self._parallel = parallel
        holding = placement.holdings[world.pipeline.rank]
        self.state = State(units, holding, world, dtype, DTYPES[parallel.reduce_precision])
        blueprint = Blueprint(architecture, Splits(world.tensor, world.context), lora)
        self.modules = {u: blueprint.build(units[u], self.state.units[units[u].owner].weights) for u in holding.units}
        self.rotary = Rotary(architecture, world.device)
        self._float8 = Float8Blocks(self.state, [u for u in holding.units if float8 and units[u].kind == "block"])
        sharding = Sharding(self.state, self._float8)
        self._runner = Runner(
            units, self.modules, self.state, sharding, architecture.hidden_size, recompute_activations
        )
        self._schedules: dict[tuple[int, bool], Schedule] = {}

    @property
    def vocabulary(self) -> Vocabulary:
        """The head's matrix. Only the last pipeline rank has it."""
        head = self.modules[len(self.units) - 1]
        assert isinstance(head, Head)
        return head.vocabulary

    def schedule(self, micro_batches: int, training: bool) -> Schedule:
        key = micro_batches, training
        if key not in self._schedules:
            self._schedules[key] = build_schedule(self.placement, self.units, self._parallel, self.world.grid, *key)
        return self._schedules[key]

    def run(self, batches: Sequence[Batch], score: Score, training: bool) -> None:
        """In training, this leaves the sum of the micro-batches' gradients in the shards."""
        self._runner.run(self.schedule(len(batches), training), batches, score)

    def note_update(self, owner: int) -> None:
        if owner in self._float8:
            self._float8.cast(owner)

    def load(self, source: WeightSource, optimizer: AdamW | None = None) -> None:
        """Read this rank's shards, and nothing else."""
        shard = self.world.shards.rank
        for owner, unit in self.state.units.items():
            master = optimizer.moments[owner].weight if optimizer else unit.shadow
            fill(master, unit.layout.trained, unit.layout.trained.span(shard), source)
            fill(unit.frozen, unit.layout.frozen, unit.layout.frozen.span(shard), source)
        self.refresh(optimizer)

    def refresh(self, optimizer: AdamW | None) -> None:
        """Bring the shadows and slots up to date, after the pieces were written to. Every rank calls this."""
        for owner, moments in optimizer.moments.items() if optimizer else ():
            self.state.units[owner].shadow.copy_(moments.weight.to(self.world.device))  # or the host would cast it
        for owner in self.state.units:
            self.note_update(owner)
        self._runner.sharding.forget_slots()

    def pieces(self, optimizer: AdamW) -> list[Piece]:
        """All that a checkpoint holds of this rank."""
        pieces = []
        for owner, unit in self.state.units.items():
            weight, exp_avg, exp_avg_sq = optimizer.moments[owner]
            trained: dict[Quantity, Tensor] = {"weight": weight, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            pieces += self.cut(unit.layout.trained, trained, unit.primary)
            pieces += self.cut(unit.layout.frozen, {"weight": unit.frozen}, unit.primary)
        return pieces

    def cut(self, layout: FlatLayout, shards: Mapping[Quantity, Tensor], primary: bool) -> list[Piece]:
        """View this rank's shards of a flat buffer as boxes of whole parameters."""
        return [
            Piece(
                entry.parameter,
                box,
                {name: shard[offset : offset + box.size].view(box.shape) for name, shard in shards.items()},
                primary and self.world.tensor.rank % entry.copies == 0,
            )
            for entry in layout.entries
            for box, offset in entry.boxes(layout.span(self.world.shards.rank))
        ]
