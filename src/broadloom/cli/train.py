"""`broadloom train`."""

from typing import Annotated

import typer

from broadloom.cli.arguments import ConfigFile, Overrides
from broadloom.training.launch import launch


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="Start this many ranks on this machine.")] = None,
) -> None:
    """Train a model. The same command resumes a run that stopped."""
    launch(config, overrides or (), ranks)
