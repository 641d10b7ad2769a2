"""A rank's peak device memory, by kind. It counts the buffers that the engine and the ops really keep."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple

from broadloom.plan.estimate.hardware import GIB, Hardware
from broadloom.plan.job import Job
from broadloom.plan.schedule.actions import COMPUTATIONS, Kind
from broadloom.plan.schedule.order import order_tasks
from broadloom.spec.layers import Attention, DeltaNet
from broadloom.spec.objectives import MOST_DECODED

_LIBRARY_WORKSPACES = 64 * 2**20  # cuBLAS and cuBLASLt
SENDS_IN_FLIGHT = 4  # between pipeline ranks. A sent tensor stays allocated until its send is waited for
# Outside torch's count: the CUDA context with its kernels, the buffers of each of NCCL's communicators on NVLink,
# and what the allocator can't reuse.
_CONTEXT, _COMMUNICATOR, _FRAGMENTATION = 0.8 * GIB, 0.6e9, 0.03


@dataclass(frozen=True)
class Memory:
    """Bytes."""

    weights: int  # shards in the compute precision
    gradients: int
    optimizer: int  # master weights and the optimizer's state
    slots: int  # gathered weights, whole gradients and the staging shard
    activations: int
    teacher: int
    other: int  # the step's tokens, tensors on their way between ranks, and the libraries' workspaces

    @property
    def total(self) -> int:
        return sum(astuple(self))


def usable_bytes(job: Job, hardware: Hardware) -> float:
    """What a job may allocate and still be safe."""
    if hardware.name == "CPU":  # the ops' references make fp32 temporaries, and the machine has other uses
        return hardware.memory_gib * GIB / 2
    return (hardware.memory_gib * GIB - _CONTEXT - _COMMUNICATOR * communicators(job)) * (1 - _FRAGMENTATION)


def communicators(job: Job) -> int:
    """The most that a rank has. A pipeline has one for each neighbour, and one for the ends of a tied embedding."""
    grid = job.grid
    groups = [grid.ranks, grid.shards, grid.replicas, grid.context, grid.tensor, *job.copies - {grid.tensor}]
    groups += [grid.expert, grid.shards // grid.expert] if grid.expert > 1 else []
    return sum(size > 1 for size in groups) + min(grid.pipeline - 1, 2) + (grid.pipeline > 1 and job.architecture.tied)


def peak_memory(job: Job) -> int:
    return max(memory.total for memory in memory_by_rank(job))


def memory_by_rank(job: Job) -> list[Memory]:
    """For each pipeline rank."""
    # The optimizer and the sampler take turns in the activations' memory. The sampler needs room for one group.
    activations, workspace = (
        _Activations(job),
        max(job.update_cost().workspace, sampling_bytes(job, job.objective.samples)),
    )
    return [
        Memory(*_state(job, rank), max(activations.peak(rank), workspace), _teacher(job, rank), _other(job, rank))
        for rank in range(job.grid.pipeline)
    ]


def sampling_bytes(job: Job, samples: int) -> int:
    """To decode so many samples at once, each as long as a row: their cache and logits, and a copy under ZeRO-3."""
    a, length, slots = job.architecture, job.config.data.sequence_length, job.placement.holdings[0].weight_slots
    if not samples:
        return 0
    attention = (each for block in a.blocks for each in block.find(Attention))
    cache = sum(2 * each.kv_heads * each.head_dim * min(length, each.window or length) for each in attention)
    states = sum(4 * each.heads * each.key_dim * each.value_dim for block in a.blocks for each in block.find(DeltaNet))
    tenants = Counter(slots.values())
    gathered = sum(job.layouts[owner].size for owner, slot in slots.items() if tenants[slot] > 1)
    return min(samples, MOST_DECODED) * ((cache + a.vocab_size) * job.element + states) + gathered * job.element


def offloaded_bytes(job: Job, rank: int) -> int:
    """Pinned host memory."""
    inputs = _waiting_inputs(job, rank) * job.stream_bytes if job.offload_inputs else 0
    return inputs + _optimizer_bytes(job, rank) * job.config.optimizer.offload


def _waiting_inputs(job: Job, rank: int) -> int:
    stages, waiting = job.placement.stages, [0]
    if job.grid.pipeline == 1:
        return job.wave * len(job.placement.recomputed)
    for kind, stage, *_ in order_tasks(job.parallel, rank, len(stages), len(job.micro_batches), training=True):
        recomputed = sum(unit in job.placement.recomputed for unit in stages[stage])
        waiting.append(waiting[-1] + recomputed * {Kind.FORWARD: 1, Kind.BACKWARD: -1}.get(kind, 0))
    return max(waiting)


def _optimizer_bytes(job: Job, rank: int) -> int:
    owners = job.placement.holdings[rank].gradient_slots
    return int(sum(job.shard_size(owner) * job.update_cost(owner).state_bytes for owner in owners))


def _state(job: Job, rank: int) -> tuple[int, int, int, int]:
    holding, (weights, gradients, slots, staging) = job.placement.holdings[rank], (0, 0, 0, 0)
    for layouts in job.layout_sets:
        shards = layouts[0].trained.shards
        trained = {owner: layouts[owner].trained.size for owner in holding.weight_slots}
        whole = {owner: layouts[owner].size for owner in holding.weight_slots}
        narrow = {owner: size * job.is_fp8(owner) for owner, size in whole.items()}  # a second copy, at a byte a weight
        weights += (sum(whole.values()) * job.element + sum(narrow.values())) // shards
        gradients += 4 * sum(trained.values()) // shards
        if job.grid.shards > 1 or (job.grid.replicas > 1 and job.reduced_element < 4):
            staging = max(staging, max(trained.values()) // shards * job.reduced_element)
        if shards > 1:
            slots += _slot_elements(holding.weight_slots, whole) * job.element
            slots += _slot_elements(holding.weight_slots, narrow)
            slots += _slot_elements(holding.gradient_slots, trained) * job.reduced_element
    return weights, gradients, 0 if job.config.optimizer.offload else _optimizer_bytes(job, rank), slots + staging


def _slot_elements(slots: Mapping[int, int], sizes: Mapping[int, int]) -> int:
    largest: defaultdict[int, int] = defaultdict(int)
    for owner, slot in slots.items():
        largest[slot] = max(largest[slot], sizes[owner])
    return sum(largest.values())


def _teacher(job: Job, rank: int) -> int:
    if job.teaching is None:
        return 0
    weights, _, _, slots = _state(job.teaching, rank)
    features = job.tokens(job.rows) * job.teaching.architecture.feature_size * job.element
    return weights + slots + (features if rank == job.grid.pipeline - 1 else 0)


def _other(job: Job, rank: int) -> int:
    grid, ropes = job.grid, {attention.rope for attention in job.architecture.find(Attention) if attention.rope}
    # Each token has an id, a position and a label, and the cosines and sines of its angles.
    size = _LIBRARY_WORKSPACES + job.tokens(job.rows) * (24 + 4 * sum(rope.dim for rope in ropes))
    size += job.stream_bytes * job.offload_inputs  # the next block's input, on its way back
    if grid.pipeline > 1:
        count = len(job.micro_batches)
        # Where the loop closes, the tensors of a whole wave may arrive before their stage's turn.
        closes = job.parallel.stages_per_rank > 1 and rank in (0, grid.pipeline - 1)
        waiting = job.wave - grid.pipeline if closes and job.parallel.schedule == "breadth_first" else 0
        in_flight = min(SENDS_IN_FLIGHT, count * job.parallel.stages_per_rank) + max(1, waiting)
        size += in_flight * job.stream_bytes
    return size


class _Change(NamedTuple):
    """What some work does to the bytes in use."""

    net: int = 0
    rise: int = 0  # the most above the start, on the way


def _in_turn(changes: Iterable[_Change]) -> _Change:
    net = rise = 0
    for change in changes:
        net, rise = net + change.net, max(rise, net + change.rise)
    return _Change(net, rise)


class _Activations:
    def __init__(self, job: Job) -> None:
        self._job, self._placement, self._stream = job, job.placement, job.stream_bytes
        self._costs = {index: job.cost(index) for index in {unit.exemplar for unit in job.units}}

    def peak(self, rank: int) -> int:
        job, stages = self._job, self._placement.stages
        if job.grid.pipeline == 1:
            # Between two units, each micro-batch of the wave also holds an update or a gradient.
            path = [(Kind.FORWARD, unit) for unit in stages[0]] + [
                (Kind.BACKWARD, unit) for unit in reversed(stages[0])
            ]
            changes = (_in_turn([self._change(kind, unit, False)] * job.wave) for kind, unit in path)
            # A second micro-batch may be in the midst of a split block too.
            second = max(cost.passing * bool(cost.parts) for cost in self._costs.values()) * (job.wave > 1)
            return _in_turn(changes).rise + job.wave * self._stream + second
        keys = itertools.product(COMPUTATIONS, range(rank, len(stages), job.grid.pipeline))
        by_task = {key: self._stage(*key) for key in keys}

        def rise(short: Job) -> list[int]:
            tasks = order_tasks(job.parallel, rank, len(stages), len(short.micro_batches), training=True)
            return [_in_turn(by_task[task[:2]] for task in tasks).rise]

        return int(job.extrapolate(rise)[0]) + self._stream

    def _stage(self, kind: Kind, stage: int) -> _Change:
        units, defers = self._placement.stages[stage], self._job.parallel.defer_weight_gradients and stage > 0
        return _in_turn(self._change(kind, unit, defers) for unit in (units if kind is Kind.FORWARD else units[::-1]))

    def _change(self, kind: Kind, index: int, defers: bool) -> _Change:
        unit = self._job.units[index]
        cost = self._costs[unit.exemplar]
        if unit.kind != "block":
            return _Change(0, cost.passing if kind is Kind.FORWARD else 0)
        if index < self._placement.first_trained:
            return _Change(0, cost.kept if kind is Kind.FORWARD else 0)
        waiting = 0 if self._job.offload_inputs else self._stream
        kept, deferred = waiting if index in self._placement.recomputed else cost.kept, cost.deferred * defers
        if kind is Kind.FORWARD:
            return _Change(kept, cost.kept + self._stream)
        if kind is Kind.BACKWARD:
            return _Change(deferred - kept, max(cost.kept + cost.passing, deferred) - kept)
        return _Change(-deferred, 0)
