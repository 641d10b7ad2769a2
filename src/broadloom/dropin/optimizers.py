"""Clip sharded gradients, and keep away the optimizers that would be wrong on shards."""

import math
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from broadloom.dropin.runtime import Runtime
from broadloom.errors import BroadloomError

ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop),
)

# For each sharded model, the optimizers seen so far, with their number of groups and whether they train it.
_watched: WeakKeyDictionary[Runtime, WeakKeyDictionary[optim.Optimizer, tuple[int, bool]]] = WeakKeyDictionary()


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip the mean gradient over all ranks, and return its norm before clipping. Call it on every rank."""
    runtime = Runtime.of(model)
    if not norm_type > 0 or not max_norm >= 0:
        raise BroadloomError(f"Clipping needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}.")
    gradients = [entry.parameter.grad for entry in runtime.entries if entry.own and entry.parameter.grad is not None]
    kept = [flat.master.dtype for flat in runtime.flats]
    dtype = torch.float64 if torch.float64 in kept else torch.float32
    local = nn.utils.get_total_norm(gradients, norm_type).to(runtime.ranks.device, dtype)
    shards = runtime.ranks.shards
    norm = shards.max(local) if math.isinf(norm_type) else shards.sum(local**norm_type) ** (1 / norm_type)
    if gradients and math.isfinite(max_norm):
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    runtime.reducer.note_gradients()
    return norm


def watch_optimizers(runtime: Runtime) -> None:
    _register_hooks()
    _watched[runtime] = WeakKeyDictionary()


@cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    for runtime in _trained_by(optimizer):
        runtime.reducer.check_before_step()


def _after_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    trained = _trained_by(optimizer)
    for runtime in _watched:
        runtime.changes.note_step(own=runtime in trained)


def _trained_by(optimizer: optim.Optimizer) -> list[Runtime]:
    groups = len(optimizer.param_groups)
    for runtime, known in _watched.items():
        if optimizer not in known or known[optimizer][0] != groups:
            known[optimizer] = groups, _check(optimizer, runtime)
    return [runtime for runtime, known in _watched.items() if known[optimizer][1]]


def _check(optimizer: optim.Optimizer, runtime: Runtime) -> bool:
    """Whether the optimizer trains this model. It is refused if it would do that wrongly."""
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    sharded = {id(entry.parameter) for entry in runtime.entries}
    for name, parameter in runtime.model.named_parameters():
        if id(parameter) in held and id(parameter) not in sharded:
            raise BroadloomError(f"{name} was added after shard(), so the ranks don't share it. Shard the model last.")
    if held & sharded and not isinstance(optimizer, ELEMENTWISE + runtime.settings.elementwise):
        name = type(optimizer).__name__
        raise BroadloomError(
            f"{name} can't train a sharded model unless it updates each element on its own, as AdamW and SGD do, "
            f"because a rank holds only a stretch of each weight. If it does, pass elementwise=[{name}] to shard()."
        )
    return bool(held & sharded)
