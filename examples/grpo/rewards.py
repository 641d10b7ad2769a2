"""A reward of one's own, for gsm8k.yaml."""

import re


def shows_working(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    """The prompts are chats, so each completion is a list that holds the assistant's message."""
    return [float(bool(re.search(r"\d\s*=\s*\$?\d", message["content"]))) for (message,) in completions]
