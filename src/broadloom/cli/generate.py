"""`broadloom generate`."""

import logging
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from broadloom.cli.arguments import AsJson, Device, ModelName, Precision, print_json
from broadloom.errors import BroadloomError
from broadloom.terminal import printable

if TYPE_CHECKING:
    from broadloom.generation.generator import Generation, Update
    from broadloom.text import Conversation

logger = logging.getLogger(__name__)


def generate(
    model: ModelName,
    prompt: Annotated[str | None, typer.Option(help="The text to go on from; - reads standard input.")] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="A prompt on each line, or records with `prompt` or `messages`.")
    ] = None,
    field: Annotated[str | None, typer.Option(help="The field of those records that holds the prompt.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Ask as the user, through the model's chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message for --chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample among this many likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that hold this share.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Stop at this text. Repeat for several.")] = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(help="Also stop at this token id. Repeat for several.")
    ] = None,
    ignore_end: Annotated[bool, typer.Option("--ignore-end", help="Go on past the model's own stop tokens.")] = False,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts that run at once.")] = 8,
    device: Device = None,
    precision: Precision = None,
    as_json: AsJson = False,
) -> None:
    """Sample text from a model."""
    if system is not None and not chat:
        raise BroadloomError("--system is for --chat. Add that, or put the text in the prompt.")
    given = _read_prompts(prompt, prompts, field)
    requests = [_as_chat(one, system) for one in given] if chat else given

    from broadloom.generation.sampling import Sampling
    from broadloom.serving.loading import load_generator

    sampling = Sampling(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
        stop_tokens=stop_token or (),
        ignore_end=ignore_end,
    )
    generator = load_generator(model, device, precision)
    streams = prompts is None and not as_json
    updates, started = generator.run(generator.samples(requests, sampling), batch_size, streams), time.monotonic()
    if as_json:
        results = _in_order(updates, [])
        print_json(asdict(results[0]) if prompts is None else [asdict(result) for result in results])
    else:
        lead_ins = [one if isinstance(one, str) else "" for one in requests]
        results = _stream(updates, lead_ins[0]) if streams else _in_order(updates, lead_ins)
    _report(results, time.monotonic() - started)


def _read_prompts(prompt: str | None, file: str | None, field: str | None) -> list["str | Conversation"]:
    if (prompt is None) == (file is None):
        raise BroadloomError("Give either --prompt TEXT or --prompts FILE.")
    if file is not None:
        from broadloom.serving.files import read_prompts

        return read_prompts(file, field)
    if field is not None:
        raise BroadloomError("--field is for the records of --prompts FILE.")
    return [sys.stdin.buffer.read().decode(errors="surrogateescape") if prompt == "-" else prompt or ""]


def _as_chat(prompt: "str | Conversation", system: str | None) -> "Conversation":
    from broadloom.text import Conversation

    chat = Conversation.asking(prompt) if isinstance(prompt, str) else prompt
    if system is None or any(message["role"] == "system" for message in chat.messages):
        return chat
    return replace(chat, messages=[{"role": "system", "content": system}, *chat.messages])


def _stream(updates: Iterable["Update"], lead_in: str) -> list["Generation"]:
    print(printable(lead_in), end="", flush=True)
    results = []
    for update in updates:
        print(printable(update.text), end="\n" if update.result else "", flush=True)
        results += [update.result] if update.result else []
    return results


def _in_order(updates: Iterable["Update"], lead_ins: list[str]) -> list["Generation"]:
    """Given what to print before each result, print it as soon as those before it are done."""
    finished: dict[int, Generation] = {}
    results: list[Generation] = []
    for update in updates:
        if update.result:
            finished[update.prompt] = update.result
        while (index := len(results)) in finished:
            results.append(finished.pop(index))
            if lead_ins:
                print(f"--- {index + 1} ---\n{printable(lead_ins[index] + results[-1].text)}", flush=True)
    return results


def _report(results: list["Generation"], seconds: float) -> None:
    read, written = sum(one.prompt_tokens for one in results), sum(len(one.token_ids) for one in results)
    prefill = sum(one.prefill_seconds for one in results)
    decoded = written - len(results)  # each first token comes from the prefill
    speed = f" at {decoded / max(seconds - prefill, 1e-9):,.1f} tokens/s" if decoded else ""
    cache = max(one.cache_bytes for one in results) / 2**20
    logger.info(f"{read:,} prompt tokens in {prefill:.2f} s, {written:,} new tokens{speed}, KV cache {cache:,.2f} MiB")
