"""One training step, for every objective and layout."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.comm.connect import Connection
from broadloom.engine.engine import Engine
from broadloom.engine.gradients import Gradients
from broadloom.engine.optim.optimizer import Optimizer
from broadloom.engine.state import Piece
from broadloom.model.weights import WeightSource
from broadloom.plan.estimate.offload import early_moments
from broadloom.plan.job import Job
from broadloom.training.balance import Balancer
from broadloom.training.batches import Counts, DataLoader
from broadloom.training.graph import GraphedPass
from broadloom.training.objectives.base import Objective, Score, StepData, Task, run_objective
from broadloom.training.startup.setup import job_world, own_hardware


class StepResult(NamedTuple):
    values: dict[str, Tensor | float]  # the same on every rank; tensors are still being worked out on the device
    counts: Counts


class Trainer:
    def __init__(self, job: Job, connection: Connection) -> None:
        """Every rank calls this together."""
        self.job, self.config, self.world = job, job.config, job_world(job, connection)
        self.engine = Engine.of(job, self.world)
        early = early_moments(job, own_hardware(self.world.device)) if self.config.optimizer.offload else {}
        self.optimizer = Optimizer(self.engine.state, self.config.optimizer, early)
        self.gradients = Gradients(self.engine.state)
        self.loader = DataLoader(job.units, self.world, job.micro_batch_size, fixed_shapes=job.cuda_graph)
        self.balancer = Balancer(job, self.engine) if job.architecture.has_experts else None
        self._graphed = GraphedPass() if job.cuda_graph else None

    def load(self, source: WeightSource) -> None:
        self.engine.load(source, self.optimizer.filling(moments=False))

    def pieces(self) -> list[Piece]:
        return list(self.engine.pieces(self.optimizer.stretches()))

    def targets(self) -> Iterator[Piece]:
        """Pieces to restore a checkpoint into, each before the next is asked for. Then `refresh` the engine."""
        return self.engine.pieces(self.optimizer.filling(moments=True))

    def step(self, task: Task, step: int, lr: float, before_update: Callable[[], None] | None = None) -> StepResult:
        """Steps count from 1. The update is left running beside what comes next: see `Optimizer.finish`."""
        data = self._load(task, step, self.config.training.batch_size)
        objective, counts = task.objective, data.counts
        updates = [self._update(objective, data, lr, before_update) for _ in range(objective.spec.updates)]
        means = {key: sum(each[key] for each in updates) / len(updates) for key in updates[0]} if updates[1:] else {}
        values = {**updates[0], **means, "lr": lr, "target_tokens": counts.targets, **data.values}
        return StepResult(values, counts._replace(flops=counts.flops * len(updates)))

    def has_finite_gradient(self, task: Task, step: int, whole_step: bool) -> bool:
        """On a step's rows, or only its first micro-batches. Nothing is updated, and this waits for the device."""
        rows = self.config.training.batch_size if whole_step else self.job.micro_batch_size * self.job.grid.data
        trial = Task(task.rows, task.objective.for_trial())
        return bool(self._backward(trial.objective, self._load(trial, step, rows))[1].isfinite())

    def has_weights_below(self, limit: float) -> bool:
        """Of the trained weights on all ranks. Call it after `optimizer.finish`; it waits for the device."""
        shadows = [unit.shadow for unit in self.engine.state.units.values() if len(unit.shadow)]
        below = all(torch.stack(torch.aminmax(shadow)).abs().max() < limit for shadow in shadows)
        return not self.world.host.max(torch.tensor(int(not below)))

    def _load(self, task: Task, step: int, most_rows: int) -> StepData:
        size = self.config.training.batch_size
        span = range((step - 1) * size, step * size)[:most_rows]
        may_drop = self.config.model.lora or self.job.architecture.may_have_dropout
        return task.objective.load(self.loader, task.rows, span, (self.config.seed, step) if may_drop else None)

    def _update(
        self, objective: Objective, data: StepData, lr: float, before_update: Callable[[], None] | None
    ) -> dict[str, Tensor]:
        means, norm = self._backward(objective, data)
        if before_update:
            before_update()
        # With no targets there is nothing to learn, and momentum and decay must not move the weights either.
        self.optimizer.step(lr, norm if objective.divisor(data.counts) else norm * math.nan, self.engine.note_update)
        values = dict(zip(objective.spec.metrics, means, strict=True))
        if self.balancer:
            values |= self.balancer.finish_step(norm)
        return values | {"grad_norm": norm}

    def _backward(self, objective: Objective, data: StepData) -> tuple[Tensor, Tensor]:
        """Leaves the gradient in the shards. Returns the metrics' means and the gradient's norm, over all ranks."""
        micro_batches, counts, _ = data
        scale = torch.full((), 1 / max(1, objective.divisor(counts)), device=self.world.device)
        if self.balancer:
            micro_batches = self.balancer.open_ledgers(micro_batches, counts.tokens)
        if self._graphed:
            self.optimizer.wait()  # a graph can't wait for each unit's update
        sums = (self._graphed or run_objective)(self.engine, objective, micro_batches, scale)
        self.gradients.sum_copies()
        totals = self.world.everyone.sum(torch.cat([sums * scale, self.gradients.squared_norm()[None]]))
        return totals[:-1], totals[-1].sqrt()

    def evaluate(self, task: Task, limit: int | None = None) -> Score:
        return task.objective.evaluate(self.engine, self.loader, task.rows, self.config.training.batch_size, limit)
