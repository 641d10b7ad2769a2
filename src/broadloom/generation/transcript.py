"""Text from tokens as they arrive."""

from collections.abc import Sequence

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
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that this token makes certain."""
        self._pending.append(token)
        new = self._pending_text()
        if new.endswith(UNFINISHED) and len(self._pending) < 16 * LONGEST_CHARACTER:
            return ""
        self._context, self._pending = self._pending, []
        return self._release(new, final=False)

    def close(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped else self._release(self._pending_text(), final=True)

    def _pending_text(self) -> str:
        before, after = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(self._pending)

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
