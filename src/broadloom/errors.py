"""The exceptions that Broadloom raises for a problem the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class BroadloomError(Exception):
    """A mistake in a config, a file or a request. Its message names the cause, the place and the remedy."""


class ConfigError(BroadloomError):
    """A mistake in one dotted key of the config. Whoever opened the config adds its file and line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class UnsupportedError(ConfigError):
    """A key of a config.json asks for something that transformers' layers have, and the native ones don't."""


class NotNativeError(BroadloomError):
    """The same, once the key's place has been added. `reason` is without the place."""

    reason = ""


class RankError(BroadloomError):
    """A rank failed, died or stalled. The message names it."""


class NotFiniteError(BroadloomError):
    """Training gives no finite gradient any more."""


class RewardError(BroadloomError):
    """A reward function failed, on all ranks together. The weights aren't at fault."""


def summary(error: BaseException) -> str:
    """The message of an error, with its type unless the message was written for users."""
    return str(error) if isinstance(error, BroadloomError) else f"{type(error).__name__}: {error}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, naming the choice nearest to a misspelt word. Empty if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
