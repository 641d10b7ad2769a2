"""`broadloom prepare`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from broadloom.cli.arguments import AsJson, ConfigFile, Overrides, print_json
from broadloom.config import Config, open_config
from broadloom.config.hub import fetch_weights
from broadloom.terminal import printable

if TYPE_CHECKING:
    from broadloom.data import PreparedData


def prepare(config: ConfigFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Tokenise a run's data and download its models ahead of time. It needs no GPU, and `train` finds the result."""
    from broadloom.data import prepare_data, show_progress
    from broadloom.text import load_tokenizer

    with open_config(config, overrides or ()) as settings:
        with show_progress() as progress:
            data = prepare_data(settings, load_tokenizer(settings.model), progress)
        fetch_weights(settings)
    facts, text = describe(data, settings)
    if as_json:
        print_json(facts)
    else:
        print(text)


def describe(data: "PreparedData", config: Config) -> tuple[dict[str, Any], str]:
    """The sizes of the data and the run, for programs and for people."""
    from broadloom.data.inspection import summarise

    steps = data.steps(config.training.batch_size)
    epochs = data.train.length / data.rows_per_epoch
    facts: dict[str, Any] = {"steps": steps, "epochs": epochs, "rows_per_epoch": data.rows_per_epoch}
    lines = []
    for role, sources in (("train", data.train_sources), ("validation", data.validation_sources)):
        summaries = [summarise(source, config.data.sequence_length) for source in sources]
        facts[role] = [asdict(summary) for summary in summaries]
        lines += [f"{role} " + "\n".join(summary.lines()) for summary in summaries]
    lines.append(f"steps: {steps:,}; rows in a step: {config.training.batch_size:,}; epochs: {epochs:.3g}")
    return facts, printable("\n".join(lines))
