"""Turn conversations and completions into tokens, and mark the ones to train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.chat.messages import Conversation, Refusal, Rendering, Span
from broadloom.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Completion:
    """Two strings that are joined as they are, with no template, and closed with the end token."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Example:
    ids: NDArray[np.uint32]
    targets: NDArray[np.bool_]  # unshifted: whether each token is to be predicted. Never the first, but at least one
    losses: tuple[str, ...] = ()  # each kind of text that the chat template left out
    unused: Mapping[str, Any] = field(default_factory=dict)  # keys inside the turns that had no effect, with a value


Item = Conversation | Completion


def encode_examples(tokenizer: Tokenizer, items: Sequence[Item]) -> list[Example | Refusal]:
    """One result for each item. Targets are chosen by their place in the text, never by their id."""
    chats = [item for item in items if isinstance(item, Conversation)]
    rendered = iter(tokenizer.chat.render(chats) if chats else [])
    renderings = [_joined(item) if isinstance(item, Completion) else next(rendered) for item in items]
    encoded = iter(tokenizer.encode_spans([one for one in renderings if isinstance(one, Rendering)]))
    return [
        _example(tokenizer, item, rendering, *next(encoded)) if isinstance(rendering, Rendering) else rendering
        for item, rendering in zip(items, renderings, strict=True)
    ]


def encode_preferences(
    tokenizer: Tokenizer, pairs: Sequence[tuple[Item, Item]]
) -> list[tuple[Example, Example] | Refusal]:
    """Each pair is the prompt with its chosen answer, then with its rejected one. Both are kept, or neither."""
    results = encode_examples(tokenizer, [item for pair in pairs for item in pair])
    return [_pair(chosen, rejected) for chosen, rejected in zip(results[::2], results[1::2], strict=True)]


def _pair(chosen: Example | Refusal, rejected: Example | Refusal) -> tuple[Example, Example] | Refusal:
    if isinstance(chosen, Refusal):
        return chosen
    if isinstance(rejected, Refusal):
        return rejected
    if not np.array_equal(chosen.ids, rejected.ids):
        return chosen, rejected
    losses = sorted({*chosen.losses, *rejected.losses})
    return Refusal(", since ".join(["chosen and rejected give the same tokens", *losses[:1]]))


def _joined(item: Completion) -> Rendering | Refusal:
    if not item.completion.strip():
        return Refusal("the completion is empty")
    text = item.prompt + item.completion
    return Rendering(text, [(len(item.prompt), len(text))])


def _example(
    tokenizer: Tokenizer, item: Item, rendering: Rendering, ids: NDArray[np.uint32], spans: list[Span]
) -> Example | Refusal:
    targets = np.zeros(len(ids), np.bool_)
    for first, stop in spans:
        targets[first:stop] = True
    if isinstance(item, Completion):  # its text may spell out these tokens itself
        start, end = tokenizer.start_tokens, [tokenizer.end_token]
        start, end = [] if ids[: len(start)].tolist() == start else start, [] if ids[-1:].tolist() == end else end
        ids = np.concatenate([np.array(start, np.uint32), ids, np.array(end, np.uint32)])
        targets = np.concatenate([np.zeros(len(start), np.bool_), targets, np.ones(len(end), np.bool_)])
    targets[:1] = False
    return (
        Example(ids, targets, rendering.losses, rendering.unused) if targets.any() else Refusal("no token is a target")
    )
