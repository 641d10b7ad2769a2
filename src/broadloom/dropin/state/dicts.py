"""State dicts with whole weights, to and from a sharded model."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from broadloom.dropin.runtime import Runtime

logger = logging.getLogger(__name__)


@torch.no_grad()
def full_state_dict(model: nn.Module, *, dtype: torch.dtype | None = None, frozen: bool = True) -> dict[str, Any]:
    """The state dict of the unsharded model, on rank 0's CPU. Call it on every rank; the others get an empty one.

    Floating-point weights are cast to `dtype` if it is given. With `frozen=False`, frozen ones are left out.
    """
    runtime = Runtime.of(model)
    ranks = runtime.ranks
    if ranks.replicas.rank > 0:
        return {}
    wholes: dict[int, Tensor] = {}
    for flat in (flat for flat in runtime.flats if flat.trained or frozen):
        shard = flat.master.to(dtype) if dtype is not None and flat.master.is_floating_point() else flat.master
        whole = shard.new_empty(flat.size)
        ranks.shards.all_gather(whole.view(torch.uint8), shard.view(torch.uint8))
        if ranks.everyone.rank == 0:
            wholes |= {id(entry.parameter): entry.in_whole(whole).to("cpu", copy=True) for entry in flat.entries}
    if ranks.everyone.rank > 0:
        return {}
    state = local_state(runtime)
    for name, value in list(state.items()):
        if id(value) in wholes:
            state[name] = wholes[id(value)]
        elif isinstance(value, nn.Parameter):
            del state[name]
        elif isinstance(value, Tensor):
            state[name] = value.detach().to("cpu", copy=True)
    return state


def local_state(runtime: Runtime) -> dict[str, Any]:
    """The model's own shards and buffers, by name."""
    runtime.recover()
    return runtime.model.state_dict(keep_vars=True)


def adapt_state_dicts(runtime: Runtime) -> None:
    """Let `load_state_dict` take whole weights, and warn that `state_dict` doesn't give them."""
    entries = {id(entry.parameter): entry for entry in runtime.entries}
    quiet = runtime.ranks.everyone.rank > 0

    def take_own_parts(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            entry, value = entries.get(id(parameter)), state.get(prefix + name, False)
            plain = isinstance(value, Tensor) and not hasattr(value, "placements")  # and no DTensor
            if entry is not None and plain and value.shape == entry.shape:
                state[prefix + name] = entry.own_part(value)

    def warn_once(module: nn.Module, prefix: str, keep_vars: bool) -> None:
        nonlocal quiet
        if not quiet and not keep_vars and runtime.adapt_optimizer is None:
            quiet = True
            logger.warning(
                "state_dict() of a sharded model holds one rank's shards. "
                "Use broadloom.full_state_dict or broadloom.save_sharded to save the model."
            )

    runtime.model.register_state_dict_pre_hook(warn_once)
    for module in (module for unit in runtime.units for module in unit.modules):
        module.register_load_state_dict_pre_hook(take_own_parts)
