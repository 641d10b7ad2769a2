"""`broadloom inspect`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from broadloom.cli.arguments import AsJson, ConfigFile, Overrides, print_json
from broadloom.cli.prepare import describe
from broadloom.config import open_config
from broadloom.errors import BroadloomError
from broadloom.terminal import printable

if TYPE_CHECKING:
    from broadloom.data import RowSet
    from broadloom.text import Tokenizer
    from broadloom.training.rewards.calling import Reward


def inspect(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show.")] = 2,
    step: Annotated[int, typer.Option(min=1, help="Start at this step's first row.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show rows as training will see them, with the trained tokens marked, and what was dropped and why.

    Under grpo it shows prompts, and runs the reward functions on some made-up completions.
    """
    from broadloom.data import prepare_data, show_progress
    from broadloom.text import load_tokenizer
    from broadloom.training.parts import NO_PARTS

    with open_config(config, overrides or ()) as settings, show_progress() as progress:
        rewards, tokenizer = NO_PARTS.with_rewards(settings).rewards, load_tokenizer(settings.model)
        data = prepare_data(settings, tokenizer, progress)
    facts, text = describe(data, settings)
    if step > facts["steps"]:
        raise BroadloomError(f"--step {step} is past the run's last step, {facts['steps']}.")

    first = (step - 1) * settings.training.batch_size
    span, minutes = range(first, min(first + rows, data.train.length)), settings.grpo.reward_timeout_minutes
    shown = list(
        _prompts(data.train, span, tokenizer, rewards, minutes) if rewards else _rows(data.train, span, tokenizer)
    )
    if as_json:
        print_json(facts | {"rows": [row for row, _ in shown]})
    else:
        paragraphs = ["\n".join(lines) for _, lines in shown]
        typer.echo("\n\n".join([*paragraphs, text]))  # which drops the colours off a terminal


def _rows(rows: "RowSet", span: range, tokenizer: "Tokenizer") -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Each for programs, and for people."""
    from broadloom.data import IGNORED
    from broadloom.data.inspection import row_documents

    batch = rows.read(span.start, span.stop)
    for row, labels in enumerate(batch.labels):
        documents, targets = list(row_documents(batch, row, tokenizer)), int((labels != IGNORED).sum())
        arrays = {name: getattr(batch, name)[row].tolist() for name in ("tokens", "labels", "positions")}
        marked = [[stretch._asdict() for stretch in document] for document in documents]
        lines = [typer.style(f"Row {span[row]}: {targets:,} targets, shown as {_marked('this', True)}", bold=True)]
        for number, document in enumerate(documents, 1):
            lines.append(typer.style(f"--- {number} of {len(documents)}", dim=True))
            lines.append("".join(_marked(*stretch) for stretch in document))
        yield {"row": span[row], "target_tokens": targets, "documents": marked, **arrays}, lines


def _prompts(
    rows: "RowSet", span: range, tokenizer: "Tokenizer", rewards: Sequence["Reward"], minutes: float
) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """The completions are an empty one, and then each of the record's fields, of which one should score well."""
    from broadloom.data.prompts import prompts_at
    from broadloom.training.rewards.calling import Completion

    for row, prompt in zip(span, prompts_at(rows, span), strict=True):
        texts = ["", *(str(value) for value in prompt.fields.values() if isinstance(value, str | int | float))]
        completions = [Completion(prompt, one, [*tokenizer.encode(one, False), tokenizer.end_token]) for one in texts]
        scores = {reward.name: reward.scores(completions, minutes) for reward in rewards}
        trials = [
            {"completion": one, "scores": {name: scores[name][n] for name in scores}} for n, one in enumerate(texts)
        ]
        text, fields = tokenizer.decode(prompt.tokens), ", ".join(prompt.fields) or "none"
        heading = f"Prompt {row}, from {prompt.place}: {len(prompt.tokens):,} tokens. Fields for the rewards: {fields}"
        lines = [typer.style(printable(heading), bold=True), printable(text)]
        for n, one in enumerate(texts):
            marks = ", ".join(f"{name} {values[n]:.4g}" for name, values in scores.items())
            lines.append(f"--- {marks} for {_marked(one if len(one) < 200 else '...' + one[-197:], True)}")
        yield {"row": row, "prompt": text, "tokens": prompt.tokens.tolist(), "trials": trials}, lines


def _marked(text: str, trained: bool) -> str:
    return typer.style(f"«{printable(text)}»", fg="green") if trained else printable(text)
