"""`broadloom lm-eval`."""

import json
import sys
from typing import Annotated

import typer

from broadloom.cli.arguments import Device, ModelName, Precision, require_extra
from broadloom.errors import BroadloomError


def lm_eval(
    model: ModelName,
    options: Annotated[
        list[str], typer.Argument(metavar="OPTIONS", help="lm-eval's own, such as --tasks hellaswag --limit 100.")
    ],
    device: Device = None,
    precision: Precision = None,
) -> None:
    """Score a model on the tasks of EleutherAI's lm-eval."""
    require_extra("lm-eval", "lm_eval")
    if model.startswith("-") or any(option.partition("=")[0] in ("--model", "-M") for option in options):
        raise BroadloomError("Give the model first, with no option: broadloom lm-eval MODEL --tasks NAME.")

    from lm_eval.__main__ import cli_evaluate

    import broadloom.serving.harness  # noqa: F401 - registers the model
    from broadloom.serving.loading import choose_device

    ours = ["--model", "broadloom", "--model_args", json.dumps({"pretrained": model, "precision": precision})]
    defaults = ["--device", choose_device(device).type, "--batch_size", "auto"]
    sys.argv = ["broadloom lm-eval", "run", *ours, *defaults, *options]
    cli_evaluate()
