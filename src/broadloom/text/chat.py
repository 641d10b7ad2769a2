"""Render a conversation, and find the characters that the assistant wrote.

A template may trim, move or rewrite earlier turns, so the rendering of a conversation's start need not be the start of
its rendering. Instead, the whole conversation is rendered a second time with an anchor at the end of each message. If
taking the anchors out gives the true rendering, their offsets are exact, and a missing one shows lost content. A turn
then runs from where its generation prompt would end to the first end token after its anchor.
"""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from broadloom.errors import BroadloomError
from broadloom.text.messages import Conversation, Message, UnusableChat, normalise, tool_name
from broadloom.text.sandbox import SandboxedTemplate

log = logging.getLogger(__name__)

Span = tuple[int, int]

# No letters, quotes or spaces, so that an anchor survives a change of case, JSON and trimming.
ANCHOR = re.compile(r"~@\^(\d{1,9}|[()])\^@~")
REMEDY = "set model.chat_template to one that"
AMBIGUOUS = f"the chat template rewrites turns so that the assistant's can't be found; {REMEDY} copies messages"


def _anchor(label: int | str) -> str:
    return f"~@^{label}^@~"


@dataclass(frozen=True)
class Rendering:
    text: str
    spans: list[Span]  # characters to train on


@dataclass(frozen=True)
class _Anchored:
    text: str  # with the anchors taken out
    ends: dict[int, int]  # message -> where its content, or the name of its last tool call, ends
    tagged: list[Span]  # {% generation %} blocks


class ChatTemplate:
    def __init__(self, source: str, roles: Mapping[str, str], added: Sequence[str], stops: Sequence[str]) -> None:
        """`roles` are the template's variables such as `eos_token`, and `added` the tokenizer's added tokens."""
        self._template = SandboxedTemplate(source)
        self._roles = dict(roles)
        question, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}
        try:
            self._bridge = self._after_last([question], None, prompt=True)
            tail = self._after_last([question, answer], None, prompt=False)
        except UnusableChat as error:
            raise BroadloomError(f"The chat template can't render one question and its answer: {error}.") from None
        found = [(tail.index(token), -len(token), token) for token in {*added, *stops} if token in tail]
        closers = [token for *_, token in sorted(found) if token.strip()]
        self.turn_end: str | None = next(iter(closers), None)  # the first added token after an answer
        self._end = re.compile("|".join(re.escape(token) for token in [*closers[:1], *stops]))
        if self.turn_end is None:
            log.warning(
                "The chat template ends no turn with a special token, so a model would never stop. %s is added after "
                "the last answer of each chat. Better: end turns with {{ eos_token }}, or list the template's own "
                "markers in model.special_tokens.",
                roles["eos_token"],
            )

    def prompt(self, conversation: Conversation) -> str:
        """The text after which the assistant writes its next turn."""
        return self._render([normalise(message) for message in conversation.messages], conversation.tools, prompt=True)

    def render(self, conversation: Conversation) -> Rendering:
        """The text to train on, with the assistant's turns. Raises UnusableChat rather than guess."""
        messages, tools = [normalise(message) for message in conversation.messages], conversation.tools
        turns = [index for index, message in enumerate(messages) if _is_target(message)]
        turns = [index for index in turns if index >= max(1, conversation.prompt_turns)]
        if not turns:
            raise UnusableChat("no assistant turn with content follows a prompt")
        text = self._render(messages, tools, prompt=False)
        anchored = self._render_anchored(messages, tools, prompt=False)
        _check_nothing_lost(messages, tools, anchored)
        if anchored.text != text:
            raise UnusableChat(AMBIGUOUS)
        spans = [span for turn in turns for span in self._spans(messages, tools, turn, anchored)]
        if self.turn_end is None and turns[-1] == len(messages) - 1 and spans:
            text += self._roles["eos_token"]
            spans[-1] = (spans[-1][0], len(text))
        return Rendering(text, spans)

    def _spans(self, messages: list[Message], tools: object, turn: int, anchored: _Anchored) -> list[Span]:
        text, ends = anchored.text, anchored.ends
        previous = max((index for index in ends if index < turn), default=None)
        following = min((index for index in ends if index > turn), default=None)
        limit = len(text) if following is None else ends[following]
        if previous is None or not ends[previous] < ends[turn] <= limit:
            raise UnusableChat(AMBIGUOUS)
        if "tool_calls" in messages[turn] and self._end.search(json.dumps(messages[turn]["tool_calls"], default=str)):
            raise UnusableChat("a tool call holds the text of an end token, so its turn's end is ambiguous")
        closer = self._end.search(text, ends[turn], limit)
        if closer is None and "tool_calls" in messages[turn] and following is not None:
            raise UnusableChat(f"the chat template doesn't end a tool call with a special token; {REMEDY} does")
        stop = ends[turn] if closer is None else closer.end()

        if anchored.tagged:
            # The template's author has chosen. Only an end token that directly follows is added.
            spans = [span for span in anchored.tagged if ends[previous] < span[0] < max(stop, ends[turn] + 1)]
            if spans and closer and spans[-1][1] < stop and not text[spans[-1][1] : closer.start()].strip():
                spans[-1] = (spans[-1][0], stop)
            return spans

        after = text[ends[previous] : ends[turn]]
        plain = previous == turn - 1 and messages[previous]["role"] == "user"
        gap = self._bridge
        if not (plain and after.startswith(gap) and not messages[previous]["content"][-1:].isspace()):
            gap = self._after_last(messages[:turn], tools, prompt=True)
        return [(ends[previous] + len(os.path.commonprefix([gap, after])), stop)]  # noqa: RUF071

    def _after_last(self, messages: list[Message], tools: object, prompt: bool) -> str:
        """What the template writes after the last message's content."""
        anchored = self._render_anchored(messages, tools, prompt)
        _check_nothing_lost(messages[-1:], None, anchored, first=len(messages) - 1)
        return anchored.text[anchored.ends[max(anchored.ends)] :] if anchored.ends else anchored.text

    def _render_anchored(self, messages: list[Message], tools: object, prompt: bool) -> _Anchored:
        marked = [_with_anchor(message, index) for index, message in enumerate(messages)]
        pieces = ANCHOR.split(self._render(marked, tools, prompt, tags=(_anchor("("), _anchor(")"))))
        ends: dict[int, int] = {}
        tagged: list[Span] = []
        offset = opened = 0
        for piece, label in zip(pieces[::2], pieces[1::2], strict=False):
            offset += len(piece)
            if label == "(":
                opened = offset
            elif label == ")":
                tagged.append((opened, offset))
            else:
                ends.setdefault(int(label), offset)
        return _Anchored("".join(pieces[::2]), ends, tagged)

    def _render(self, messages: list[Message], tools: object, prompt: bool, tags: tuple[str, str] = ("", "")) -> str:
        variables = {"messages": messages, "tools": tools or None, "documents": None, "add_generation_prompt": prompt}
        return self._template.render(self._roles | variables, tags)


def _has_content(message: Message) -> bool:
    return "tool_calls" in message or bool(message["content"].strip())


def _is_target(message: Message) -> bool:
    return message["role"] == "assistant" and _has_content(message) and message.get("weight") != 0


def _with_anchor(message: Message, index: int) -> Message:
    if "tool_calls" in message:
        *calls, last = message["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + _anchor(index)}
        return message | {"tool_calls": [*calls, last | {"function": function}]}
    if not _has_content(message) and message["role"] in ("system", "assistant"):
        return message  # templates test these for emptiness
    core = message["content"].rstrip()
    return message | {"content": core + _anchor(index) + message["content"][len(core) :]}


def _check_nothing_lost(messages: list[Message], tools: object, anchored: _Anchored, first: int = 0) -> None:
    for index, message in enumerate(messages, first):
        calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
        if calls and (index not in anchored.ends or not all(name in anchored.text for name in calls)):
            raise UnusableChat(f"the chat template leaves out tool_calls; {REMEDY} renders them")
        if index not in anchored.ends and _has_content(message):
            raise UnusableChat(f"the chat template leaves out a {message['role'][:20]} message; {REMEDY} renders it")
    names = [tool_name(tool) for tool in tools] if isinstance(tools, list | tuple) else []
    called = [call["function"]["name"] for message in messages for call in message.get("tool_calls", [])]
    if any(name and anchored.text.count(name) <= called.count(name) for name in names):
        raise UnusableChat(f"the chat template leaves out the row's tools; {REMEDY} renders them")
