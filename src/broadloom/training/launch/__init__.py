"""The way into a run: read the config, then train here or on several local ranks. Torch is imported only after that."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import partial

from broadloom.config import Config, ConfigSource, open_config
from broadloom.errors import BroadloomError
from broadloom.terminal import show_log
from broadloom.training.logs.trackers import check_trackers


def train(config: ConfigSource, overrides: Iterable[str] = ()) -> None:
    """Train as a YAML file, a dict or a `Config` says, or resume that run. Each override is `KEY=VALUE`.

    For several ranks, start the script that calls this with torchrun.
    """
    if not logging.getLogger("broadloom").hasHandlers():
        show_log()
    launch(config, overrides, ranks=None)


def launch(config: ConfigSource, overrides: Iterable[str], ranks: int | None) -> None:
    with open_config(config, overrides) as checked:
        check_trackers(checked.logging)
        on_ranks(partial(_train, checked), ranks)


def on_ranks(job: Callable[[], None], ranks: int | None) -> None:
    """`ranks` fork from this process, which therefore must not have computed anything with torch."""
    if ranks is not None and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise BroadloomError("WORLD_SIZE is set, so a launcher such as torchrun started the ranks. Leave out --ranks.")
    if ranks is None or ranks == 1:
        job()
    else:
        from broadloom.training.launch.local_ranks import run_on_local_ranks

        run_on_local_ranks(job, ranks)


def _train(config: Config) -> None:
    from broadloom.training import loop

    loop.train(config)
