"""From a config to a trainer that is ready for its next step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from broadloom.checkpoint import Run, open_weights
from broadloom.comm.connect import Connection
from broadloom.config.schema import Config
from broadloom.data import PreparedData, RowSet, prepare_data, show_progress
from broadloom.errors import ConfigError
from broadloom.model.initial import InitialWeights
from broadloom.model.source import WeightSource
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import resolve_architecture
from broadloom.text import load_tokenizer
from broadloom.training.notices import announce, warn_of_frozen_tokens, warn_of_skipped_rows
from broadloom.training.objectives import Distillation, NextToken, Objective, Preference
from broadloom.training.reference import reference_table
from broadloom.training.setup import Setup, make_setup, naming_what_fits
from broadloom.training.task import Task
from broadloom.training.teacher import check_teacher, load_teacher
from broadloom.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """What a run has left to do."""

    trainer: Trainer
    training: Task
    validation: dict[str, Task]
    steps: int

    def extra(self) -> dict[str, Any]:
        """What a checkpoint holds beside the pieces."""
        setup = self.trainer.setup
        choices = setup.choice._asdict()
        updates, rows = int(self.trainer.optimizer.updates), self.training.rows.length
        return {"updates": updates, "rows": rows, "choices": choices, "chosen_for": _chosen_for(setup)}


@contextmanager
def open_run(config: Config, connection: Connection) -> Iterator[tuple[Run, Job | None]]:
    """The locked run folder, and its job, unless it has taken all its steps."""
    tokenizer = load_tokenizer(config.model)
    architecture = resolve_architecture(config.model, tokenizer.vocab_size)
    setup = make_setup(config, architecture, connection)
    teacher = check_teacher(config.distill.teacher, setup, tokenizer) if config.distill else None
    warn_of_frozen_tokens(config, tokenizer)
    with Run(config, architecture, tokenizer, connection.host) as run:
        with show_progress() as progress:
            data = prepare_data(config, tokenizer, progress)
        if data.largest_token >= architecture.vocab_size:
            problem = f"has token {data.largest_token}, but the model has only {architecture.vocab_size} tokens"
            raise ConfigError("data", f"{problem}. Tokenise it for this model, or raise model.architecture.vocab_size.")
        steps = data.steps(config.training.batch_size)
        run.begin(data=data.train.fingerprint, steps=steps, precision=setup.precision)
        warn_of_skipped_rows(config, run.step, run.extra.get("rows", data.train.length), data.train.length)
        if run.extra.get("chosen_for") == _chosen_for(setup):
            setup = replace(setup, **run.extra["choices"])
        with naming_what_fits(setup, connection.device):
            job = None if run.finished else _start(setup, connection, run, data, teacher, steps)
            try:
                yield run, job
            finally:
                if job:
                    job.trainer.optimizer.wait()  # before its memory is given to something else


def _start(
    setup: Setup, connection: Connection, run: Run, data: PreparedData, teacher: Architecture | None, steps: int
) -> Job:
    config = setup.config
    announce(setup, connection.device, steps, data.rows_per_epoch)
    trainer = Trainer(setup, setup.world(connection))

    @cache
    def load_initial_weights() -> None:
        source: WeightSource = InitialWeights(config.seed, connection.device)
        if config.model.pretrained:
            source = open_weights(config.model.pretrained, setup.architecture, source, connection.host)
        trainer.load(source)

    if run.step == 0:
        load_initial_weights()
    objective_of = _objectives(trainer, teacher, load_initial_weights, resumed=run.step > 0)
    training = Task(data.train, objective_of(data.train_once))
    validation = {name: Task(rows, objective_of(rows)) for name, rows in data.validation.items()}
    run.attach(trainer.engine.pieces(trainer.optimizer))
    trainer.engine.refresh(trainer.optimizer)
    trainer.optimizer.updates.fill_(run.extra.get("updates", 0))
    if connection.device.type == "cuda":
        torch.cuda.empty_cache()
    return Job(trainer, training, validation, steps)


def _objectives(
    trainer: Trainer, teacher: Architecture | None, load_initial_weights: Callable[[], None], resumed: bool
) -> Callable[[RowSet], Objective]:
    config, world = trainer.config, trainer.world
    if config.objective == "dpo":
        reference = partial(reference_table, trainer, load_initial_weights, resumed)
        return lambda rows: Preference(reference(rows), config.dpo.beta, world.context)
    shared: Objective = NextToken(config.training.z_loss)
    if config.distill and teacher:
        shared = Distillation(load_teacher(config.distill.teacher, teacher, trainer.setup, world), config.distill)
    return lambda rows: shared


def _chosen_for(setup: Setup) -> list[Any]:
    """While these stay the same, a resumed run keeps the planner's choices, and so its arithmetic."""
    training = setup.config.training
    given = training.model_dump(mode="json", include={*setup.choice._fields, "device"})
    return [asdict(setup.grid), setup.config.parallel.model_dump(mode="json"), given, setup.precision]
