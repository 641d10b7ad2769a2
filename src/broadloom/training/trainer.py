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
from broadloom.spec.layers import Router
from broadloom.training.balance import Balancer
from broadloom.training.batches import Counts, DataLoader
from broadloom.training.evaluation import Score, score_rows
from broadloom.training.graph import GraphedPass
from broadloom.training.objectives import Task, run_objective
from broadloom.training.setup import job_world, own_hardware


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
        self.balancer = Balancer(job, self.engine) if any(job.architecture.find(Router)) else None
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
        means, norm, counts = self._backward(task, step, self.config.training.batch_size)
        if before_update:
            before_update()
        # With no targets there is nothing to learn, and momentum and decay must not move the weights either.
        self.optimizer.step(lr, norm if task.objective.divisor(counts) else norm * math.nan, self.engine.note_update)
        values = dict(zip(task.objective.spec.metrics, means, strict=True))
        if self.balancer:
            values |= self.balancer.finish_step(norm)
        return StepResult({**values, "grad_norm": norm, "lr": lr, "target_tokens": counts.targets}, counts)

    def has_finite_gradient(self, task: Task, step: int, whole_step: bool) -> bool:
        """On a step's rows, or only its first micro-batches. Nothing is updated, and this waits for the device."""
        rows = self.config.training.batch_size if whole_step else self.job.micro_batch_size * self.job.grid.data
        return bool(self._backward(task, step, rows)[1].isfinite())

    def has_weights_below(self, limit: float) -> bool:
        """Of the trained weights on all ranks. Call it after `optimizer.finish`; it waits for the device."""
        shadows = [unit.shadow for unit in self.engine.state.units.values() if len(unit.shadow)]
        below = all(torch.stack(torch.aminmax(shadow)).abs().max() < limit for shadow in shadows)
        return not self.world.host.max(torch.tensor(int(not below)))

    def _backward(self, task: Task, step: int, most_rows: int) -> tuple[Tensor, Tensor, Counts]:
        """Leaves the gradient in the shards. Returns the metrics' means and the gradient's norm, over all ranks."""
        size = self.config.training.batch_size
        noise_key = (self.config.seed, step) if self.config.model.lora or not self.job.architecture.is_native else None
        rows = range((step - 1) * size, step * size)[:most_rows]
        micro_batches, counts = self.loader.load(task.rows, rows, noise_key)
        scale = torch.full((), 1 / max(1, task.objective.divisor(counts)), device=self.world.device)
        if self.balancer:
            micro_batches = self.balancer.open_ledgers(micro_batches, counts.tokens)
        if self._graphed:
            self.optimizer.wait()  # a graph can't wait for each unit's update
        sums = (self._graphed or run_objective)(self.engine, task.objective, micro_batches, scale)
        self.gradients.sum_copies()
        totals = self.world.everyone.sum(torch.cat([sums * scale, self.gradients.squared_norm()[None]]))
        return totals[:-1], totals[-1].sqrt(), counts

    def evaluate(self, task: Task, limit: int | None = None) -> Score:
        return score_rows(self.engine, self.loader, task, self.config.training.batch_size, limit)
