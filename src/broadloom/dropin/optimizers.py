"""Clip sharded gradients, and keep away the optimizers that would be wrong on shards."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn, optim
from torch.nn.utils import get_total_norm as _local_norm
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
    gradients = [entry.parameter.grad for entry in runtime.entries if entry.parameter.grad is not None]
    norm = _norm_over_ranks(runtime, gradients, norm_type)
    if gradients and math.isfinite(max_norm):
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    runtime.reducer.note_gradients()
    return norm


def adapt_torch_clipping(runtime: Runtime) -> None:
    """Have torch's `clip_grad_norm_` and `get_total_norm` take this model's norm over all ranks, as under FSDP2."""
    runtime.reducer.strict = True
    nn.utils.get_total_norm = nn.utils.clip_grad._get_total_norm = _total_norm


@torch.no_grad()
def _total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    rest = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    norms = []
    for runtime in (runtime for runtime in _watched if runtime.reducer.strict):
        ours = {id(tensor) for entry in runtime.entries for tensor in (entry.parameter, entry.parameter.grad)}
        if shards := [tensor for tensor in rest if id(tensor) in ours]:
            rest = [tensor for tensor in rest if id(tensor) not in ours]
            norms.append(_norm_over_ranks(runtime, shards, float(norm_type)))
            runtime.reducer.expect_scaling()
    norm = _local_norm([*norms, *rest], norm_type, error_if_nonfinite, foreach)
    if norms:
        norm.full_tensor = norm.detach().clone  # type: ignore[attr-defined]
    return norm


def _norm_over_ranks(runtime: Runtime, tensors: list[Tensor], norm_type: float) -> Tensor:
    dtype = torch.float64 if any(flat.master.dtype == torch.float64 for flat in runtime.flats) else torch.float32
    local = _local_norm([tensor for tensor in tensors if tensor.numel()], norm_type).to(runtime.ranks.device, dtype)
    shards = runtime.ranks.shards
    return shards.max(local) if math.isinf(norm_type) else shards.sum(local**norm_type) ** (1 / norm_type)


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
    if held & sharded and runtime.adapt_optimizer is not None:
        runtime.adapt_optimizer(optimizer)
    return bool(held & sharded)
