"""Tokenises a document of any length in pieces, with the same tokens as if it were tokenised whole.

A tokenizer needs hundreds of bytes for each token of the text it is given, and one core. So a long text is cut where
no token crosses the cut, and each piece is encoded behind the end of the one before, whose tokens are then dropped.
That way a piece is never taken for the start of a text, which would get a special token or a leading space.
"""

import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from broadloom.text import Tokenizer

logger = logging.getLogger(__name__)

PIECE = 2**16  # characters
CONTEXT = 256  # characters on each side of a cut that are taken to decide the tokens there
ATTEMPTS = 16
WORD_END = re.compile(r"(?<=\S)\s")


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    skip: int  # leading tokens that the piece before already gave
    trim: int  # closing special tokens to drop, since the document goes on; 0 on its last piece


class TextCutter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode = tokenizer.encode_documents
        self._warned = False
        self._closing = len(tokenizer.closing_tokens)

    def pieces(self, blocks: Iterator[str]) -> Iterator[Piece]:
        text, start, skip = "", 0, 0
        for block in blocks:
            text, start = text[start:] + block, 0
            while len(text) - start > 2 * PIECE:
                cut, context_tokens = self._find_cut(text, start + PIECE)
                yield Piece(text[start:cut], skip, self._closing)
                start, skip = cut - CONTEXT, context_tokens
        yield Piece(text[start:], skip, 0)

    def _find_cut(self, text: str, near: int) -> tuple[int, int]:
        """A place that no token crosses, and the number of tokens in the context before it."""
        word_ends = (found.start() for found in WORD_END.finditer(text, near, near + PIECE // 2))
        for cut in itertools.chain(itertools.islice(word_ends, ATTEMPTS), range(near, near + ATTEMPTS)):
            before, across = self._encode([text[cut - CONTEXT : cut], text[cut - CONTEXT : cut + CONTEXT]])
            count = len(before) - self._closing
            if np.array_equal(before[:count], across[:count]):
                return cut, count
        if not self._warned:
            self._warned = True
            logger.warning("A very long text has no token border near %r. A token may be lost there.", text[cut:][:20])
        return cut, count
