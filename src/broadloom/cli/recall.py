"""`broadloom recall` and `broadloom recall-data`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from broadloom.cli.arguments import AsJson, Device, ModelName, Precision, print_json
from broadloom.disk import replacing
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

Text = Annotated[
    str | None, typer.Option(metavar="DATA", help="The text to hide keys in. By default Python's own sources.")
]
Seed = Annotated[int, typer.Option(min=0, help="Decides the keys and the stretches of text.")]
LONGEST_DEFAULT = 32768


def recall(
    model: ModelName,
    text: Text = None,
    lengths: Annotated[
        str | None, typer.Option(help="Such as 1024,4096. By default the model's limit (32768 at most), 1/4 and 1/16.")
    ] = None,
    depths: Annotated[int, typer.Option(min=2, help="Evenly spaced places, from the start to the end.")] = 11,
    trials: Annotated[int, typer.Option(min=1, help="Keys for each length and depth.")] = 5,
    heat_map: Annotated[Path, typer.Option(help="Where to write the picture, as SVG.")] = Path("recall.svg"),
    seed: Seed = 0,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts that run at once.")] = 8,
    device: Device = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Hide a key at each depth of a text, at each length, and count how often a model finds it."""
    chosen = _parse_lengths(lengths)
    if heat_map.suffix != ".svg" or not heat_map.parent.is_dir():
        raise BroadloomError(f"--heat-map {heat_map} must be a file ending in .svg, in a folder that exists.")

    from rich.console import Console

    from broadloom.generation.heat_map import HeatMap
    from broadloom.generation.recall import Haystack, measure_recall
    from broadloom.serving.files import read_haystack
    from broadloom.serving.loading import load_generator

    corpus = read_haystack(text)
    generator = load_generator(model, device, precision)
    haystack, limit = Haystack(corpus, generator.tokenizer, "test", seed), generator.max_positions
    longest = min(limit, LONGEST_DEFAULT)
    chosen = chosen or [*(longest // part for part in (16, 4) if longest // part >= haystack.shortest), longest]
    if chosen[-1] > limit:
        raise BroadloomError(f"--lengths has {chosen[-1]:,}, but the model allows {limit:,} tokens. Lower it.")

    places, accuracy = [index / (depths - 1) for index in range(depths)], []
    for length in chosen:
        accuracy.append(measure_recall(generator, haystack, length, places, trials, batch_size))
        mean, worst = sum(accuracy[-1]) / depths, min(accuracy[-1])
        logger.info(f"{length:,} tokens: {mean:.1%} found, and {worst:.1%} at the worst depth")
    result = HeatMap(model, chosen, places, trials, accuracy)
    if as_json:
        print_json(asdict(result))
    else:
        Console(width=max(80, 12 + 5 * depths)).print(result.table())
    heat_map.write_text(result.svg(), encoding="utf-8")
    logger.info("Wrote %s.", heat_map)


def recall_data(
    output: Annotated[Path, typer.Argument(metavar="FILE", help="The JSON Lines file to write.")],
    length: Annotated[int, typer.Option(min=1, help="Tokens in the longest example, with its answer.")] = 1024,
    examples: Annotated[int, typer.Option(min=1, help="How many to write.")] = 10_000,
    tokenizer: Annotated[
        str, typer.Option(help="What counts the tokens: bytes, a tokenizer.json or a model.")
    ] = "bytes",
    text: Text = None,
    seed: Seed = 0,
) -> None:
    """Write training data for `recall`, with none of its keys and none of its text."""
    from broadloom.config.schema import ModelConfig
    from broadloom.generation.recall import Haystack
    from broadloom.serving.files import read_haystack
    from broadloom.text import load_tokenizer

    if output.exists():
        raise BroadloomError(f"{output} exists. Remove it, or name another file.")
    haystack = Haystack(read_haystack(text), load_tokenizer(ModelConfig(tokenizer=tokenizer)), "train", seed)
    records = haystack.examples(length, examples)
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output) as partial, partial.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    logger.info(
        f"Wrote {examples:,} examples to {output}. Train with `objective: sft` and `data.sequence_length: {length}`."
    )


def _parse_lengths(text: str | None) -> list[int]:
    try:
        return sorted({int(part) for part in text.split(",")}) if text is not None else []
    except ValueError:
        raise BroadloomError(
            f"--lengths must be whole numbers with commas between, such as 1024,4096, not {text!r}."
        ) from None
