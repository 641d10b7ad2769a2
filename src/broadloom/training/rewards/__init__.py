"""A run's reward functions, from its config or from Python. No torch."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from broadloom.config.schema import GrpoConfig, RewardConfig
from broadloom.errors import BroadloomError, ConfigError, suggestion, summary
from broadloom.training.rewards.built_in import BUILT_IN, score_with
from broadloom.training.rewards.calling import Reward, is_finite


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
    if not callable(function) or not is_finite(weight):
        raise BroadloomError(f"Each of rewards= is a function, or a function and its weight, not {entry!r:.80}.")
    named = getattr(function, "func", function)  # inside a partial
    return Reward(getattr(named, "__name__", type(named).__name__), function, float(weight))


def _configured(reward: RewardConfig, key: str, modules: Callable[[str], ModuleType]) -> Reward:
    if reward.function in BUILT_IN:
        return Reward(reward.function, partial(score_with, reward), reward.weight)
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
