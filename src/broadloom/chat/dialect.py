"""A template's ways, found by trying it on small chats: how it opens a turn, and takes tool calls and reasoning."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from broadloom.chat.anchors import TAGS, Anchored, with_anchor
from broadloom.chat.environment import Template
from broadloom.chat.losses import check_whole
from broadloom.chat.messages import REASONING_KEYS, Conversation, Message, Turn, UnusableChat, parsed_arguments
from broadloom.chat.sandbox import TemplateSettings

QUESTION, ANSWER = Turn("user", "Hello"), Turn("assistant", "Hi")
THOUGHT = "Pondering"
FIXED_VARIABLES = ("messages", "tools", "add_generation_prompt")  # which a row's own can't replace
HALF_TAG = re.compile(r"<[^<>]*\Z")  # what `<think>` and `</think>` have in common


class Opening(NamedTuple):
    """What a template writes between a question and its answer."""

    closing: str  # of the question
    header: str  # the part of the generation prompt that opens every answer
    rest: str  # of the generation prompt, such as `<think>`
    reasoned: str  # what follows the header, up to the content, if the answer is the last and has reasoning


class CallStyle(NamedTuple):
    """How a template wants a tool call. By default, as transformers describes it."""

    content: str | None = ""  # of a turn that has only calls
    takes_text: bool = False  # arguments may be JSON text
    takes_object: bool = True


def shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are texts, not paths)


class Dialect:
    """Hands turns to a template in the form that it takes."""

    def __init__(self, settings: TemplateSettings) -> None:
        self.template = Template(settings.source)
        self._settings = settings
        self._reasoning_key = next((key for key in REASONING_KEYS if key in self.template.keys), REASONING_KEYS[0])
        self._openings: dict[str, Opening] = {}

    def render(self, turns: list[Turn], chat: Conversation, prompt: bool, tags: tuple[str, str] = ("", "")) -> str:
        """`chat` gives the tools and the variables. With `prompt`, the generation prompt follows the turns."""
        return self.template.render(self._variables([self._message(turn) for turn in turns], chat, prompt), tags)

    def anchored(self, turns: list[Turn], chat: Conversation, prompt: bool) -> Anchored:
        marked = [with_anchor(turn, index) for index, turn in enumerate(turns)]
        return Anchored(self.render(marked, chat, prompt, TAGS), turns)

    def after_last(self, turns: list[Turn], chat: Conversation, prompt: bool) -> str:
        """What the template writes after the last turn's content."""
        anchored = self.anchored(turns, chat, prompt)
        check_whole(turns, None, anchored, first=len(turns) - 1)
        return anchored.after_last()

    def opening(self, chat: Conversation) -> Opening:
        """It may depend on switches such as `enable_thinking`."""
        switches = {name: value for name, value in (chat.variables or {}).items() if isinstance(value, int)}
        if (key := repr(switches)) not in self._openings:
            self._openings[key] = self._find_opening(Conversation([], variables=switches))
        return self._openings[key]

    def _find_opening(self, probe: Conversation) -> Opening:
        prompted = self.after_last([QUESTION], probe, prompt=True)
        bare, written, reasoned = prompted, [prompted], ""
        with suppress(UnusableChat):  # a template may insist on a prompt, or on a single round
            bare = self.after_last([QUESTION], probe, prompt=False)
            rounds = self.anchored([QUESTION, ANSWER] * 2, probe, prompt=False)
            written += [rounds.text[rounds.ends[index] :] for index in (0, 2) if index in rounds.ends]
            last = self.anchored([QUESTION, replace(ANSWER, reasoning=THOUGHT)], probe, prompt=False)
            reasoned = last.text[last.ends.get(0, 0) : last.content_start(1)]
        always = shared_start(*written)
        always = always if always == prompted else HALF_TAG.sub("", always)
        closing = shared_start(always, bare)
        reasoned = reasoned[len(always) :] if reasoned.startswith(always) and THOUGHT in reasoned else ""
        return Opening(closing, always[len(closing) :], prompted[len(always) :], reasoned)

    @cached_property
    def _call_style(self) -> CallStyle:
        """Templates join arguments to a string, or write them as JSON, or do either."""
        text, tool = '{"key":"value"}', {"name": "probe", "description": "", "parameters": {}}
        probe = Conversation([], [{"type": "function", "function": tool}])

        def written(content: str | None, arguments: object) -> str:
            call = {"type": "function", "id": "call00001", "function": {"name": "probe", "arguments": arguments}}
            messages = [self._message(QUESTION), {"role": "assistant", "content": content, "tool_calls": [call]}]
            with suppress(UnusableChat):
                return self.template.render(self._variables(messages, probe, prompt=False), ("", ""))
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

    def _variables(self, messages: list[Message], chat: Conversation, prompt: bool) -> dict[str, Any]:
        today = chat.date or self._settings.now
        defaults = dict(self._settings.roles) | {"documents": None, "strftime_now": lambda form: today.strftime(form)}
        fixed = dict(zip(FIXED_VARIABLES, (messages, chat.tools or None, prompt), strict=True))
        return {**defaults, **(chat.variables or {}), **fixed}
