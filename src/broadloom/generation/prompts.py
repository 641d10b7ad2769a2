"""Turns prompts into tokens, and refuses those that a model can't take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.errors import BroadloomError
from broadloom.spec.architecture import Architecture
from broadloom.text import Conversation, Tokenizer

Prompt = str | Conversation | Sequence[int] | NDArray[np.integer[Any]]


def encode_prompts(prompts: Sequence[Prompt], tokenizer: Tokenizer, model: Architecture) -> list[NDArray[np.int64]]:
    encoded = []
    for index, prompt in enumerate(prompts):
        name = "The prompt" if len(prompts) == 1 else f"Prompt {index + 1}"
        tokens = np.asarray(_encode(name, prompt, tokenizer))
        check_ids(name, tokens, model.vocab_size)
        if tokens.size == 0:
            raise BroadloomError(
                f"{name} is empty, and this tokenizer has no start token. Give some text to go on from."
            )
        if len(tokens) > model.context_length:
            raise BroadloomError(
                f"{name} has {len(tokens):,} tokens, but the model allows {model.context_length:,} "
                "(its max_position_embeddings). Shorten it."
            )
        encoded.append(tokens.astype(np.int64))
    return encoded


def check_ids(name: str, ids: NDArray[Any], vocab_size: int) -> None:
    if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
        raise BroadloomError(f"{name} must be a flat list of token ids, if it isn't text or a Conversation.")
    if ids.size and (ids.min() < 0 or ids.max() >= vocab_size):
        stray = ids.min() if ids.min() < 0 else ids.max()
        raise BroadloomError(f"{name} has token {stray}, but the model's vocabulary has only {vocab_size:,}.")


def _encode(name: str, prompt: Prompt, tokenizer: Tokenizer) -> Sequence[int] | NDArray[np.integer[Any]]:
    if not isinstance(prompt, Conversation):
        return tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    if not prompt.messages:
        raise BroadloomError(f"{name} has no messages.")
    try:
        return tokenizer.encode_chat(prompt)
    except BroadloomError as error:
        raise BroadloomError(f"{name}: {error}") from None
