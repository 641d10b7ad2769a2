"""`broadloom inspect`."""

from typing import Annotated

import typer

from broadloom.cli.arguments import AsJson, ConfigFile, Overrides, print_json
from broadloom.cli.prepare import describe
from broadloom.config import open_config
from broadloom.errors import BroadloomError
from broadloom.terminal import printable


def inspect(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 2,
    step: Annotated[int, typer.Option(min=1, help="Start at this step's first row.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show rows as training will see them, with the trained tokens marked, and what was dropped and why."""
    from broadloom.data import IGNORED, prepare_data, show_progress
    from broadloom.data.inspection import row_documents
    from broadloom.text import load_tokenizer

    with open_config(config, overrides or ()) as settings, show_progress() as progress:
        tokenizer = load_tokenizer(settings.model)
        data = prepare_data(settings, tokenizer, progress)
    facts, text = describe(data, settings)
    if step > facts["steps"]:
        raise BroadloomError(f"--step {step} is past the run's last step, {facts['steps']}.")

    first = (step - 1) * settings.training.batch_size
    batch = data.train.read(first, min(first + rows, data.train.length))
    facts["rows"] = []
    lines = []
    for row, labels in enumerate(batch.labels):
        documents = list(row_documents(batch, row, tokenizer))
        targets = int((labels != IGNORED).sum())
        arrays = {name: getattr(batch, name)[row].tolist() for name in ("tokens", "labels", "positions")}
        marked = [[stretch._asdict() for stretch in document] for document in documents]
        facts["rows"].append({"row": first + row, "target_tokens": targets, "documents": marked, **arrays})
        lines.append(
            typer.style(f"Row {first + row}: {targets:,} targets, shown as {_marked('this', True)}", bold=True)
        )
        for number, document in enumerate(documents, 1):
            lines.append(typer.style(f"--- {number} of {len(documents)}", dim=True))
            lines.append("".join(_marked(*stretch) for stretch in document))
        lines.append("")
    if as_json:
        print_json(facts)
    else:
        typer.echo("\n".join([*lines, text]))  # leaves the colours out, off a terminal


def _marked(text: str, trained: bool) -> str:
    return typer.style(f"«{printable(text)}»", fg="green") if trained else printable(text)
