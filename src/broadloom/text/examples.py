"""Turn conversations and completions into tokens, and mark the ones to train on."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
from numpy.typing import NDArray

from broadloom.text.chat import Rendering
from broadloom.text.messages import Conversation, UnusableChat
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


@dataclass(frozen=True)
class Refusal:
    reason: str  # the same for every row with the same fault, so that they can be counted


Item = Conversation | Completion


def encode_examples(tokenizer: Tokenizer, items: Sequence[Item]) -> list[Example | Refusal]:
    """One result for each item. Targets are chosen by their place in the text, never by their id."""
    renderings = [_render(tokenizer, item) for item in items]
    encodings = iter(tokenizer.encode_with_offsets([one.text for one in renderings if isinstance(one, Rendering)]))
    return [
        _example(tokenizer, item, rendering, next(encodings)) if isinstance(rendering, Rendering) else rendering
        for item, rendering in zip(items, renderings, strict=True)
    ]


def encode_preferences(
    tokenizer: Tokenizer, pairs: Sequence[tuple[Item, Item]]
) -> list[tuple[Example, Example] | Refusal]:
    """Each pair is the prompt with its chosen answer, then with its rejected one. Both are kept, or neither."""
    results = encode_examples(tokenizer, [item for pair in pairs for item in pair])
    return [
        chosen if isinstance(chosen, Refusal) else rejected if isinstance(rejected, Refusal) else (chosen, rejected)
        for chosen, rejected in zip(results[::2], results[1::2], strict=True)
    ]


def _render(tokenizer: Tokenizer, item: Item) -> Rendering | Refusal:
    if isinstance(item, Completion):
        if not item.completion.strip():
            return Refusal("the completion is empty")
        text = item.prompt + item.completion
        return Rendering(text, [(len(item.prompt), len(text))])
    try:
        return tokenizer.chat.render(item)
    except UnusableChat as error:
        return Refusal(str(error))


def _example(
    tokenizer: Tokenizer, item: Item, rendering: Rendering, encoding: tokenizers.Encoding
) -> Example | Refusal:
    ids: list[int] = encoding.ids
    before: list[int] = []
    after: list[int] = []
    if isinstance(item, Completion):  # the text may spell out these tokens itself
        before = [] if ids[: len(tokenizer.start_tokens)] == tokenizer.start_tokens else tokenizer.start_tokens
        after = [] if ids[-1:] == [tokenizer.end_token] else [tokenizer.end_token]

    targets = np.zeros(len(before) + len(ids) + len(after), np.bool_)
    targets[len(before) + len(ids) :] = True
    for start, stop in rendering.spans:
        # A token that straddles a border is a target. Bisection spares building a Python tuple for every token.
        first = bisect_right(range(len(ids)), start, key=lambda token: encoding.token_to_chars(token)[1])
        last = bisect_left(range(len(ids)), stop, key=lambda token: encoding.token_to_chars(token)[0])
        targets[len(before) + first : len(before) + last] = True
    targets[:1] = False
    if not targets.any():
        return Refusal("no token is a target")
    return Example(np.array(before + ids + after, np.uint32), targets)
