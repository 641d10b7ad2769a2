"""`broadloom export`."""

from pathlib import Path
from typing import Annotated

import typer

from broadloom.cli.arguments import PrecisionName


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, one of its checkpoints, or an adapter.")],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder, or an earlier export.")],
    dtype: Annotated[PrecisionName | None, typer.Option(help="By default fp32 after an fp32 run, else bf16.")] = None,
) -> None:
    """Write a checkpoint of any layout as a Hugging Face folder, on one CPU."""
    from broadloom import checkpoint

    checkpoint.export(run, folder, None if dtype is None else dtype.value)
