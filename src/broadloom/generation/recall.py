"""The pass-key test of long-context recall (Mohtashami and Jaggi, arXiv 2305.16300), and training data for it.

A five-digit key is hidden in real text, and asked for at the end. Tests and training share no key and no text.
"""

import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from broadloom.errors import BroadloomError
from broadloom.text import Tokenizer

if TYPE_CHECKING:
    from broadloom.generation.generator import Generator

logger = logging.getLogger(__name__)

FACT = "\nThe pass key is {}.\n"
QUESTION = "\nWhat is the pass key? The pass key is"
ANSWER_TOKENS = 8  # a length counts these too, so that a test fits a model or a row of that length
TEST_SHARE = 10  # one key in this many, and the last such part of the text
REPEAT_ODDS = 4.0  # how much likelier a training key gets with each digit that repeats another

Part = Literal["train", "test"]


@dataclass(frozen=True)
class Trial:
    prompt: NDArray[np.uint32]
    key: int

    def is_answered_by(self, text: str) -> bool:
        return re.findall(r"\d+", text)[:1] == [str(self.key)]


class Haystack:
    def __init__(self, text: str, tokenizer: Tokenizer, part: Part, seed: int = 0) -> None:
        border = len(text) - len(text) // TEST_SHARE
        text = text[border:] if part == "test" else text[:border]
        if not text.strip():
            raise BroadloomError("There is too little text to hide a key in. Give a longer one.")
        self._tokenizer, self._part = tokenizer, part
        self._random = np.random.default_rng([seed, part == "test"])
        documents = tokenizer.encode_documents([text[start : start + 2**16] for start in range(0, len(text), 2**16)])
        start, closing = len(tokenizer.start_tokens), len(tokenizer.closing_tokens)
        self._tokens = np.concatenate([document[start:-closing] for document in documents])
        self._question = tokenizer.encode(QUESTION, special_tokens=False)
        self.keys = np.array([key for key in range(10**4, 10**5) if _part_of(key) == part])
        # A model that copies by "what followed this digit" fails only where digits repeat, so training favours those.
        odds = [REPEAT_ODDS ** -len(set(str(key))) if part == "train" else 1.0 for key in self.keys]
        self._key_shares = np.cumsum(odds) / np.sum(odds)
        # No tokenizer needs more than a token for each character here, and one for a space that it puts first.
        self.shortest = start + len(FACT.format(10**4)) + 1 + len(self._question) + ANSWER_TOKENS

    def check(self, length: int) -> None:
        if length < self.shortest:
            raise BroadloomError(
                f"A length of {length} can't hold the fact and the question. Use {self.shortest} or more."
            )
        if length > len(self._tokens):
            logger.warning(
                "The text has %d tokens for the %s, so it repeats to fill %d.", len(self._tokens), self._part, length
            )

    def hide(self, length: int, depth: float) -> Trial:
        """Depth 0 puts the fact first, and 1 just before the question."""
        key = int(self.keys[np.searchsorted(self._key_shares[:-1], self._random.random())])
        start, fact = self._tokenizer.start_tokens, self._tokenizer.encode(FACT.format(key), special_tokens=False)
        count = length - len(start) - len(fact) - len(self._question) - ANSWER_TOKENS
        first = self._random.integers(max(1, len(self._tokens) - count))
        text, cut = np.resize(self._tokens[first : first + count], count), round(depth * count)
        parts = [start, text[:cut], fact, text[cut:], self._question]
        return Trial(np.concatenate([np.asarray(part, np.uint32) for part in parts]), key)

    def examples(self, length: int, count: int) -> Iterator[dict[str, str]]:
        """Prompt-completion records at any depth, often at an end. Half have the full length, half any up to it."""
        self.check(length)
        for index in range(count):
            size = int(self._random.integers(self.shortest, length + 1)) if index % 2 else length
            trial = self.hide(size, depth=float(np.clip(self._random.uniform(-0.05, 1.05), 0, 1)))
            prompt = self._tokenizer.decode(trial.prompt[len(self._tokenizer.start_tokens) :])
            yield {"prompt": prompt.replace("\ufffd", ""), "completion": f" {trial.key}"}  # a character may be cut


def _part_of(key: int) -> Part:
    return "test" if zlib.crc32(str(key).encode()) % TEST_SHARE == 0 else "train"


def measure_recall(
    generator: "Generator", haystack: Haystack, length: int, depths: Sequence[float], trials: int, batch_size: int = 8
) -> list[float]:
    """The share of keys that greedy decoding gets exactly right, at each depth."""
    haystack.check(length)
    hidden = [haystack.hide(length, depth) for depth in depths for _ in range(trials)]
    prompts = [trial.prompt for trial in hidden]
    answers = generator.generate(prompts, batch_size, temperature=0, max_new_tokens=ANSWER_TOKENS)
    right = [trial.is_answered_by(answer.text) for trial, answer in zip(hidden, answers, strict=True)]
    return np.reshape(right, (len(depths), trials)).mean(axis=1).tolist()
