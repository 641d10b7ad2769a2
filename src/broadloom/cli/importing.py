"""`broadloom import`."""

from pathlib import Path
from typing import Annotated

import typer


def import_config(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A config of Fast-LLM, axolotl or LLaMA-Factory.")],
    ranks: Annotated[int, typer.Option(min=1, help="The GPUs that it ran on, since its batch may count for each.")] = 1,
) -> None:
    """Print another trainer's config as Broadloom's, with a comment on each key that couldn't be carried over."""
    from broadloom import importing

    print(importing.import_config(file, ranks), end="")
