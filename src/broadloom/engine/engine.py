"""A rank's part of a model: its state, its units, and the schedules that run them."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from broadloom.comm.world import World
from broadloom.config.schema import ParallelConfig, Precision
from broadloom.engine.float8 import Float8Blocks
from broadloom.engine.runner import Runner, Score
from broadloom.engine.sharding import Sharding
from broadloom.engine.state import Piece, State
from broadloom.errors import BroadloomError
from broadloom.model.batch import Batch
from broadloom.model.layers.base import Scope
from broadloom.model.precision import DTYPES
from broadloom.model.splits import Splits
from broadloom.model.transformer import build
from broadloom.model.weights import WeightSource, fill
from broadloom.ops import Vocabulary
from broadloom.plan.job import Job, Model
from broadloom.plan.layout.buffers import FlatLayout
from broadloom.plan.schedule.actions import Placement, Schedule
from broadloom.plan.schedule.build import build_schedule

Masters = Mapping[int, Mapping[str, Tensor]]
"""By owner, an optimizer's shards: the master "weight", and its own state by name."""


class Engine:
    def __init__(
        self,
        model: Model,
        placement: Placement,
        parallel: ParallelConfig,
        world: World,
        precision: Precision,
        recompute_activations: bool = False,
    ) -> None:
        self.architecture, self.units, self.placement, self.world = *model, placement, world
        self._parallel, holding = parallel, placement.holdings[world.pipeline.rank]
        self.state = State(self.units, holding, world, DTYPES[precision], DTYPES[parallel.reduce_precision])
        splits, held = Splits(world.tensor, world.context), [self.units[index] for index in holding.units]
        self.modules = {u.index: build(u.layer, Scope(u, self.state.units[u.owner].weights, splits)) for u in held}
        self._unchecked = [unit.index for unit in held if unit.kind == "block"]
        self._float8 = Float8Blocks(self.state, self._unchecked if precision == "fp8" else ())
        sharding, width = Sharding(self.state, self._float8), self.architecture.hidden_size
        self._runner = Runner(self.units, self.modules, self.state, sharding, width, recompute_activations)
        self._schedules: dict[tuple[int, bool], Schedule] = {}

    @classmethod
    def of(cls, job: Job, world: World) -> "Engine":
        return cls(job.model, job.placement, job.parallel, world, job.precision, job.recompute_activations)

    @property
    def vocabulary(self) -> Vocabulary:
        """The head's matrix. Only the last pipeline rank has it."""
        return self.modules[len(self.units) - 1].vocabulary

    def schedule(self, micro_batches: int, training: bool) -> Schedule:
        key = micro_batches, training
        if key not in self._schedules:
            self._schedules[key] = build_schedule(self.placement, self.units, self._parallel, self.world.grid, *key)
        return self._schedules[key]

    def run(self, batches: Sequence[Batch], score: Score, training: bool) -> None:
        """In training, this leaves the sum of the micro-batches' gradients in the shards."""
        self._runner.run(self.schedule(len(batches), training), batches, score)
        while training and self._unchecked:
            if names := self.state.units[self._unchecked.pop()].weights.unreached():
                raise BroadloomError(f"{names[0]} is trained, but its layer gives it no gradient. Use `Weight.tensor`.")

    def note_update(self, owner: int) -> None:
        if owner in self._float8:
            self._float8.cast(owner)

    def load(self, source: WeightSource, masters: Masters | None = None) -> None:
        """Read this rank's shards, and nothing else."""
        shard = self.world.shards.rank
        for owner, unit in self.state.units.items():
            master = masters[owner]["weight"] if masters else unit.shadow
            fill(master, unit.layout.trained, unit.layout.trained.span(shard), source)
            fill(unit.frozen, unit.layout.frozen, unit.layout.frozen.span(shard), source)
        self.refresh(masters)

    def refresh(self, masters: Masters | None) -> None:
        """Bring the shadows and slots up to date, after the pieces were written to. Every rank calls this."""
        for owner, unit in self.state.units.items():
            if masters:
                unit.shadow.copy_(masters[owner]["weight"].to(self.world.device))  # or the host would cast it
            self.note_update(owner)
        self._runner.sharding.forget_slots()

    def pieces(self, masters: Masters) -> list[Piece]:
        """All that a checkpoint holds of this rank."""
        pieces = []
        for owner, unit in self.state.units.items():
            pieces += self.cut(unit.layout.trained, masters[owner], unit.primary)
            pieces += self.cut(unit.layout.frozen, {"weight": unit.frozen}, unit.primary)
        return pieces

    def cut(self, layout: FlatLayout, shards: Mapping[str, Tensor], primary: bool) -> list[Piece]:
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
