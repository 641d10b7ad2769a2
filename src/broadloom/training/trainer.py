"""One training step, for every objective and layout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.comm.connect import Connection
from broadloom.engine.engine import Engine
from broadloom.engine.gradients import Gradients
from broadloom.engine.optim.adamw import AdamW
from broadloom.engine.state import Piece
from broadloom.model.weights import WeightSource
from broadloom.plan.estimate.offload import early_moments
from broadloom.plan.job import Job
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
        self.optimizer = AdamW(self.engine.state, self.config.optimizer, early)
        self.gradients = Gradients(self.engine.state)
        self.loader = DataLoader(job.units, self.world, job.micro_batch_size, fixed_shapes=job.cuda_graph)
        self._graphed = GraphedPass() if job.cuda_graph else None

    def load(self, source: WeightSource) -> None:
        self.engine.load(source, self.optimizer.shards)

    def pieces(self) -> list[Piece]:
        return self.engine.pieces(self.optimizer.shards)

    def step(self, task: Task, step: int, lr: float, before_update: Callable[[], None] | None = None) -> StepResult:
        """Steps count from 1. The update is left running beside what comes next: see `AdamW.finish`."""
        size = self.config.training.batch_size
        noise_key = (self.config.seed, step) if self.config.model.lora else None
        micro_batches, counts = self.loader.load(task.rows, range((step - 1) * size, step * size), noise_key)
        scale = torch.full((), 1 / max(1, task.objective.divisor(counts)), device=self.world.device)
        if self._graphed:
            self.optimizer.wait()  # a graph can't wait for each unit's update
        sums = (self._graphed or run_objective)(self.engine, task.objective, micro_batches, scale)
        self.gradients.sum_copies()
        totals = self.world.everyone.sum(torch.cat([sums * scale, self.gradients.squared_norm()[None]]))
        norm = totals[-1].sqrt()
        if before_update:
            before_update()
        self.optimizer.step(lr, norm, self.engine.note_update)
        means = dict(zip(task.objective.spec.metrics, totals[:-1], strict=True))
        return StepResult({**means, "grad_norm": norm, "lr": lr, "target_tokens": counts.targets}, counts)

    def evaluate(self, task: Task, limit: int | None = None) -> Score:
        return score_rows(self.engine, self.loader, task, self.config.training.batch_size, limit)
