"""Run one rank of a large job on one device, with the real trainer and an emulated link."""

import itertools
import logging
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch

from broadloom.comm.connect import connect
from broadloom.comm.link import emulated_link
from broadloom.comm.link_timing import Link, Traffic
from broadloom.config.schema import Config
from broadloom.data.rows import Rows
from broadloom.model.opening import open_architecture, open_teacher
from broadloom.model.sources.initial import InitialWeights
from broadloom.plan.estimate.hardware import peak_flops
from broadloom.plan.estimate.work import step_flops
from broadloom.text import load_tokenizer
from broadloom.training.devices import Timestamp, device_name, peak_memory
from broadloom.training.objectives import OBJECTIVES, Task
from broadloom.training.startup.setup import naming_what_fits, plan_job
from broadloom.training.trainer import Trainer

logger = logging.getLogger(__name__)

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Rehearsal:
    device: str
    ranks: int
    rank: int
    link_gbs: float
    grid: dict[str, int]
    precision: str
    micro_batch_size: int
    recompute_layers: int
    step_seconds: float
    exposed_communication_seconds: float  # how much shorter a step is when the link takes no time
    link_seconds: float  # the link is busy for this long in a step
    link_bytes: float
    tokens_per_s: float  # of the whole job, if every rank keeps this pace
    mfu: float | None
    memory_allocated: int  # peak bytes; on a CPU, of the whole process
    memory_reserved: int


@dataclass(frozen=True)
class RandomRows:
    """Full rows of random tokens: one preference pair each, or documents of one length, by default a row's."""

    length: int
    pairs: int
    sequence_length: int
    vocabulary: int
    fingerprint: str = "random"
    document: int | None = None

    def read(self, start: int, stop: int) -> Rows:
        width = self.sequence_length
        tokens = np.random.default_rng(start).integers(self.vocabulary, size=(stop - start, width + 1))
        slots = np.tile(np.arange(width), (stop - start, 1))
        if not self.pairs:
            return Rows(tokens[:, :-1], tokens[:, 1:], slots % (self.document or width))
        rejected = slots >= width // 2
        pair = np.arange(start, stop)[:, None] % self.pairs
        return Rows(tokens[:, :-1], tokens[:, 1:], slots - rejected * (width // 2), 2 * pair + rejected)


def rehearse(config: Config, ranks: int, rank: int = 0, link_gbs: float = 350.0, steps: int = 5) -> Rehearsal:
    """Weights and rows are random, so nothing is read but the model's config and tokenizer, and nothing is written."""
    with emulated_link(ranks, rank, link_gbs) as link:
        trainer, task = rehearsal_trainer(config, 2 * steps + WARM_UP_STEPS)
        with naming_what_fits(trainer.job, trainer.world.device):
            return _measure(trainer, task, link, steps)


def rehearsal_trainer(config: Config, steps: int) -> tuple[Trainer, Task]:
    """A trainer on the default process group, with random weights and enough random rows."""
    architecture = open_architecture(config.model, load_tokenizer(config.model).vocab_size)
    with connect(config.training.device) as connection:
        job = plan_job(config, architecture, connection, open_teacher(config, architecture))
        size, length = config.training.batch_size, config.data.sequence_length
        rows = RandomRows(steps * size, size if job.objective.rows == "pairs" else 0, length, architecture.vocab_size)
        with naming_what_fits(job, connection.device):
            trainer = Trainer(job, connection)
            trainer.load(InitialWeights(config.seed, connection.device))
            return trainer, Task(rows, OBJECTIVES[config.objective].for_rehearsal(trainer, rows))


def median_seconds(step: Callable[[], object], steps: int, device: torch.device) -> float:
    """On a GPU the steps are queued back to back, as in a run, and timed by the device."""
    times = [Timestamp(device)]
    for _ in range(steps):
        step()
        times.append(Timestamp(device))
    times[-1].wait()
    return statistics.median(end.seconds_since(start) for start, end in itertools.pairwise(times))


def _measure(trainer: Trainer, task: Task, link: Link, steps: int) -> Rehearsal:
    config, job, device = trainer.config, trainer.job, trainer.world.device
    numbers, norms = itertools.count(1), []

    def step() -> None:
        norms.append(trainer.step(task, next(numbers), config.optimizer.lr).values["grad_norm"])

    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    for _ in range(WARM_UP_STEPS):
        step()
    traffic = link.traffic = Traffic()
    seconds = median_seconds(step, steps, device)
    link.traffic, link.delayed = Traffic(), False
    undelayed = median_seconds(step, steps, device)
    if not all(map(math.isfinite, norms)):
        logger.warning("The stand-in values didn't stay finite, so the device may have run faster than it really will.")
    if job.precision == "fp8" and job.grid.shards > 1:
        logger.warning(
            "In FP8 the emulated link can't supply other ranks' norms, routers and scales, so the blocks ran on zeros. "
            "The step may be too fast, and a mixture sends and keeps too little. Check it with training.precision=bf16."
        )

    rows, length, ranks = config.training.batch_size, config.data.sequence_length, job.grid.ranks
    documents = [length // 2] * (2 * rows) if task.rows.pairs else [length] * rows
    peak = peak_flops(device_name(device))
    return Rehearsal(
        device=device_name(device),
        ranks=ranks,
        rank=trainer.world.everyone.rank,
        link_gbs=link.gigabytes_per_second,
        grid=asdict(job.grid),
        precision=job.precision,
        micro_batch_size=job.micro_batch_size,
        recompute_layers=job.recompute_layers,
        step_seconds=seconds,
        exposed_communication_seconds=max(0.0, seconds - undelayed),
        link_seconds=traffic.seconds / steps,
        link_bytes=traffic.bytes / steps,
        tokens_per_s=rows * length / seconds,
        mfu=step_flops(job.units, documents) / (seconds * ranks * peak) if peak else None,
        **peak_memory(device),
    )
