"""`broadloom doctor`."""

import sys
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from broadloom.cli.arguments import AsJson, Overrides, Ranks, print_json
from broadloom.config import Config, open_config
from broadloom.errors import RankError
from broadloom.terminal import printable
from broadloom.training.launch import on_ranks


def doctor(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG]", help="Also check this run's inputs.")] = None,
    overrides: Overrides = None,
    ranks: Ranks = None,
    as_json: AsJson = False,
) -> None:
    """Check and measure this machine, or under torchrun the whole job, before hours are spent on it."""
    with open_config(config, overrides or ()) if config else nullcontext() as settings:
        on_ranks(partial(_examine, settings, as_json), ranks)


def _examine(config: Config | None, as_json: bool) -> None:
    from broadloom.doctor.display import describe
    from broadloom.doctor.examination import examine

    if (findings := examine(config)) is None:
        return
    if as_json:
        print_json(asdict(findings))
    else:
        print(printable("\n".join(describe(findings))))
    sys.stdout.flush()  # a rank that fails exits at once
    if findings.problems:
        raise RankError("\n".join(findings.problems))
