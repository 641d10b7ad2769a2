"""Fill-in-the-middle: moves a random stretch of a document to its end (Bavarian et al., arXiv:2207.14255).

As in StarCoder's training, it acts on a row's share of each document, so that prefix, suffix and middle lie in one row,
and it cuts between characters, so that a model meets the half-written words that an editor sends.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from broadloom.config.schema import FimConfig
from broadloom.data.cache import digest
from broadloom.data.order import Shuffled
from broadloom.data.rows import IGNORED, Rows
from broadloom.errors import ConfigError
from broadloom.text import Tokenizer

# Before the prefix, the suffix and the middle: of StarCoder, Qwen and Gemma, SantaCoder, DeepSeek, and Code Llama.
USUAL_MARKERS = [
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
]
NEARBY = 4  # tokens on each side of a cut that are tokenised again
HALF_CHARACTER = "\ufffd"

Ids = list[int]


@dataclass(frozen=True)
class Infilling:
    settings: FimConfig
    markers: Ids
    tokenizer: Tokenizer

    @classmethod
    def of(cls, settings: FimConfig, tokenizer: Tokenizer, key: str) -> "Infilling":
        for spelling in [settings.tokens] if settings.tokens else USUAL_MARKERS:
            markers = [id for id in map(tokenizer.token_id, spelling) if id is not None]
            if len(markers) == 3:
                return cls(settings, markers, tokenizer)
        wanted = list(settings.tokens or USUAL_MARKERS[0])
        raise ConfigError(
            key,
            f"the tokenizer lacks the markers {', '.join(wanted)}. Name its own with `fim.tokens`, "
            f"or add these with `model.special_tokens: {wanted}`.",
        )

    def rewrite(self, rows: Rows, row: int, draw: random.Random) -> None:
        """The markers need room, so the last document in the row loses as many tokens."""
        room, end = rows.tokens.shape[1], self.tokenizer.end_token
        borders = [*np.flatnonzero(rows.positions[row] == 0).tolist(), room]
        pieces = [
            (rows.tokens[row, a:b].tolist(), rows.labels[row, a:b].tolist()) for a, b in itertools.pairwise(borders)
        ]
        rows.tokens[row], rows.labels[row], slot = 0, IGNORED, 0
        for ids, labels in pieces:
            if labels[0] == IGNORED and ids != [end]:  # padding
                break
            ids, labels = ids[: room - slot], labels[: room - slot]
            if draw.random() < self.settings.rate and (moved := self._moved(ids, room - slot, draw)):
                # The end token says that the middle has met the suffix. In a row's last slot it is only a label.
                ids, labels = [*moved, end][: room - slot], [*moved[1:], end, IGNORED][: room - slot]
            stop = slot + len(ids)
            rows.tokens[row, slot:stop], rows.labels[row, slot:stop] = ids, labels
            rows.positions[row, slot:stop], slot = np.arange(len(ids)), stop
        rows.positions[row, slot:] = np.arange(room - slot)

    def _moved(self, ids: Ids, room: int, draw: random.Random) -> Ids | None:
        """Without its end token. None if the suffix is too short to give up the room for the markers."""
        start = self.tokenizer.start_tokens
        start = start if ids[: len(start)] == start else []
        body = ids[len(start) : len(ids) - (ids[-1:] == [self.tokenizer.end_token])]
        if not body:
            return None
        first, second = sorted(int(draw.random() * (len(body) + 1)) for _ in range(2))
        before, suffix = self._split(body, second, draw)
        prefix, middle = self._split(before, min(first, len(before)), draw)
        excess = len(start) + len(self.markers) + len(prefix) + len(middle) + len(suffix) - room
        if excess > len(suffix):
            return None
        suffix = suffix[: len(suffix) - max(excess, 0)]
        opens_prefix, opens_suffix, opens_middle = self.markers
        if draw.random() < self.settings.suffix_first:
            return [*start, opens_prefix, opens_suffix, *suffix, opens_middle, *prefix, *middle]
        return [*start, opens_prefix, *prefix, opens_suffix, *suffix, opens_middle, *middle]

    def _split(self, ids: Ids, at: int, draw: random.Random) -> tuple[Ids, Ids]:
        """Cuts at a character of the token `at`, or else before it, where its parts wouldn't give the same text."""
        decode, encode = self.tokenizer.decode, self.tokenizer.encode
        low, at, high = (self._character_start(ids, at + shift) for shift in (-NEARBY, 0, NEARBY))
        text, known = decode(ids[low:high]), len(decode(ids[low:at]))
        cut = known + int(draw.random() * (len(decode(ids[low : at + 1])) - known))
        left, right = (encode(part, special_tokens=False) for part in (text[:cut], text[cut:]))
        context = ids[max(low - 1, 0) : low]  # some tokenizers put a space before a text, and drop it again
        if (
            cut > known
            and HALF_CHARACTER not in text
            and decode(context + left + right) == decode(context + ids[low:high])
        ):
            return ids[:low] + left, right + ids[high:]
        return ids[:at], ids[at:]

    def _character_start(self, ids: Ids, at: int) -> int:
        """A byte-level token may begin inside a character, which has at most four bytes."""
        at = min(max(at, 0), len(ids))
        places = range(at, max(at - 4, -1), -1)
        return next(
            (one for one in places if not self.tokenizer.decode(ids[one : one + 4]).startswith(HALF_CHARACTER)), at
        )


class Infilled:
    """A run's rows, of which some sources' are rewritten. A row's draws depend only on the seed and its number."""

    def __init__(self, rows: Shuffled, sources: Sequence[Infilling | None], seed: int) -> None:
        self._rows, self._sources, self._seed = rows, sources, seed
        self.length, self.pairs = rows.length, rows.pairs
        settings = [one and (one.settings.rate, one.settings.suffix_first, one.markers) for one in sources]
        self.fingerprint = digest([rows.fingerprint, settings])

    def read(self, start: int, stop: int) -> Rows:
        rows = self._rows.read(start, stop)
        for row, number in enumerate(range(start, min(stop, self.length))):
            if infilling := self._sources[self._rows.locate(number)[0]]:
                infilling.rewrite(rows, row, random.Random(self._seed << 64 | number))
        return rows
