"""Renders a conversation, and finds the characters that the assistant wrote. This runs in a worker process.

A turn runs from where its generation prompt would end to the first end token after its anchor.
"""

import bisect
import itertools
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from broadloom.chat.anchors import TAGS, Anchored, with_anchor
from broadloom.chat.environment import Template
from broadloom.chat.losses import REMEDY, Losses, check_whole
from broadloom.chat.messages import (
    LOST_REASONING,
    REASONING_KEYS,
    Conversation,
    Message,
    Refusal,
    Rendering,
    Span,
    Turn,
    UnusableChat,
    parsed_arguments,
    read_turns,
)
from broadloom.chat.sandbox import TemplateSettings
from broadloom.errors import BroadloomError

AMBIGUOUS = f"the chat template rewrites turns so that the assistant's can't be found; {REMEDY} copies messages"
EMPTY_REASONING = re.compile(r"(<think>\s*)?</think>\s*|<think>\s*")
SPACE = re.compile(r"\s+")
FIXED_VARIABLES = ("messages", "tools", "add_generation_prompt")  # which a row's own can't replace
QUESTION, ANSWER = Turn("user", "Hello"), Turn("assistant", "Hi")
BARE = Conversation([])  # no tools and no variables


class Opening(NamedTuple):
    """What a template writes between a question and its answer."""

    closing: str  # of the question
    header: str  # the part of the generation prompt that opens every answer
    rest: str  # of the generation prompt, such as `<think>`


class CallStyle(NamedTuple):
    """How a template wants a tool call. By default, as transformers describes it."""

    content: str | None = ""  # of a turn that has only calls
    takes_text: bool = False  # arguments may be JSON text
    takes_object: bool = True


class Edit(NamedTuple):
    start: int
    stop: int
    text: str


class Renderer:
    def __init__(self, settings: TemplateSettings) -> None:
        self._settings = settings
        self._template = Template(settings.source)
        self._roles = dict(settings.roles)
        self._reasoning_key = next((key for key in REASONING_KEYS if key in self._template.keys), REASONING_KEYS[0])
        self._openings: dict[str, Opening] = {}
        try:
            self._opening(BARE)
            tail = self._after_last([QUESTION, ANSWER], BARE, prompt=False)
        except UnusableChat as error:
            raise BroadloomError(f"The chat template can't render one question and its answer: {error}.") from None
        found = [
            (tail.index(token), -len(token), token) for token in {*settings.added, *settings.stops} if token in tail
        ]
        self._closers = [token for *_, token in sorted(found) if token.strip()][:1]
        self._end = re.compile("|".join(re.escape(token) for token in [*self._closers, *settings.stops]))

    def find_turn_end(self) -> str | None:
        return next(iter(self._closers), None)

    def prompt(self, conversation: Conversation) -> str:
        return self._render(read_turns(conversation), conversation, prompt=True)

    def render_each(self, conversations: Sequence[Conversation]) -> list[Rendering | Refusal]:
        results: list[Rendering | Refusal] = []
        for conversation in conversations:
            try:
                results.append(self._render_for_training(conversation))
            except UnusableChat as error:
                results.append(Refusal(str(error)))
        return results

    def _render_for_training(self, chat: Conversation) -> Rendering:
        turns = read_turns(chat)
        if not any(turn.trained for turn in turns):
            raise UnusableChat("no assistant turn that has content and is meant for training follows a prompt")
        text = self._render(turns, chat, prompt=False)
        anchored = self._anchored(turns, chat, prompt=False)
        check_whole(turns, chat.tools, anchored)
        if anchored.text != text:
            raise UnusableChat(AMBIGUOUS)

        losses = Losses(anchored, self._template.keys)
        for index, turn in enumerate(turns):
            losses.check_turn(index, turn)
        losses.check_tools(chat.tools)
        losses.check_variables(chat.variables or {}, self._template.variables.difference(FIXED_VARIABLES))
        if losses.reasoning and chat.reasoning != "keep":
            losses.kinds.add(LOST_REASONING)

        spans: list[Span] = []
        edits: list[Edit] = []
        order = sorted(anchored.ends)
        for previous, index, following in zip([None, *order], order, [*order[1:], None], strict=False):
            restored = losses.reasoning.get(index) if chat.reasoning == "keep" else None
            if turns[index].trained or restored:
                own = self._spans(turns, chat, anchored, previous, index, following)
                spans += own if turns[index].trained else []
                if restored:
                    edits.append(self._restoration(anchored, index, own, restored))
        if not self._closers and turns[-1].trained and spans:
            text += self._roles["eos_token"]
            spans[-1] = (spans[-1][0], len(text))
        rendering = Rendering(text, spans, tuple(sorted(losses.kinds)), losses.unused)
        return _edited(rendering, edits) if edits else rendering

    def _spans(
        self,
        turns: list[Turn],
        chat: Conversation,
        anchored: Anchored,
        previous: int | None,
        index: int,
        following: int | None,
    ) -> list[Span]:
        """What the assistant wrote in a turn. `previous` and `following` are the nearest turns with an anchor."""
        text, ends, calls = anchored.text, anchored.ends, turns[index].calls
        limit = len(text) if following is None else ends[following]
        if previous is None or not ends[previous] < ends[index] <= limit:
            raise UnusableChat(AMBIGUOUS)
        if calls and self._end.search(json.dumps(calls, default=str, ensure_ascii=False)):
            raise UnusableChat("a tool call holds the text of an end token, so its turn's end is ambiguous")
        closer = self._end.search(text, ends[index], limit)
        if closer is None and calls and following is not None:
            raise UnusableChat(f"the chat template doesn't end a tool call with a special token; {REMEDY} does")
        stop = ends[index] if closer is None else closer.end()

        if anchored.tagged:
            # The template's author has chosen. Only an end token that directly follows is added.
            first, last = (
                bisect.bisect_left(anchored.tagged, (at, 0)) for at in (ends[previous] + 1, max(stop, ends[index] + 1))
            )
            spans = anchored.tagged[first:last]
            if spans and closer and spans[-1][1] < stop and not text[spans[-1][1] : closer.start()].strip():
                spans[-1] = (spans[-1][0], stop)
            return spans
        between = text[ends[previous] : anchored.content_start(index)]
        return [(ends[previous] + self._prompt_length(turns, chat, previous, index, between), stop)]

    def _prompt_length(self, turns: list[Turn], chat: Conversation, previous: int, index: int, between: str) -> int:
        """How much of the text between two turns was given to the assistant. The quickest ways to tell come first."""
        if previous == index - 1 and turns[previous].role != "assistant":
            closing, header, rest = self._opening(chat)
            is_plain = turns[previous].role == "user" and not turns[previous].content[-1:].isspace()
            at = len(closing) if is_plain and between.startswith(closing + header) else -1
            if at >= 0 or (header.strip() and (at := between.find(header)) >= 0):
                at += len(header)
                return at + len(rest) * between.startswith(rest, at)
        # Rendering all earlier turns for each answer would take quadratic time, and the latest nearly always do.
        with suppress(UnusableChat):
            if between.startswith(prompt := self._after_last(_latest(turns, index), chat, prompt=True)):
                return len(prompt)
        shared = len(os.path.commonprefix([self._after_last(turns[:index], chat, prompt=True), between]))  # noqa: RUF071
        closer = self._end.search(between, shared)  # if the turn before is closed otherwise once another follows it
        return closer.end() if closer else shared

    def _restoration(self, anchored: Anchored, index: int, spans: list[Span], reasoning: str) -> Edit:
        """Reasoning goes in place of the empty block that some templates write, or else where the turn starts."""
        content = anchored.content_start(index)
        if empty := EMPTY_REASONING.search(anchored.text, anchored.surroundings[index][0], content):
            return Edit(*empty.span(), reasoning)
        start = spans[0][0] if spans else content
        gap = SPACE.match(anchored.text, start) if reasoning[-1].isspace() else None  # the reasoning brings its own
        return Edit(start, gap.end() if gap else start, reasoning)

    def _opening(self, chat: Conversation) -> Opening:
        """It may depend on switches such as `enable_thinking`."""
        switches = {name: value for name, value in (chat.variables or {}).items() if isinstance(value, int)}
        if (key := repr(switches)) not in self._openings:
            probe = Conversation([], variables=switches)
            prompted = self._after_last([QUESTION], probe, prompt=True)
            bare, written = prompted, [prompted]
            with suppress(UnusableChat):  # a template may insist on a prompt, or on a single round
                bare = self._after_last([QUESTION], probe, prompt=False)
                rounds = self._anchored([QUESTION, ANSWER] * 2, probe, prompt=False)
                written += [rounds.text[rounds.ends[index] :] for index in (0, 2) if index in rounds.ends]
            always = os.path.commonprefix(written)  # noqa: RUF071 (these are texts, not paths)
            closing = os.path.commonprefix([always, bare])  # noqa: RUF071
            self._openings[key] = Opening(closing, always[len(closing) :], prompted[len(always) :])
        return self._openings[key]

    @cached_property
    def _call_style(self) -> CallStyle:
        """Found by trial: templates join arguments to a string, or write them as JSON, or do either."""
        text, tool = '{"key":"value"}', {"name": "probe", "description": "", "parameters": {}}
        probe = Conversation([], [{"type": "function", "function": tool}])

        def written(content: str | None, arguments: object) -> str:
            call = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": arguments}}
            messages = [self._message(QUESTION), {"role": "assistant", "content": content, "tool_calls": [call]}]
            with suppress(UnusableChat):
                return self._template.render(self._variables(messages, probe, prompt=False), ("", ""))
            return ""

        for content in ("", None):
            takes_text, from_object = text in written(content, text), written(content, json.loads(text))
            takes_object = "value" in from_object and not (takes_text and str(json.loads(text)) in from_object)
            if takes_text or takes_object:
                return CallStyle(content, takes_text, takes_object)
        return CallStyle()

    def _message(self, turn: Turn) -> Message:
        message: Message = {"role": turn.role, "content": turn.content, **turn.extra}
        if turn.reasoning:
            message[self._reasoning_key] = turn.reasoning
        if turn.calls:
            message["content"] = turn.content or self._call_style.content
            message["tool_calls"] = [call | {"function": self._function(call["function"])} for call in turn.calls]
        return message

    def _function(self, function: Message) -> Message:
        style, is_text = self._call_style, isinstance(function["arguments"], str)
        if is_text and not style.takes_text:
            return function | {"arguments": parsed_arguments(function)}
        if not is_text and not style.takes_object:
            return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}
        return function

    def _after_last(self, turns: list[Turn], chat: Conversation, prompt: bool) -> str:
        """What the template writes after the last turn's content."""
        anchored = self._anchored(turns, chat, prompt)
        check_whole(turns, None, anchored, first=len(turns) - 1)
        return anchored.after_last()

    def _anchored(self, turns: list[Turn], chat: Conversation, prompt: bool) -> Anchored:
        marked = [with_anchor(turn, index) for index, turn in enumerate(turns)]
        return Anchored(self._render(marked, chat, prompt, TAGS), turns)

    def _render(self, turns: list[Turn], chat: Conversation, prompt: bool, tags: tuple[str, str] = ("", "")) -> str:
        return self._template.render(self._variables([self._message(turn) for turn in turns], chat, prompt), tags)

    def _variables(self, messages: list[Message], chat: Conversation, prompt: bool) -> dict[str, Any]:
        today = chat.date or self._settings.now
        defaults = {**self._roles, "documents": None, "strftime_now": lambda form: today.strftime(form)}
        fixed = dict(zip(FIXED_VARIABLES, (messages, chat.tools or None, prompt), strict=True))
        return {**defaults, **(chat.variables or {}), **fixed}


def _latest(turns: list[Turn], stop: int) -> list[Turn]:
    """A short chat that ends as `turns[:stop]` does: the last question, or else the last answer and what follows it."""
    start = next((index for index in range(stop - 1, 0, -1) if turns[index].role in ("user", "assistant")), 0)
    return [QUESTION] * (turns[start].role == "assistant") + turns[start:stop]


def _edited(rendering: Rendering, edits: list[Edit]) -> Rendering:
    """A span that began inside an edit, or right after it, now begins with it."""
    shifts = [0, *itertools.accumulate(len(edit.text) - (edit.stop - edit.start) for edit in edits)]

    def moved(at: int) -> int:
        count = bisect.bisect_left(edits, at, key=lambda edit: edit.start)
        return (
            edits[count - 1].start + shifts[count - 1] if count and at <= edits[count - 1].stop else at + shifts[count]
        )

    kept = zip([0, *(edit.stop for edit in edits)], [*(edit.start for edit in edits), None], strict=True)
    added = [*(edit.text for edit in edits), ""]
    text = "".join(rendering.text[start:stop] + new for (start, stop), new in zip(kept, added, strict=True))
    return replace(rendering, text=text, spans=[(moved(start), moved(stop)) for start, stop in rendering.spans])
