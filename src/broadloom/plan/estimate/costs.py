"""Seconds for each action of a job on given hardware."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import mul, sub
from typing import TypeVar

from broadloom.plan.estimate.hardware import HARDWARE, Hardware, Link
from broadloom.plan.job import Job
from broadloom.plan.layout.buffers import FlatLayout
from broadloom.spec.cost import Cost, Exchange, Load, Part, amounts

_Result = TypeVar("_Result")

# Seconds for one of each on an H100. benchmarks/calibrate.py fits these and the host's.
H100_RATES = Load(
    flops=1.203e-15,
    fp8_flops=5.601e-16,
    dense_attention_flops=1.913e-15,
    sparse_attention_flops=2.439e-15,
    pairs=3.238e-14,
    operand_bytes=1.458e-13,
    streamed_bytes=3.366e-13,
    launches=3.236e-06,
)
# The host's seconds for each launch, with the Python around it. A block's forward also builds its autograd graph.
HOST_SECONDS = {
    "block forward": 1.37e-04,
    "block backward": 7.08e-05,
    "head forward": 7.70e-05,
    "collective": 2.36e-04,
    "other": 3.16e-05,
}
# Fitted to benchmarks/sharding.py. The matmuls beside a collective lose the time of streaming its bytes so many times.
# They also lose this share of its time to its multiprocessors or, with a carveout, this share of their own for each.
_RING_PASSES, _CROWDING, _FOR_EACH_CARVED_OUT = 2.0, 0.17, 0.0046


@dataclass(frozen=True)
class Computation:
    device: float = 0.0
    collectives: float = 0.0  # between tensor, context and expert ranks; the device waits for them
    host: float = 0.0

    def __add__(self, other: "Computation") -> "Computation":
        return Computation(self.device + other.device, self.collectives + other.collectives, self.host + other.host)

    def __sub__(self, other: "Computation") -> "Computation":
        return self + Computation(-other.device, -other.collectives, -other.host)

    @property
    def seconds(self) -> float:
        return self.device + self.collectives


@dataclass(frozen=True)
class Collective:
    """A gather, a reduce, a sum or an all-to-all beside the compute stream."""

    link: float = 0.0
    device: float = 0.0  # its reads and writes slow the computation beside it by this much


@dataclass(frozen=True)
class UnitCosts:
    """For one micro-batch."""

    forward: Computation
    backward: Computation = Computation()  # without recomputation and weight gradients
    weight_gradient: Computation = Computation()
    output: Computation = Computation()  # the share of `forward` that a recomputation leaves out
    parts: Mapping[Part, "UnitCosts"] = field(default_factory=dict)  # if it is split, the simulator takes these
    all_to_all: Collective = Collective()

    def __sub__(self, other: "UnitCosts") -> "UnitCosts":
        products, output = self.weight_gradient - other.weight_gradient, self.output - other.output
        return UnitCosts(self.forward - other.forward, self.backward - other.backward, products, output)

    @property
    def recomputation(self) -> Computation:
        return self.forward - self.output


@dataclass(frozen=True)
class OwnerCosts:
    gather: Collective = Collective()
    gather_frozen: Collective = Collective()  # needless while the slot has had no other owner
    reduce: Collective = Collective()
    sum_replicas: Collective = Collective()
    clear: float = 0.0  # zeroing what a claim's first writes don't overwrite


@dataclass(frozen=True)
class Costs:
    """All that the simulator needs. It can be filled from measurements just as well."""

    units: tuple[tuple[UnitCosts, ...], ...]  # by micro-batch, then by unit
    owners: tuple[OwnerCosts, ...]
    updates: tuple[Computation, ...]  # for each pipeline rank: the gradient norm and the optimizer
    transfer: float = 0.0
    tied_sum: float = 0.0  # between the two ends of a pipeline
    collective_host: float = 0.0
    one_link: bool = False  # tensor, context or expert ranks' collectives queue behind the side stream's
    crossings: tuple[float, ...] = ()  # by owner: the last step's update is still on the host's bus for so long


def job_costs(job: Job, hardware: Hardware) -> Costs:
    grid, layouts = job.grid, job.layouts
    tables = {rows: unit_costs(job, hardware, rows) for rows in set(map(len, job.micro_batches))}
    shards, _ = _weight_links(job, hardware)
    inner = hardware.link(grid.tensor * max(grid.context, grid.expert), stride=1)
    between = hardware.link(2, stride=grid.ranks // 2) if grid.pipeline > 1 else shards
    tied = grid.pipeline > 1 and job.architecture.tied and job.training
    sizes = [[job.shard_size(owner) for owner in holding.gradient_slots] for holding in job.placement.holdings]
    return Costs(
        units=tuple(tables[len(rows)] for rows in job.micro_batches),
        owners=owner_costs(job, hardware),
        updates=tuple(update_costs(job, hardware, sum(own), len(own)) for own in sizes),
        transfer=between.send(job.stream_bytes),
        tied_sum=between.all_reduce(4 * layouts[0].trained.shard_size) if tied else 0.0,
        collective_host=_host(hardware, "collective"),
        one_link=inner.between_nodes == shards.between_nodes,
    )


def unit_costs(job: Job, hardware: Hardware, rows: int | None = None) -> tuple[UnitCosts, ...]:
    rates = _rates(job, hardware)

    def passes(cost: Cost, kind: str) -> UnitCosts:
        def timed(load: Load, way: str) -> Computation:
            return Computation(load.seconds(rates), host=load.launches * _host(hardware, f"{kind} {way}"))

        backward = timed(cost.backward, "backward"), timed(cost.weight_gradient, "backward")
        return UnitCosts(timed(cost.forward, "forward"), *backward, timed(cost.output, "forward"))

    def costs(unit: int) -> UnitCosts:
        kind, cost = job.units[unit].kind, job.cost(unit, rows)
        alone, collectives = passes(cost, kind), _collectives(job, hardware, cost.exchanges)
        backward = alone.backward if kind == "head" else alone.backward + collectives
        whole = replace(alone, forward=alone.forward + collectives, backward=backward)
        later = {part: passes(own, kind) for part, own in cost.parts}
        return _split(job, hardware, whole, later, cost.dispatched) if later else whole

    return _for_each_unit(job, costs)


def _split(job: Job, hardware: Hardware, whole: UnitCosts, later: dict[Part, UnitCosts], size: int) -> UnitCosts:
    """The routing is what the later parts leave, and the trade of the counts.

    The totals serve the rough formulas. They take the forward pass's all-to-alls to be exposed, and the others hidden.
    """
    link, launch = hardware.link(job.grid.expert, job.grid.tensor), _host(hardware, "collective")
    # Tokens and their gradients each have a second, small message beside them, which makes three for every two.
    trip = _crowding(job, link.all_to_all(size) + link.latency / 2, 2 * size * _rates(job, hardware).streamed_bytes)
    whole = replace(whole, forward=whole.forward + Computation(0, link.latency, launch))
    parts = {Part.ROUTING: reduce(sub, later.values(), whole), **later}
    forward, backward = whole.forward + Computation(0, 2 * trip.link, 3 * launch), Computation(host=3 * launch)
    return replace(whole, forward=forward, backward=whole.backward + backward, parts=parts, all_to_all=trip)


def owner_costs(job: Job, hardware: Hardware) -> tuple[OwnerCosts, ...]:
    (_, replicas), byte = _weight_links(job, hardware), _rates(job, hardware).streamed_bytes

    def rings(layouts: list[FlatLayout], element: int) -> Collective:
        """Ranks that shard the same experts lie further apart."""
        shared = [layout for layout in layouts if layout.size and layout.shards > 1]
        links = (hardware.link(each.shards, job.grid.tensor * job.grid.shards // each.shards) for each in shared)
        seconds = sum(link.ring(layout.size * element) for link, layout in zip(links, shared, strict=True))
        return _crowding(job, seconds, sum(layout.size for layout in shared) * element * byte)

    def costs(unit: int) -> OwnerCosts:
        own = [layouts[unit] for layouts in job.layout_sets]
        trained, frozen = [layout.trained for layout in own], [layout.frozen for layout in own]
        element = 1 if job.is_fp8(unit) else job.element
        shard = job.shard_size(unit) * job.reduced_element
        summed = Collective(replicas.all_reduce(shard), 2 * shard * byte) if replicas.ranks > 1 else Collective()
        clear = trained[0].size * job.reduced_element * byte if unit == 0 and not job.architecture.tied else 0.0
        return OwnerCosts(
            rings(trained, element), rings(frozen, element), rings(trained, job.reduced_element), summed, clear
        )

    return _for_each_unit(job, costs)


def update_load(job: Job, elements: int, units: int) -> Load:
    casts = Load(streamed_bytes=5 * elements, launches=8 * units) if job.precision == "fp8" else Load()
    return job.update_cost().load(elements, units) + casts


def update_costs(job: Job, hardware: Hardware, elements: int, units: int) -> Computation:
    if not job.training:
        return Computation()
    load = update_load(job, elements, units)
    # Muon's update is over before the next step begins. AdamW's crosses beside it: see `Costs.crossings`.
    crossing = crossing_seconds(job, hardware, elements) if load.flops else 0.0
    device, norm = load.seconds(_rates(job, hardware)), hardware.link(job.grid.ranks, stride=1).all_reduce(8)
    return Computation(max(device, crossing), norm, load.launches * _host(hardware, "update"))


def crossing_seconds(job: Job, hardware: Hardware, elements: int, early: int = 0) -> float:
    """For offloaded state, but the `early` first moments that travel at other times."""
    moved = job.update_cost().crossing_bytes * elements - 4 * early
    return moved / (hardware.host_gbs * 1e9) if job.config.optimizer.offload else 0.0


def _crowding(job: Job, link: float, device: float) -> Collective:
    """A collective that runs beside matmuls."""
    return Collective(link, device * _RING_PASSES + (0 if job.parallel.carveout else link * _CROWDING))


def _for_each_unit(job: Job, work: Callable[[int], _Result]) -> tuple[_Result, ...]:
    """Most blocks are alike, so theirs is worked out once."""
    distinct = {index: work(index) for index in {unit.exemplar for unit in job.units}}
    return tuple(distinct[unit.exemplar] for unit in job.units)


def _rates(job: Job, hardware: Hardware) -> Load:
    """Other devices are taken to reach the same shares of their peaks as the H100."""
    h100 = HARDWARE["h100"]
    compute = 1 / (hardware.matmul_speed or hardware.peak_tflops / h100.peak_tflops)
    memory = 1 / (hardware.memory_speed or hardware.memory_gbs / h100.memory_gbs)
    compute *= hardware.fp32_slowdown if job.precision == "fp32" else 1
    compute *= 1 + _FOR_EACH_CARVED_OUT * job.parallel.carveout
    scales = Load(compute, compute, compute, compute, compute, operand_bytes=memory, streamed_bytes=memory, launches=1)
    return Load(*map(mul, amounts(H100_RATES), amounts(scales)))


def _host(hardware: Hardware, work: str) -> float:
    return HOST_SECONDS.get(work, HOST_SECONDS["other"]) / hardware.host_speed


def _weight_links(job: Job, hardware: Hardware) -> tuple[Link, Link]:
    grid = job.grid
    return hardware.link(grid.shards, grid.tensor), hardware.link(grid.replicas, grid.tensor * grid.shards)


def _collectives(job: Job, hardware: Hardware, exchanges: tuple[Exchange, ...]) -> Computation:
    """They run on the compute stream, so to the host each is only one more launch."""
    seconds = 0.0
    for group, size in exchanges:
        link = hardware.link(getattr(job.grid, group), stride=1 if group == "tensor" else job.grid.tensor)
        seconds += (link.ring if group == "tensor" else link.all_to_all)(size)
    return Computation(collectives=seconds, host=len(exchanges) * _host(hardware, "block forward"))
