"""Arguments and checks that several commands share."""

import json
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from broadloom.errors import BroadloomError


def _not_blank(text: str) -> str:
    if not text.strip():
        raise typer.BadParameter("it is empty.")
    return text


class DeviceName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class PrecisionName(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


Device = Annotated[DeviceName | None, typer.Option(help="By default cuda, where there is a GPU.")]
Precision = Annotated[PrecisionName | None, typer.Option(help="By default bf16 on a GPU and fp32 on a CPU.")]
ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings that win over the file's, such as optimizer.lr=1e-4."),
]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", callback=_not_blank, help="A hub name, a Hugging Face folder or a run folder.")
]
Ranks = Annotated[int | None, typer.Option(min=1, help="Start this many ranks on this machine.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def print_json(result: Any) -> None:
    print(json.dumps(result))


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise BroadloomError(f"`broadloom {extra}` needs more packages. Run: pip install 'broadloom[{extra}]'")
