"""Reward functions: the built-in ones, the user's own, and calling them so that a fault is named. No torch."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import logging
import math
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from broadloom.config.schema import GrpoConfig, RewardConfig
from broadloom.data.prompts import Prompt
from broadloom.errors import BroadloomError, ConfigError, RewardError, suggestion, summary

logger = logging.getLogger(__name__)

# A minus after a digit is a subtraction, and a comma belongs to a number only before a group of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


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
            if not _is_finite(value):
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


def load_rewards(settings: GrpoConfig, given: Sequence[Any] = ()) -> list[Reward]:
    """Those that Python gave, or else the config's. This runs the files that the config names."""
    if not isinstance(given, list | tuple):
        raise BroadloomError(f"rewards= takes a list of functions, not {given!r:.80}.")
    modules = cache(_module)
    rewards = list(map(_given, given)) or [
        _configured(reward, f"grpo.rewards.{index}", modules) for index, reward in enumerate(settings.rewards)
    ]
    if not rewards:
        raise ConfigError(
            "grpo.rewards", "this is required. Give a function, such as `number` or `rewards.py:correct`."
        )
    names = [reward.name for reward in rewards]
    return [
        replace(one, name=f"{one.name}_{n}") if names.count(one.name) > 1 else one for n, one in enumerate(rewards, 1)
    ]


def _given(entry: Any) -> Reward:
    function, weight = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 1.0)
    if not callable(function) or not _is_finite(weight):
        raise BroadloomError(f"Each of rewards= is a function, or a function and its weight, not {entry!r:.80}.")
    named = getattr(function, "func", function)  # inside a partial
    return Reward(getattr(named, "__name__", type(named).__name__), function, float(weight))


def _configured(reward: RewardConfig, key: str, modules: Callable[[str], ModuleType]) -> Reward:
    if reward.function in _BUILT_IN:
        return Reward(reward.function, partial(_built_in, reward), reward.weight)
    home, _, name = reward.function.rpartition(":")
    try:
        module = modules(home)
    except Exception as error:  # whatever the user's file raises
        raise ConfigError(key, f"{home} can't be loaded, from {Path.cwd()}: {summary(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise ConfigError(key, f"{home} has no function {name}.{suggestion(name, vars(module))}")
    return Reward(name, function, reward.weight)


def _module(home: str) -> ModuleType:
    if not home.endswith(".py"):
        return importlib.import_module(home)
    path = Path(home).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"broadloom_rewards_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    spec.loader.exec_module(module)
    return module


def _built_in(reward: RewardConfig, /, completions: list[Any], completion_ids: list[Any], **fields: Any) -> list[float]:
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    rows = (
        {name: values[index] for name, values in fields.items() if name != "prompts"} for index in range(len(texts))
    )
    return [float(_BUILT_IN[reward.function](reward, *each)) for each in zip(texts, completion_ids, rows, strict=True)]


def _expected(reward: RewardConfig, row: Mapping[str, Any]) -> str:
    if row.get(reward.field) is None:
        has = ", ".join(f"`{name}`" for name, value in row.items() if value is not None) or "no other fields"
        raise LookupError(f"the row has no `{reward.field}` for the reward's `field`. It has {has}")
    return str(row[reward.field])


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("$", ""))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _same_number(reward: RewardConfig, text: str, ids: list[int], row: Mapping[str, Any]) -> bool:
    expected = _expected(reward, row)
    wanted = Decimal(expected) if type(row[reward.field]) is float else _last_number(expected)
    if wanted is None or not wanted.is_finite():
        raise ValueError(f"`{reward.field}` has no number in it: {expected!r:.60}")
    return _last_number(text) == wanted


_BUILT_IN: dict[str, Callable[[RewardConfig, str, list[int], Mapping[str, Any]], float]] = {
    "number": _same_number,
    "exact": lambda reward, text, ids, row: text.strip() == _expected(reward, row).strip(),
    "pattern": lambda reward, text, ids, row: bool(re.search(reward.pattern or "", text, re.DOTALL)),
    "length": lambda reward, text, ids, row: -abs(len(ids) / (reward.tokens or 1) - 1),
}


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _where(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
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
