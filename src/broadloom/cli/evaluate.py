"""`broadloom eval`."""

import math
from enum import StrEnum
from typing import Annotated

import typer

from broadloom.cli.arguments import AsJson, ModelName, Precision, print_json


class Scored(StrEnum):
    pretrain = "pretrain"
    sft = "sft"


def evaluate(
    model: ModelName,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A path, or a source such as {path: a, format: chat}.")],
    objective: Annotated[Scored, typer.Option(help="Score every token, or only the answers.")] = Scored.pretrain,
    sequence_length: Annotated[int | None, typer.Option(min=2, help="Tokens in a packed row.")] = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's mean loss per target token."""
    from broadloom.training import evaluation

    score = evaluation.evaluate(model, data, objective.value, sequence_length, precision.value if precision else None)
    # Past a loss of about 709 the perplexity doesn't fit a float, and JSON has no infinity or NaN.
    loss = score.loss if math.isfinite(score.loss) else None
    perplexity = math.exp(score.loss) if score.loss < 700 else None
    if as_json:
        print_json({"loss": loss, "perplexity": perplexity, "target_tokens": score.target_tokens})
    else:
        print(f"loss {score.loss:.6f}  perplexity {perplexity or math.inf:.5g}  target tokens {score.target_tokens:,}")
