"""Arguments that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings that win over the file's, such as optimizer.lr=1e-4."),
]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a Hugging Face folder or a run folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def print_json(result: Any) -> None:
    print(json.dumps(result))
