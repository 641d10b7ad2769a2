"""Renders a conversation, and finds the characters that the assistant wrote. This runs in a worker process.

A turn runs from where its generation prompt would end to the first end token after its anchor.
"""

import bisect
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from broadloom.chat.dialect import ANSWER, FIXED_VARIABLES, QUESTION, THOUGHT, Dialect, shared_start
from broadloom.chat.losses import REMEDY, Losses, check_whole
from broadloom.chat.messages import LOST_REASONING, Conversation, Refusal, Rendering, Span, UnusableChat, read_turns
from broadloom.chat.sandbox import TemplateSettings
from broadloom.errors import BroadloomError

AMBIGUOUS = f"the chat template rewrites turns so that the assistant's can't be found; {REMEDY} copies messages"
EMPTY_REASONING = re.compile(r"(<think>\s*)?</think>\s*|<think>\s*")
SPACE = re.compile(r"\s+")


class Edit(NamedTuple):
    start: int
    stop: int
    text: str


class Renderer:
    def __init__(self, settings: TemplateSettings) -> None:
        self.dialect = Dialect(settings)
        self.end_of_text = dict(settings.roles)["eos_token"]
        try:
            self.dialect.opening(Conversation([]))
            tail = self.dialect.after_last([QUESTION, ANSWER], Conversation([]), prompt=False)
        except UnusableChat as error:
            raise BroadloomError(f"The chat template can't render one question and its answer: {error}.") from None
        found = [token for token in (*settings.added, *settings.stops) if token.strip() and token in tail]
        self._turn_end = min(found, key=lambda token: (tail.index(token), -len(token)), default=None)
        self.end = re.compile("|".join(re.escape(token) for token in (self._turn_end, *settings.stops) if token))

    def turn_end(self) -> str | None:
        return self._turn_end

    def prompt(self, conversation: Conversation) -> str:
        return self.dialect.render(read_turns(conversation), conversation, prompt=True)

    def render_each(self, conversations: Sequence[Conversation]) -> list[Rendering | Refusal]:
        results: list[Rendering | Refusal] = []
        for conversation in conversations:
            try:
                results.append(_RenderedChat(self, conversation).for_training())
            except UnusableChat as error:
                results.append(Refusal(str(error)))
        return results


class _RenderedChat:
    """One conversation, with the place of each of its turns."""

    def __init__(self, renderer: Renderer, chat: Conversation) -> None:
        self._renderer, self._dialect, self._chat = renderer, renderer.dialect, chat
        self._turns = read_turns(chat)
        if not any(turn.trained for turn in self._turns):
            raise UnusableChat("no assistant turn that has content and is meant for training follows a prompt")
        self._text = self._dialect.render(self._turns, chat, prompt=False)
        self._anchored = self._dialect.anchored(self._turns, chat, prompt=False)
        check_whole(self._turns, chat.tools, self._anchored)
        if self._anchored.text != self._text:
            raise UnusableChat(AMBIGUOUS)

    def for_training(self) -> Rendering:
        text, losses = self._text, self._losses()
        restored = losses.reasoning if self._chat.reasoning == "keep" else {}
        spans: list[Span] = []
        edits: list[Edit] = []
        order = sorted(self._anchored.ends)
        for previous, index, following in zip([None, *order], order, [*order[1:], None], strict=False):
            if self._turns[index].trained or index in restored:
                own = self._spans(previous, index, following)
                spans += own if self._turns[index].trained else []
                edits += [self._restoration(index, own, restored[index])] if index in restored else []
        if self._renderer.turn_end() is None and self._turns[-1].trained and spans:
            text += self._renderer.end_of_text
            spans[-1] = (spans[-1][0], len(text))
        kinds = losses.kinds | {LOST_REASONING} if losses.reasoning and not restored else losses.kinds
        rendering = Rendering(text, spans, tuple(sorted(kinds)), losses.unused)
        return _edited(rendering, edits) if edits else rendering

    def _losses(self) -> Losses:
        template = self._dialect.template
        losses = Losses(self._anchored, template.keys)
        for index, turn in enumerate(self._turns):
            losses.check_turn(index, turn)
        losses.check_tools(self._chat.tools)
        if self._chat.variables:
            losses.check_variables(self._chat.variables, template.variables.difference(FIXED_VARIABLES))
        return losses

    def _spans(self, previous: int | None, index: int, following: int | None) -> list[Span]:
        """What the assistant wrote in a turn. `previous` and `following` are the nearest turns with an anchor."""
        text, ends, tagged, calls = self._text, self._anchored.ends, self._anchored.tagged, self._turns[index].calls
        limit = len(text) if following is None else ends[following]
        if previous is None or not ends[previous] < ends[index] <= limit:
            raise UnusableChat(AMBIGUOUS)
        if calls and self._renderer.end.search(json.dumps(calls, default=str, ensure_ascii=False)):
            raise UnusableChat("a tool call holds the text of an end token, so its turn's end is ambiguous")
        closer = self._renderer.end.search(text, ends[index], limit)
        if closer is None and calls and following is not None:
            raise UnusableChat(f"the chat template doesn't end a tool call with a special token; {REMEDY} does")
        stop = ends[index] if closer is None else closer.end()
        if not tagged:
            return [(ends[previous] + self._prompt_length(previous, index), stop)]

        # The template's author has chosen. Only an end token that directly follows is added.
        first, last = (bisect.bisect_left(tagged, (at, 0)) for at in (ends[previous] + 1, max(stop, ends[index] + 1)))
        spans = tagged[first:last]
        if spans and closer and spans[-1][1] < stop and not text[spans[-1][1] : closer.start()].strip():
            spans[-1] = (spans[-1][0], stop)
        return spans

    def _prompt_length(self, previous: int, index: int) -> int:
        """How much of the text between two turns was given to the assistant. The quickest ways to tell come first."""
        between = self._text[self._anchored.ends[previous] : self._anchored.content_start(index)]
        before = self._turns[previous]
        if previous == index - 1 and before.role != "assistant":
            closing, header, rest, _ = self._dialect.opening(self._chat)
            is_plain = before.role == "user" and not before.content[-1:].isspace()
            at = len(closing) if is_plain and between.startswith(closing + header) else -1
            if at >= 0 or (header.strip() and (at := between.find(header)) >= 0):
                at += len(header)
                return at + len(rest) * between.startswith(rest, at)

        # Rendering all earlier turns for each answer would take quadratic time, and the latest nearly always do.
        start = next((one for one in range(index - 1, 0, -1) if self._turns[one].role in ("user", "assistant")), 0)
        latest = [QUESTION] * (self._turns[start].role == "assistant") + self._turns[start:index]
        with suppress(UnusableChat):
            if between.startswith(prompt := self._dialect.after_last(latest, self._chat, prompt=True)):
                return len(prompt)
        shared = len(shared_start(self._dialect.after_last(self._turns[:index], self._chat, prompt=True), between))
        closer = self._renderer.end.search(between, shared)  # if the turn before ends otherwise once another follows
        return closer.end() if closer else shared

    def _restoration(self, index: int, spans: list[Span], block: str) -> Edit:
        """Puts reasoning back as the template writes a last answer's, or else as the `<think>` block that is given."""
        turn, opening = self._turns[index], self._dialect.opening(self._chat)
        first, content = self._anchored.surroundings[index][0], self._anchored.content_start(index)
        lead = opening.header or opening.closing
        if opening.reasoned and index in self._anchored.starts and (at := self._text.find(lead, first, content)) >= 0:
            return Edit(at + len(lead), content, opening.reasoned.replace(THOUGHT, turn.reasoning))
        if empty := EMPTY_REASONING.search(self._text, first, content):
            return Edit(*empty.span(), block)
        start = spans[0][0] if spans else content
        gap = SPACE.match(self._text, start) if block[-1].isspace() else None  # the block brings its own
        return Edit(start, gap.end() if gap else start, block)


def _edited(rendering: Rendering, edits: list[Edit]) -> Rendering:
    """A span that began inside an edit, or right after it, now begins with it."""
    shifts = [0, *itertools.accumulate(len(edit.text) - (edit.stop - edit.start) for edit in edits)]

    def moved(at: int) -> int:
        count = bisect.bisect_left(edits, at, key=lambda edit: edit.start)
        if count and at <= edits[count - 1].stop:
            return edits[count - 1].start + shifts[count - 1]
        return at + shifts[count]

    kept = zip([0, *(edit.stop for edit in edits)], [*(edit.start for edit in edits), None], strict=True)
    added = [*(edit.text for edit in edits), ""]
    text = "".join(rendering.text[start:stop] + new for (start, stop), new in zip(kept, added, strict=True))
    return replace(rendering, text=text, spans=[(moved(start), moved(stop)) for start, stop in rendering.spans])
