"""From a config to a trainer that is ready for its next step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from broadloom.checkpoint import Run, open_weights
from broadloom.checkpoint.peft import ContinuedAdapter
from broadloom.checkpoint.reading import Checkpoint
from broadloom.comm.connect import Connection
from broadloom.config.schema import Config, ParallelConfig
from broadloom.data import Continuation, PreparedData
from broadloom.errors import ConfigError
from broadloom.model.modules.weights import ModuleWeights
from broadloom.model.sources.initial import InitialWeights
from broadloom.model.weights import WeightSource
from broadloom.plan.job import Choice, Job
from broadloom.plan.layout.grid import Grid
from broadloom.spec.units import parameters_of
from broadloom.training.launch.preflight import require_shared
from broadloom.training.objectives import OBJECTIVES, Start, Task
from broadloom.training.parts import Event, Parts
from broadloom.training.samples import PromptSampler
from broadloom.training.startup.inputs import Inputs
from broadloom.training.startup.notices import announce, warn_of_frozen_tokens
from broadloom.training.startup.setup import naming_what_fits
from broadloom.training.trainer import Trainer


@dataclass(frozen=True)
class Work:
    """What a run has left to do."""

    trainer: Trainer
    training: Task
    validation: dict[str, Task]
    steps: int
    callbacks: Sequence[Callable[[Event], object]]
    continuation: Continuation
    sampler: PromptSampler | None

    def extra(self) -> dict[str, Any]:
        """What a checkpoint holds beside the pieces."""
        job, updates, rows = self.trainer.job, int(self.trainer.optimizer.updates), self.training.rows.length
        choices = {"choices": job.choice._asdict(), "chosen_for": _chosen_for(job)}
        return {"updates": updates, **self.continuation.save(rows), **choices}


@contextmanager
def open_run(config: Config, connection: Connection, parts: Parts) -> Iterator[tuple[Run, Work | None]]:
    """The locked run folder, and its work, unless it has taken all its steps."""
    inputs = Inputs(config, connection, parts)
    job = inputs.job
    with Run(config, job.architecture, inputs.tokenizer, connection.host) as run:
        if config.checkpoint.enabled:
            require_shared(connection.host, config.output)
        start = run.find_start()
        data = inputs.prepare(start)
        steps = data.steps(config.training.batch_size)
        validation = " ".join(rows.fingerprint for rows in data.validation.values())
        run.begin(
            data.train.fingerprint, steps, job.precision, validation, inputs.fingerprints, _is_read_anew(start, data)
        )
        job = with_earlier_choices(job, run.extra)
        with naming_what_fits(job, connection.device):
            work = None if run.finished else _start(job, connection, run, data, inputs, steps, parts)
            try:
                yield run, work
            finally:
                if work:
                    work.trainer.optimizer.wait()  # before its memory is given to something else


def _start(
    job: Job, connection: Connection, run: Run, data: PreparedData, inputs: Inputs, steps: int, parts: Parts
) -> Work:
    config = job.config
    announce(job, connection.device, steps, data.rows_per_epoch)
    trainer = Trainer(job, connection)

    def initial_weights() -> tuple[WeightSource, Callable[[], dict[str, Tensor]]]:
        if run.step > 0:
            run.require_initial_weights()
        return _initial_weights(job, connection)

    @cache
    def load_initial_weights() -> Callable[[], dict[str, Tensor]]:
        source, carried = initial_weights()
        trainer.load(source)
        if run.step == 0:
            warn_of_frozen_tokens(job, inputs.tokenizer, source, data.has_chats)
        return carried

    carried = load_initial_weights() if run.needs_initial_weights else dict
    start = Start(trainer, load_initial_weights, run.step > 0, parts, inputs.tokenizer, lambda: initial_weights()[0])
    objective_for = OBJECTIVES[config.objective].for_run(start)
    training = Task(data.train, objective_for(data.train_once))
    validation = {name: Task(rows, objective_for(rows)) for name, rows in data.validation.items()}
    run.attach(trainer.pieces(), trainer.targets(), carried)
    if run.step > 0:
        trainer.engine.refresh()
        trainer.optimizer.updates.fill_(run.extra.get("updates", 0))
    if connection.device.type == "cuda":
        torch.cuda.empty_cache()
    return Work(trainer, training, validation, steps, parts.callbacks, data.continuation, inputs.sampler)


def _is_read_anew(start: Checkpoint | None, data: PreparedData) -> bool:
    """Checkpoints have held a `date` since records came to be read as they are today."""
    if start is None or "date" in start.manifest.extra:
        return False
    return data.may_be_read_anew(since=start.folder.stat().st_mtime)


def _initial_weights(job: Job, connection: Connection) -> tuple[WeightSource, Callable[[], dict[str, Tensor]]]:
    """Where they come from, and the tensors beside them that only the export needs."""
    config, modules = job.config, job.architecture.modules
    fresh = InitialWeights(config.seed, connection.device)
    if config.model.pretrained and not job.architecture.is_given:
        stored = open_weights(config.model.pretrained, job.architecture, fresh, connection.host)
        adapter = config.model.adapter
        return ContinuedAdapter(adapter, job.units, job.architecture, stored) if adapter else stored, stored.carried
    if config.model.adapter:
        raise ConfigError("model.adapter", "can't be combined with model=. Give the base as model.pretrained.")
    if modules:
        own = ModuleWeights(modules, config.seed, [parameter.name for parameter in parameters_of(job.units)])
        return own, own.unused
    return fresh, dict


def with_earlier_choices(job: Job, saved: dict[str, Any]) -> Job:
    """What an older release didn't save has its default."""
    if "chosen_for" not in saved:
        return job
    *sections, precision = saved["chosen_for"]
    defaults = asdict(Grid()), ParallelConfig().model_dump(mode="json"), dict.fromkeys(Choice._fields)
    chosen_for = [*(default | section for default, section in zip(defaults, sections, strict=True)), precision]
    return replace(job, **Choice(**saved["choices"])._asdict()) if chosen_for == _chosen_for(job) else job


def _chosen_for(job: Job) -> list[Any]:
    """While these stay the same, a resumed run keeps the planner's choices, and so its arithmetic."""
    given = job.config.training.model_dump(mode="json", include={*job.choice._fields, "device"})
    return [asdict(job.grid), job.parallel.model_dump(mode="json"), given, job.precision]
