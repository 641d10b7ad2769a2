"""A training job as the planner sees it: a model, a layout and the shape of a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from broadloom.config.schema import Config, ModelConfig, ParallelConfig, Precision
from broadloom.errors import BroadloomError, ConfigError
from broadloom.plan.layout.buffers import UnitLayout, lay_out, round_up
from broadloom.plan.layout.grid import Grid
from broadloom.plan.layout.placement import place
from broadloom.plan.schedule.actions import Placement, Schedule
from broadloom.plan.schedule.build import build_schedule
from broadloom.plan.schedule.order import waves_of
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import resolve_architecture
from broadloom.spec.parameters import Unit, block_products, declare_units

_PERIOD_IN_A_WAVE = 12  # three of these hide a stage's collectives if any number does


@dataclass(frozen=True)
class Product:
    """A tensor rank's share of one of a block's four products."""

    inputs: int
    outputs: int
    trained: bool
    adapters: int


@dataclass(frozen=True, eq=False)
class Model:
    architecture: Architecture
    units: tuple[Unit, ...]

    @cached_property
    def exemplars(self) -> tuple[int, ...]:
        """For each unit, the first that costs the same. Most blocks are alike, so their costs are worked out once."""
        a, firsts = self.architecture, dict[object, int]()

        def traits(unit: Unit) -> object:
            layer = unit.index - 1
            return (
                unit.kind,
                a.is_sparse(layer),
                a.window_of(layer),
                tuple((p.shape, p.frozen) for p in unit.parameters),
            )

        return tuple(firsts.setdefault(traits(unit), unit.index) for unit in self.units)


@dataclass(frozen=True)
class Job:
    config: Config  # but for the settings below, which the planner varies
    model: Model
    teacher: Model | None
    precision: Precision
    grid: Grid
    parallel: ParallelConfig
    batch_size: int
    micro_batch_size: int
    recompute_layers: int
    recompute_activations: bool
    training: bool = True

    @classmethod
    def of(cls, config: Config, architecture: Architecture, grid: Grid, default_precision: Precision) -> "Job":
        """What the config leaves open starts out as one row at a time, with no recomputation."""
        training = config.training
        model = Model(architecture, declare_units(architecture, config.model.lora, config.model.freeze))
        recompute = architecture.layers if training.recompute_layers == "all" else training.recompute_layers or 0
        shape = training.batch_size, training.micro_batch_size or 1, recompute, bool(training.recompute_activations)
        return cls(
            config, model, _teacher(config), training.precision or default_precision, grid, config.parallel, *shape
        )

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @property
    def rows(self) -> int:
        """Of one data rank in a step."""
        return -(-self.batch_size // self.grid.data)

    @property
    def micro_batches(self) -> list[range]:
        return waves_of(self.rows, self.micro_batch_size)

    @property
    def wave(self) -> int:
        """Micro-batches in a wave, or in a group of an alternating schedule."""
        count, parallel = -(-self.rows // self.micro_batch_size), self.parallel
        if self.grid.pipeline == 1:
            return min(count, parallel.breadth or 1)
        if parallel.schedule == "1f1b":
            return min(count, self.grid.pipeline)
        return min(count, parallel.breadth or (self.grid.pipeline if parallel.schedule == "depth_first" else count))

    @property
    def period(self) -> int:
        """Micro-batches after which the schedule repeats itself. A wave that is the whole step does so inside."""
        is_one_wave = self.grid.pipeline > 1 and self.parallel.breadth is None and self.wave > self.grid.pipeline
        return max(self.grid.pipeline, _PERIOD_IN_A_WAVE) if is_one_wave else self.wave

    @property
    def periods(self) -> int:
        """The whole ones in a step."""
        return self.rows // (self.period * self.micro_batch_size)

    def shortened(self, periods: int) -> "Job":
        """With no more than so many whole periods, and the same remainder."""
        dropped = (self.periods - periods) * self.period * self.micro_batch_size
        return replace(self, batch_size=(self.rows - dropped) * self.grid.data) if dropped > 0 else self

    def extrapolate(self, measure: Callable[["Job"], Sequence[float]]) -> Sequence[float]:
        """Each period after the third adds the same, so the figures of a long step follow from two short ones."""
        if self.periods < 8:
            return measure(self)
        pairs = zip(measure(self.shortened(3)), measure(self.shortened(4)), strict=True)
        return [three + (self.periods - 3) * (four - three) for three, four in pairs]

    def fuses_swiglu(self, unit: int) -> bool:
        a, (_, _, up, down) = self.architecture, self.products(unit)
        return a.activation == "swiglu" and not (a.feed_forward_bias or up.adapters or down.adapters)

    def remade_inputs(self, unit: int) -> list[Product]:
        """The products of a block whose inputs are worked out again. Those that are gathered or cast first aren't."""
        if not self.recompute_activations or self.precision == "fp8":
            return []
        qkv, _, up, down = self.products(unit)
        return [p for p in ((qkv, up, down) if self.grid.tensor == 1 else (down,)) if p.trained or p.adapters]

    def tokens(self, rows: int | None = None) -> int:
        """Of a context rank, in so many rows or in a full micro-batch."""
        total = (rows or min(self.rows, self.micro_batch_size)) * self.config.data.sequence_length
        return round_up(total, self.grid.context * self.grid.tensor) // self.grid.context

    @property
    def element(self) -> int:
        """Bytes of an activation or a gathered weight."""
        return 4 if self.precision == "fp32" else 2

    def is_fp8(self, unit: int) -> bool:
        return self.precision == "fp8" and self.model.units[unit].kind == "block"

    @property
    def reduced_element(self) -> int:
        return 4 if self.parallel.reduce_precision == "fp32" else 2

    @property
    def layouts(self) -> tuple[UnitLayout, ...]:
        """Only their sizes hold for every unit: the names are its exemplar's."""
        return _layouts(self.model, self.grid.shards, self.grid.tensor)

    def products(self, unit: int) -> tuple[Product, ...]:
        return _products(self.model, self.model.exemplars[unit], self.grid.tensor)

    @cached_property
    def placement(self) -> Placement:
        length = self.config.data.sequence_length
        return place(self.architecture, self.model.units, self.parallel, self.grid, length, self.recompute_layers)

    @cached_property
    def schedule(self) -> Schedule:
        count = len(self.micro_batches)
        return build_schedule(self.placement, self.model.units, self.parallel, self.grid, count, self.training)

    @cached_property
    def teaching(self) -> "Job | None":
        """The teacher's forward pass, which runs before the student's."""
        if self.teacher is None:
            return None
        precision: Precision = "fp32" if self.precision == "fp32" else "bf16"
        return replace(self, model=self.teacher, teacher=None, precision=precision, recompute_layers=0, training=False)


def _teacher(config: Config) -> Model | None:
    if config.distill is None:
        return None
    try:
        architecture = resolve_architecture(ModelConfig(pretrained=config.distill.teacher), None)
    except BroadloomError as error:
        raise ConfigError("distill.teacher", str(error)) from None
    return Model(architecture, declare_units(architecture, freeze=("*",)))


@lru_cache(maxsize=256)
def _layouts(model: Model, shards: int, tensor: int) -> tuple[UnitLayout, ...]:
    distinct = {index: lay_out(model.units[index], shards, tensor) for index in set(model.exemplars)}
    return tuple(distinct[index] for index in model.exemplars)


@lru_cache(maxsize=256)
def _products(model: Model, unit: int, tensor: int) -> tuple[Product, ...]:
    layout = _layouts(model, 1, tensor)[unit]
    entries = {entry.parameter.name: entry for entry in (*layout.trained.entries, *layout.frozen.entries)}
    prefix, products = model.architecture.names.block.format(unit - 1), []
    for linears in block_products(model.architecture):
        matrices = [entries[f"{prefix}.{linear.name}.weight"] for linear in linears]
        adapters = sum(f"{prefix}.{linear.name}.lora_A.weight" in entries for linear in linears)
        trained = any(not entry.parameter.frozen for entry in matrices)
        products.append(Product(matrices[0].shape[1], sum(entry.rows for entry in matrices), trained, adapters))
    return tuple(products)
