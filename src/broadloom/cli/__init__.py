"""The `broadloom` command. Each subcommand is one thin file, and imports what is slow only when it runs."""

import io
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from broadloom.cli.cache import cache
from broadloom.cli.doctor import doctor
from broadloom.cli.evaluate import evaluate
from broadloom.cli.export import export
from broadloom.cli.generate import generate
from broadloom.cli.importing import import_config
from broadloom.cli.inspect import inspect
from broadloom.cli.lm_eval import lm_eval
from broadloom.cli.plan import plan
from broadloom.cli.prepare import prepare
from broadloom.cli.recall import recall, recall_data
from broadloom.cli.rehearse import rehearse
from broadloom.cli.report import report
from broadloom.cli.serve import serve
from broadloom.cli.train import train
from broadloom.errors import BroadloomError
from broadloom.terminal import print_error, show_log

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "generate": generate,
    "serve": serve,
    "lm-eval": lm_eval,
    "export": export,
    "import": import_config,
    "prepare": prepare,
    "inspect": inspect,
    "plan": plan,
    "doctor": doctor,
    "rehearse": rehearse,
    "report": report,
    "recall": recall,
    "recall-data": recall_data,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name, command in COMMANDS.items():
    app.command(name, context_settings={"ignore_unknown_options": command is lm_eval})(command)
app.add_typer(cache, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"broadloom {version('broadloom')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pretrain, fine-tune and align language models from one YAML file."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. What the user can fix gets one message, and only a bug gets a traceback."""
    show_log()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    try:
        app(arguments, prog_name="broadloom")
    except (BroadloomError, OSError) as error:
        print_error(error)
        sys.exit(1)
