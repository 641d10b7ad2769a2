"""Text from tokens as they arrive."""

from collections.abc import Sequence

from broadloom.generation.sampling import Finish, Sample
from broadloom.text import Tokenizer

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
LONGEST_CHARACTER = 4  # tokens


class Transcript:
    """Holds back a character that isn't whole yet, and whatever may turn out to be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Some tokenizers drop the space at the start of a text, so tokens are decoded behind the ones before them.
        self._context = list(prompt[-LONGEST_CHARACTER:])
        self._pending: list[int] = []
        self._held = ""
        self.text = ""
        self.count = 0  # tokens taken, of which the last completed the stop string if there was one
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that this token makes certain."""
        self._pending.append(token)
        self.count += 1
        new = self._text_of(self._pending)
        if new.endswith(UNFINISHED) and len(self._pending) < 16 * LONGEST_CHARACTER:
            return ""
        self._context, self._pending = self._pending, []
        return self._release(new, final=False)

    def extend(self, tokens: list[int], last: bool = False) -> str:
        """`add` for each token up to a stop string, but in one decoding where none comes. `last`: no more will."""
        if len(tokens) == 1:
            return self.add(tokens[0])
        new = self._text_of(self._pending + tokens)
        if (new.endswith(UNFINISHED) and not last) or any(stop in self._held + new for stop in self._stops):
            return "".join(self.add(token) for token in tokens if not self.stopped)
        self._context, self._pending, self.count = self._pending + tokens, [], self.count + len(tokens)
        return self._release(new, final=False)

    def close(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped else self._release(self._text_of(self._pending), final=True)

    def _text_of(self, tokens: list[int]) -> str:
        before, after = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + tokens)
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(tokens)

    def _release(self, new: str, final: bool) -> str:
        text = self._held + new
        ends = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(ends)
        if not ends and not final:
            starts = (stop[:length] for stop in self._stops for length in range(1, len(stop)))
            ends = [len(text) - len(start) for start in starts if text.endswith(start)]
        certain = min(ends, default=len(text))
        self._held = text[certain:]
        self.text += text[:certain]
        return text[:certain]


class Reader:
    """Follows a sample as it grows, and ends it at a stop string."""

    def __init__(self, tokenizer: Tokenizer, sample: Sample) -> None:
        self.sample = sample
        self.transcript = Transcript(tokenizer, sample.prompt[-LONGEST_CHARACTER:].tolist(), sample.sampling.stop)
        self.count = 0  # tokens read
        self.finish: Finish | None = None  # once the last one has been

    @property
    def behind(self) -> bool:
        return self.finish is None and self.count < len(self.sample.tokens)

    def read(self, most: int | None = None) -> str:
        """The text that the unread tokens, or the first few of them, make certain."""
        sample, transcript = self.sample, self.transcript
        tokens = sample.tokens[self.count :][:most]
        last = sample.finish is not None and self.count + len(tokens) == len(sample.tokens)
        text = transcript.extend(tokens[:-1] if last and sample.finish == "stop_token" else tokens, last)
        self.count = transcript.count if transcript.stopped else self.count + len(tokens)
        if last or transcript.stopped:
            text += transcript.close()
            self.finish = "stop_text" if transcript.stopped else sample.finish
        return text
