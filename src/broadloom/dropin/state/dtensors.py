"""State dicts as FSDP2 has them, for scripts that save with `torch.distributed.checkpoint` or call `full_tensor`.

That package takes a plain tensor for one that all ranks share, and would keep one rank's shard of each weight. So under
`fully_shard` the model and its optimizers hand out DTensors, which are copies, and take them back.
"""

from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from broadloom.dropin.buffers import Entry
from broadloom.dropin.runtime import Runtime
from broadloom.errors import BroadloomError


class DTensorStates:
    """Every conversion is a collective, so all ranks must ask for a state dict together."""

    def __init__(self, runtime: Runtime, mesh: DeviceMesh) -> None:
        self._runtime, self._mesh = runtime, mesh
        self._entries = {id(entry.parameter): entry for entry in runtime.entries}
        self._copies: dict[int, tuple[Entry, DTensor, int]] = {}  # handed out since the last forward pass
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        runtime.adapt_optimizer = self._adapt_optimizer
        runtime.model.register_forward_pre_hook(self._check_copies)
        for module in (module for unit in runtime.units for module in unit.modules):
            module.register_state_dict_post_hook(partial(self._give_weights))
            module.register_load_state_dict_pre_hook(self._take_weights)
        gradients = (
            pair for shard in runtime.reducer.shards.values() for pair in zip(shard.entries, shard.views, strict=True)
        )
        for entry, shard in (*((entry, entry.parameter) for entry in runtime.entries), *gradients):
            shard.full_tensor = partial(self._gather, entry, shard)  # type: ignore[attr-defined]

    def _gather(self, entry: Entry, shard: Tensor) -> Tensor:
        whole = shard.new_zeros(entry.shape)
        entry.own_part(whole).copy_(shard.detach())
        self._runtime.ranks.shards.max(whole.view(-1).view(torch.uint8))
        return whole

    def _give(self, entry: Entry, shard: Tensor) -> DTensor:
        if not entry.shape:
            raise BroadloomError(
                f"{entry.name} is a scalar, which FSDP2's state dicts can't hold. Give it the shape (1,)."
            )
        placements = [Replicate()] * (self._mesh.ndim - 1) + [Shard(0)]
        copy = distribute_tensor(self._gather(entry, shard), self._mesh, placements, src_data_rank=None)
        self._copies[id(copy)] = entry, copy, _version(copy)
        return copy

    def _take(self, entry: Entry, value: Any) -> Any:
        self._copies.pop(id(value), None)
        value = value.full_tensor() if isinstance(value, DTensor) else value
        whole = isinstance(value, Tensor) and value.shape == entry.shape != entry.shard_shape
        return entry.own_part(value.detach()).clone() if whole else value

    @torch.compiler.disable
    def _check_copies(self, module: nn.Module, args: Any) -> None:
        copies, self._copies = self._copies, {}
        for entry, copy, version in copies.values():
            if _version(copy) != version:
                raise BroadloomError(
                    f"{entry.name} was changed in a state dict, which holds only a copy of it. "
                    "Pass the dict to load_state_dict afterwards."
                )

    def _own(self, module: nn.Module, state: dict[str, Any], prefix: str) -> list[tuple[str, Entry]]:
        named = module.named_parameters(recurse=False, remove_duplicate=False)
        return [(prefix + n, self._entries[id(p)]) for n, p in named if id(p) in self._entries and prefix + n in state]

    def _give_weights(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for key, entry in self._own(module, state, prefix):
            if state[key] is not entry.parameter:  # which `keep_vars` asks for
                state[key] = self._give(entry, entry.parameter)

    def _take_weights(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: object) -> None:
        metadata["assign_to_params_buffers"] = False  # FSDP2's scripts assign only to get off the meta device
        for key, entry in self._own(module, state, prefix):
            state[key] = self._take(entry, state[key])

    def _adapt_optimizer(self, optimizer: Optimizer) -> None:
        """Before its first step. What state it has by then was made, or loaded, for the whole weights."""
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            optimizer.register_state_dict_post_hook(partial(self._convert, self._give))
            optimizer.register_load_state_dict_pre_hook(partial(self._convert, self._take))
            for parameter, state in optimizer.state.items():
                state.update(self._each(self._take, parameter, state))

    def _convert(self, convert: Any, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        by_key = dict(
            zip((key for group in saved["param_groups"] for key in group["params"]), parameters, strict=False)
        )
        states = {key: self._each(convert, by_key.get(key), state) for key, state in saved["state"].items()}
        return saved | {"state": states}

    def _each(self, convert: Any, parameter: Tensor | None, state: dict[str, Any]) -> dict[str, Any]:
        entry = self._entries.get(id(parameter))
        if entry is None:
            return state
        per_element = (name for name, value in state.items() if isinstance(value, Tensor) and value.ndim)
        return state | {name: convert(entry, state[name]) for name in per_element}


def _version(tensor: DTensor) -> int:
    return 0 if tensor.is_inference() else tensor._version + tensor._local_tensor._version
