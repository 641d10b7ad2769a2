"""The training loop. There is one, for every objective and layout."""

import logging

from broadloom.checkpoint import Run
from broadloom.comm.agreement import on_first_rank
from broadloom.comm.connect import Connection, connect
from broadloom.config.hub import EXPORT
from broadloom.config.schema import Config
from broadloom.training.checkpointing import Checkpointing
from broadloom.training.launch.stopping import Stopper
from broadloom.training.learning_rate import learning_rate
from broadloom.training.logs.journal import last_row
from broadloom.training.logs.metrics import Metrics
from broadloom.training.parts import Event, Parts, Result
from broadloom.training.startup.work import Work, open_run

logger = logging.getLogger(__name__)


def train(config: Config, parts: Parts) -> Result:
    with (
        Stopper(config.training.time_limit_minutes) as stopper,
        connect(config.training.device, config.parallel.timeout_minutes) as connection,
        open_run(config, connection, parts) as (run, work),
    ):
        stop = work and _take_steps(config, connection, run, work, stopper)
        if not stop:
            run.finish()
        row = on_first_rank(connection.host, lambda: last_row(run.folder))
    if stop:
        logger.info(f"Stopped by {stop}. The same command goes on from step {run.step}.")
    exported = config.checkpoint.enabled and not stop
    return Result(row.get("step", run.step), row, run.folder / EXPORT if exported else None)


def _take_steps(config: Config, connection: Connection, run: Run, work: Work, stopper: Stopper) -> str | None:
    """Returns why the run stopped, if that was before its end."""
    evaluate_every = config.training.evaluate_every or work.steps
    stopper.defer_signals()
    with (
        Metrics(work.trainer.job, connection, run.step, work.steps) as metrics,
        Checkpointing(run, work, metrics) as checkpointing,
    ):
        for step in range(run.step + 1, work.steps + 1):
            last, lr = step == work.steps, learning_rate(config.optimizer, step, work.steps)
            with metrics.timing(step):
                values, counts = work.trainer.step(work.training, step, lr, run.before_update)
            validation = _validate(config, work, step) if last or step % evaluate_every == 0 else {}
            measured = metrics.record(step, values | validation, counts.tokens, counts.flops)
            if work.trainer.balancer:
                metrics.record_loads(step, work.trainer.balancer.loads)
            for callback in work.callbacks:
                callback(Event(step, measured(), stopper.ask))
            stop = None if last else stopper.requested(connection.host)
            checkpointing.after_step(step, validation.get("validation_loss"), final=last or bool(stop))
            if run.out_of_patience and not last:
                logger.info(f"The run ends at step {step}, as its validation loss has stopped improving.")
                break
            if stop:
                return stop
    return None


def _validate(config: Config, work: Work, step: int) -> dict[str, float]:
    """Each metric's mean over the sets, and each set's own where there are several."""
    if work.sampler:
        work.sampler.answer(work.trainer.engine, step)
    values: dict[str, float] = {}
    for name, task in work.validation.items():
        for metric, mean in work.trainer.evaluate(task, config.training.evaluate_rows).means.items():
            key = f"validation_{metric}"
            values[key] = values.get(key, 0.0) + mean / len(work.validation)
            if len(work.validation) > 1:
                values[f"{key}/{name}"] = mean
    return values
