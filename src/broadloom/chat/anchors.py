"""Finds where each turn lies in a rendering.

A template may trim, move or rewrite earlier turns, so the rendering of a conversation's start need not be the start of
its rendering. Instead, the whole conversation is rendered a second time with an anchor at the end of each turn. If
taking the anchors out gives the true rendering, their offsets are exact, and a missing one shows a lost turn.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from broadloom.chat.messages import Span, Turn

# No letters, quotes or spaces, so that an anchor survives a change of case, JSON and trimming.
ANCHOR = re.compile(r"~@\^(\d{1,9}|[()])\^@~")


def _anchor(label: int | str) -> str:
    return f"~@^{label}^@~"


TAGS = (_anchor("("), _anchor(")"))  # around a {% generation %} block


def with_anchor(turn: Turn, index: int) -> Turn:
    if turn.calls:
        *calls, last = turn.calls
        function = last["function"] | {"name": last["function"]["name"] + _anchor(index)}
        return replace(turn, calls=[*calls, last | {"function": function}])
    if turn.is_empty and turn.role in ("system", "assistant"):
        return turn  # templates test these for emptiness
    core = turn.content.rstrip()
    return Turn(turn.role, core + _anchor(index) + turn.content[len(core) :], turn.reasoning, extra=turn.extra)


class Anchored:
    """A rendering of turns with anchors, taken apart."""

    def __init__(self, marked: str, turns: Sequence[Turn]) -> None:
        pieces = ANCHOR.split(marked)
        self.text = "".join(pieces[::2])
        self.ends: dict[int, int] = {}  # where a turn's content, or the name of its last tool call, ends
        self.tagged: list[Span] = []
        offset = opened = 0
        for piece, label in zip(pieces[::2], pieces[1::2], strict=False):
            offset += len(piece)
            if label == "(":
                opened = offset
            elif label == ")":
                self.tagged.append((opened, offset))
            elif int(label) < len(turns):
                self.ends.setdefault(int(label), offset)

        self.starts: dict[int, int] = {}  # of each content that the template copied as it is
        for index, end in self.ends.items():
            if not turns[index].calls and self.text.endswith(content := turns[index].content.strip(), 0, end):
                self.starts[index] = end - len(content)

        # All that may belong to a turn lies between its neighbours in the text.
        order = list(self.ends)
        after = [0, *self.ends.values()]
        before = [*(self.content_start(index) for index in order[1:]), len(self.text)]
        self.surroundings: dict[int, Span] = dict(zip(order, zip(after, before, strict=False), strict=False))

    def content_start(self, index: int) -> int:
        """Or its end, where the template rewrote it."""
        return self.starts.get(index, self.ends.get(index, 0))

    def after_last(self) -> str:
        return self.text[self.ends[max(self.ends)] :] if self.ends else self.text
