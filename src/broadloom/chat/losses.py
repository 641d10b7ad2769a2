"""Compares a rendering with the conversation, for what the template left out."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from broadloom.chat.anchors import Anchored
from broadloom.chat.messages import Turn, UnusableChat, parsed_arguments, tool_name

REMEDY = "set model.chat_template to one that"
CALL_KEYS = ("type", "function", "name", "arguments")
TAG = re.compile(r"</?[\w:]+>|\[/?THINK\]")
WORD = re.compile(r"\\[nrt]|(\w+)")  # an escape in JSON isn't part of the word after it


def check_whole(turns: Sequence[Turn], tools: object, anchored: Anchored, first: int = 0) -> None:
    """Refuses a chat that lacks a whole turn, a call or a tool, since what follows would make no sense."""
    called: list[str] = []
    for index, turn in enumerate(turns[first:], first):
        names = [call["function"]["name"] for call in turn.calls]
        if any(anchored.text.find(name, *anchored.surroundings.get(index, (0, 0))) < 0 for name in names):
            raise UnusableChat(f"the chat template leaves out tool_calls; {REMEDY} renders them")
        if index not in anchored.ends and not turn.is_empty:
            raise UnusableChat(f"the chat template leaves out a {turn.role[:20]} message; {REMEDY} renders it")
        called += names
    offered = [tool_name(tool) for tool in tools] if isinstance(tools, list | tuple) else []
    if any(name and anchored.text.count(name) <= called.count(name) for name in offered):
        raise UnusableChat(f"the chat template leaves out the row's tools; {REMEDY} renders them")


@dataclass
class Losses:
    """What is missing from a rendering that still has every turn."""

    anchored: Anchored
    keys: Collection[str]  # that the template may look up
    kinds: set[str] = field(default_factory=set)  # of text, each with its remedy
    reasoning: dict[int, str] = field(default_factory=dict)  # by turn, as it would be written
    unused: dict[str, Any] = field(default_factory=dict)

    def check_turn(self, index: int, turn: Turn) -> None:
        self.unused |= turn.unused
        copied = index in self.anchored.starts
        if copied and not (turn.reasoning or turn.extra):
            return
        start, stop = self.anchored.surroundings.get(index, (0, 0))
        around = self.anchored.text[start:stop]
        opening = around if turn.calls else self.anchored.text[start : self.anchored.content_start(index)]
        if turn.reasoning and not is_kept(turn.reasoning, opening):
            self.reasoning[index] = f"<think>\n{turn.reasoning}\n</think>\n\n"
        if not copied:
            self._check_content(index, turn, opening)
        self._check_keys(turn.extra, around)
        for call in turn.calls:
            keys = call | call["function"]
            self._check_keys({key: keys[key] for key in keys if key not in CALL_KEYS}, around)
            if not all(is_kept(text, around) for text in _texts(parsed_arguments(call["function"]), numbers=True)):
                self.kinds.add(f"the chat template leaves out a tool call's arguments; {REMEDY} renders them")

    def check_tools(self, tools: object) -> None:
        if not all(is_kept(text, self.anchored.text) for text in _descriptions(tools)):
            self.kinds.add(f"the chat template leaves out a tool's description or parameters; {REMEDY} renders them")

    def check_variables(self, variables: Mapping[str, Any], read: Collection[str]) -> None:
        for name, value in variables.items():
            sentences = [text for text in _texts(value) if len(text.split()) > 1]  # one word may be a mere switch
            if name not in read or not all(is_kept(text, self.anchored.text) for text in sentences):
                self.unused[f"chat_template_kwargs.{name}"] = value

    def _check_content(self, index: int, turn: Turn, text: str) -> None:
        reasoning, answer = turn.split_content()
        thought = TAG.sub(" ", reasoning)
        if not is_kept(answer, text):
            what = "the words beside a tool call" if turn.calls else f"part of a {turn.role[:20]} message"
            self.kinds.add(f"the chat template leaves out {what}; {REMEDY} renders all of it")
            answer = ""
        if thought.strip() and not is_kept(f"{thought} {answer}", text):  # an answer often repeats the reasoning's end
            self.reasoning[index] = self.reasoning.get(index, "") + reasoning

    def _check_keys(self, values: Mapping[str, Any], text: str) -> None:
        for key, value in values.items():
            is_read = key in self.keys or f'"{key}"' in text  # the latter where it writes a whole object as JSON
            if not is_read or not all(is_kept(piece, text) for piece in _texts(value)):
                self.unused[key] = value


def is_kept(piece: str, text: str) -> bool:
    """Whether all of a piece's words are in the text, in order. A template may trim, escape or re-case them."""
    piece = piece.strip()
    if piece in text or any(json.dumps(piece, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True)):
        return True
    wanted, found = (filter(None, WORD.findall(one.casefold())) for one in (piece, text))
    words = list(wanted)
    return bool(words) and all(word in found for word in words)


def _texts(value: object, numbers: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item, numbers)
    elif isinstance(value, str) or (numbers and type(value) is int):
        yield str(value)


def _descriptions(value: object) -> Iterator[str]:
    """What a tool's schema says, less its types, which templates translate."""
    if isinstance(value, Mapping):
        if isinstance(value.get("properties"), Mapping):
            yield from map(str, value["properties"])
        value = [item for key, item in value.items() if key != "type" or isinstance(item, Mapping)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _descriptions(item)
    elif isinstance(value, str):
        yield value
