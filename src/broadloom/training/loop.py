"""The training loop. There is one, for every objective and layout."""

import logging

from broadloom.checkpoint import Run
from broadloom.comm.connect import Connection, connect
from broadloom.config.schema import Config
from broadloom.training.launch.stopping import Stopper
from broadloom.training.learning_rate import learning_rate
from broadloom.training.logs.metrics import Metrics
from broadloom.training.start import Job, open_run

logger = logging.getLogger(__name__)


def train(config: Config) -> None:
    with (
        Stopper(config.training.time_limit_minutes) as stopper,
        connect(config.training.device, config.parallel.timeout_minutes) as connection,
        open_run(config, connection) as (run, job),
    ):
        stop = job and _take_steps(config, connection, run, job, stopper)
        if not stop:
            run.finish()
    if stop:
        logger.info(f"Stopped by {stop}. The same command goes on from step {run.step}.")


def _take_steps(config: Config, connection: Connection, run: Run, job: Job, stopper: Stopper) -> str | None:
    """Returns why the run stopped, if that was before its end."""
    evaluate_every = config.training.evaluate_every or job.steps
    stopper.defer_signals()
    with Metrics(job.trainer.setup, connection, run.step, job.steps) as metrics:
        for step in range(run.step + 1, job.steps + 1):
            last, lr = step == job.steps, learning_rate(config.optimizer, step, job.steps)
            with metrics.timing(step):
                values, counts = job.trainer.step(job.training, step, lr, run.before_update)
            validation = _validate(config, job) if last or step % evaluate_every == 0 else {}
            metrics.record(step, values | validation, counts.tokens, counts.flops)
            stop = None if last else stopper.requested(connection.host)
            if stop or last or (run.is_due(step) and metrics.healthy()):
                metrics.flush()
                job.trainer.optimizer.finish()
                run.save(step, job.extra(), validation.get("validation_loss"))
            if stop:
                return stop
    return None


def _validate(config: Config, job: Job) -> dict[str, float]:
    """Each metric's mean over the sets, and each set's own where there are several."""
    values: dict[str, float] = {}
    for name, task in job.validation.items():
        for metric, mean in job.trainer.evaluate(task, config.training.evaluate_rows).means.items():
            key = f"validation_{metric}"
            values[key] = values.get(key, 0.0) + mean / len(job.validation)
            if len(job.validation) > 1:
                values[f"{key}/{name}"] = mean
    return values
