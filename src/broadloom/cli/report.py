"""`broadloom report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders, running or finished.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. By default report.html in the first run's folder.")
    ] = None,
) -> None:
    """Write one self-contained HTML page of plots."""
    from broadloom.report.page import write_report

    print(write_report(runs, output))
