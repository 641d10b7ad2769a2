"""TensorBoard and Weights & Biases. They get a copy of each line of `metrics.jsonl`, and can't end a run."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from broadloom.config.schema import Config, LoggingConfig
from broadloom.errors import ConfigError, summary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Tracker:
    name: str
    log: Callable[[int, dict[str, float]], None]
    close: Callable[[], None]


def check_trackers(settings: LoggingConfig) -> None:
    for extra in ("tensorboard", "wandb"):
        if getattr(settings, extra) and find_spec(extra) is None:
            raise ConfigError(f"logging.{extra}", f"{extra} isn't installed. Run: pip install 'broadloom[{extra}]'")


class Trackers:
    def __init__(self, config: Config, done: int, first_started: float) -> None:
        self._trackers = []
        if config.logging.wandb:
            self._trackers.append(_wandb(config, first_started))
        if config.logging.tensorboard:
            self._trackers.append(_tensorboard(config, done))

    def log(self, step: int, row: Mapping[str, float | None]) -> None:
        values = {key: value for key, value in row.items() if value is not None and key != "step"}
        for tracker in list(self._trackers):
            try:
                tracker.log(step, values)
            except Exception as error:
                logger.warning(f"{tracker.name} failed at step {step} and gets no more: {summary(error)}")
                self._trackers.remove(tracker)

    def close(self) -> None:
        for tracker in self._trackers:
            try:
                tracker.close()
            except Exception as error:
                logger.warning(f"{tracker.name} may lack the last steps: {summary(error)}")


def _tensorboard(config: Config, done: int) -> _Tracker:
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides what a killed run logged after its last checkpoint.
    writer = SummaryWriter(config.output / "tensorboard", purge_step=done + 1, flush_secs=10)

    def log(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return _Tracker("TensorBoard", log, writer.close)


def _wandb(config: Config, first_started: float) -> _Tracker:
    import wandb

    # Its files stay in its own folder, so that nothing about the account reaches the run folder.
    try:
        run = wandb.init(
            project=config.logging.wandb,
            name=config.output.resolve().name,
            id=hashlib.sha256(repr(first_started).encode()).hexdigest()[:16],
            resume="allow",
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise ConfigError("logging.wandb", f"{error} Run `wandb login`, or set WANDB_MODE=offline.") from error
    # Its own step counter can't go back, as a resumed run does.
    run.define_metric("*", step_metric="step")
    return _Tracker("Weights & Biases", lambda step, values: run.log({"step": step, **values}), run.finish)
