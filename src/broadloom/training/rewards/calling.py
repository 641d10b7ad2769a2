"""Calls a reward function as TRL would, within a time limit, and names the row of any fault."""

import asyncio
import copy
import inspect
import logging
import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from broadloom.data.prompts import Prompt
from broadloom.errors import RewardError, summary

logger = logging.getLogger(__name__)


class Completion(NamedTuple):
    prompt: Prompt
    text: str
    ids: list[int]


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0

    def scores(self, completions: Sequence[Completion], minutes: float) -> list[float]:
        """A finite number for each completion, or a `RewardError`."""
        try:
            with _time_limit(self.name, minutes):
                values = self._call(completions)
        except (Exception, SystemExit) as error:
            culprits = self._first_failing(completions, minutes) or completions
            raise self._error(culprits, f"raised {summary(error).rstrip('.')}{_where(error)}") from error
        except _TimeUp as error:
            problem = f"hadn't returned after grpo.reward_timeout_minutes, which is {minutes:g}{_where(error)}"
            raise self._error(completions, problem) from None
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.60}"
            raise self._error(completions, f"returned {found}, not a list of {len(completions)} numbers")
        for completion, value in zip(completions, values, strict=True):
            if not is_finite(value):
                raise self._error([completion], f"returned {value!r:.60}, not a finite number")
        return [float(value) for value in values]

    def _call(self, completions: Sequence[Completion]) -> Any:
        """With TRL's keywords, of which it gets those that it takes. They are copies, which it may change."""
        given = {name: [one.prompt.fields[name] for one in completions] for name in completions[0].prompt.fields}
        given["prompts"] = [one.prompt.content for one in completions]
        given["completions"] = [
            [{"role": "assistant", "content": one.text}] if one.prompt.is_chat else one.text for one in completions
        ]
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        given = {name: list(map(copy.deepcopy, values)) for name, values in given.items()}
        given["completion_ids"] = [list(one.ids) for one in completions]
        result = self.function(**{name: values for name, values in given.items() if takes_all or name in parameters})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _first_failing(self, completions: Sequence[Completion], minutes: float) -> list[Completion]:
        with suppress(_TimeUp), _time_limit(self.name, minutes):
            for completion in completions:
                try:
                    self._call([completion])
                except (Exception, SystemExit):
                    return [completion]
        return []

    def _error(self, culprits: Sequence[Completion], problem: str) -> RewardError:
        places = list(dict.fromkeys(one.prompt.place for one in culprits))
        rows = "; ".join(places[:3]) + f" and {len(places) - 3} more rows" * (len(places) > 3)
        text = f" The completion was {culprits[0].text!r:.200}." if len(culprits) == 1 else ""
        return RewardError(f"The reward {self.name} {problem}, on {rows}.{text} Mend it, and run the same command.")


def is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _where(error: BaseException) -> str:
    """The line of the user's own code that was called."""
    ours = Path(__file__).parent
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).parent != ours]
    return f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""


class _TimeUp(BaseException):
    """No `except Exception` in a reward catches it."""


@contextmanager
def _time_limit(name: str, minutes: float) -> Iterator[None]:
    """Rewards run on the calling thread, and SIGALRM is left to them, since checkers of mathematics rely on both."""
    thread = threading.current_thread()
    can_interrupt = thread is threading.main_thread()

    def interrupt(*_: object) -> None:
        raise _TimeUp

    def expire() -> None:
        logger.warning(f"The reward {name} has been running for {minutes:g} minutes.")
        if can_interrupt and thread.ident:
            signal.pthread_kill(thread.ident, signal.SIGVTALRM)

    earlier = signal.signal(signal.SIGVTALRM, interrupt) if can_interrupt else None
    timer = threading.Timer(60 * minutes, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if can_interrupt:
            signal.signal(signal.SIGVTALRM, earlier)
