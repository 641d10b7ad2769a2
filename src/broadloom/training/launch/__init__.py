"""The way into a run: read the config, then train here or on several local ranks. Torch is imported only after that."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from broadloom.config import Config, ConfigSource, open_config
from broadloom.errors import BroadloomError
from broadloom.terminal import show_log
from broadloom.training.logs.trackers import check_trackers
from broadloom.training.parts import NO_PARTS, Event, Parts, Result, TokenObjective


def train(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    model: Any = None,
    objective: TokenObjective | str | None = None,
    callbacks: Sequence[Callable[[Event], object]] = (),
    train_data: Any = None,
    validation_data: Any = None,
    rewards: Sequence[Callable[..., Any] | tuple[Callable[..., Any], float]] = (),
) -> Result:
    """Train as a YAML file, a dict or a `Config` says, or resume that run. A keyword wins over the config.

    For several ranks, start the script that calls this with torchrun.

    Args:
        config: It may leave out what the keywords give.
        overrides: Each is `KEY=VALUE`.
        model: A causal model of transformers, with any modules of your own in it. It is copied, and stays as it is.
        objective: The name of one, or `token_objective(function)`.
        callbacks: Each is called with an `Event` after every step.
        train_data: A list of dicts, or a `datasets.Dataset`.
        validation_data: The same, or a mapping from names to such sets.
        rewards: Functions that score completions, each alone or with its weight. They make the objective `grpo`.
    """
    if not logging.getLogger("broadloom").hasHandlers():
        show_log()
    objective = objective or ("grpo" if rewards else None)
    if isinstance(objective, str):
        overrides, objective = [*overrides, f"objective={objective}"], None
    parts = Parts(model, objective, callbacks, train_data, validation_data, rewards)
    with open_config(config, overrides) as checked:
        return _train(checked, parts)


def launch(config: ConfigSource, overrides: Iterable[str], ranks: int | None) -> None:
    with open_config(config, overrides) as checked:
        on_ranks(partial(_train, checked, NO_PARTS), ranks)


def on_ranks(job: Callable[[], object], ranks: int | None) -> None:
    """`ranks` fork from this process, which therefore must not have computed anything with torch."""
    if ranks is not None and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise BroadloomError("WORLD_SIZE is set, so a launcher such as torchrun started the ranks. Leave out --ranks.")
    if ranks is None or ranks == 1:
        job()
    else:
        from broadloom.training.launch.local_ranks import run_on_local_ranks

        run_on_local_ranks(job, ranks)


def _train(config: Config, parts: Parts) -> Result:
    check_trackers(config.logging)
    config = parts.applied_to(config)
    parts = parts.with_rewards(config)

    from broadloom.training import loop

    return loop.train(config, parts)
