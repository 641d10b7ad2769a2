"""Move a model's values into its shards. A model on the meta device is made real one unit at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from broadloom.dropin.ranks import Ranks
from broadloom.dropin.units import Unit, outside_blocks, own_parameters
from broadloom.errors import BroadloomError

Initialiser = Callable[[nn.Module], object]


@torch.no_grad()
def fill_shards(model: nn.Module, units: list[Unit], ranks: Ranks, init: Initialiser | None, values: bool) -> None:
    """Every rank starts from rank 0's values, as under DDP. Without `values`, only the buffers get any."""
    init = init or _own_initialiser(model)
    outer = [unit for unit in units if unit.block is None]
    moved = {module for unit in outer for module in unit.modules}
    rounds = [(outer, list(dict.fromkeys([*outside_blocks(model, units), *(m for u in outer for m in u.modules)])))]
    rounds += [
        ([unit], [m for m in unit.block.modules() if m not in moved]) for unit in units if unit.block is not None
    ]
    children_first = {module: position for position, module in enumerate(_children_first(model))}
    buffers: dict[Tensor, Tensor] = {}
    for members, modules in rounds:
        made = _initialise(sorted(modules, key=children_first.__getitem__), init, ranks.device, values)
        for flat in (flat for unit in members for flat in unit.flats):
            for entry in flat.entries:
                whole = _agreed(made.get(entry.parameter, entry.parameter), ranks) if values else None
                if whole is not None and entry.parameter.is_meta:
                    require_set(entry.name, whole)
                flat.adopt(entry, whole)
        for module in modules:
            for name, buffer in _own_buffers(module).items():
                if buffer not in buffers:
                    buffers[buffer] = _agreed(made.get(buffer, buffer), ranks)
                module._buffers[name] = buffers[buffer]


def require_set(name: str, tensor: Tensor) -> None:
    if tensor.isnan().any():
        raise BroadloomError(
            f"{name} is on the meta device, and nothing gave it a value. Give its module a reset_parameters method, "
            "or pass init= or weights= to shard()."
        )


def _agreed(tensor: Tensor, ranks: Ranks) -> Tensor:
    return ranks.broadcast(tensor.detach().to(ranks.device).contiguous())


def _initialise(
    modules: list[nn.Module], init: Initialiser, device: torch.device, values: bool
) -> dict[Tensor, Tensor]:
    """Run `init` on stand-ins for the modules' tensors, and return those of the ones on the meta device."""
    places = [(module._buffers, *item) for module in modules for item in _own_buffers(module).items()]
    weights = [(module._parameters, *item) for module in modules for item in own_parameters(module).items()]
    if not any(tensor.is_meta for _, _, tensor in (*places, *(weights if values else ()))):
        return {}
    stand_ins: dict[Tensor, Tensor] = {tensor: _unset(tensor, device) for _, _, tensor in places}
    stand_ins |= {t: nn.Parameter(_unset(t, device if values else "meta"), t.requires_grad) for _, _, t in weights}
    tables: list[tuple[dict, str, Tensor]] = [*places, *weights]
    try:
        for table, name, tensor in tables:
            table[name] = stand_ins[tensor]
        for module in modules:
            init(module)
        return {tensor: table[name] for table, name, tensor in tables if tensor.is_meta}
    finally:
        for table, name, tensor in tables:
            table[name] = tensor


def _unset(like: Tensor, device: torch.device | str) -> Tensor:
    return torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device)


def _own_initialiser(model: nn.Module) -> Initialiser:
    """A module's own reset, then the `_init_weights` of the innermost model around it, as transformers has."""
    schemes = {
        module: scheme
        for parent in model.modules()
        if callable(scheme := getattr(parent, "_init_weights", None))
        for module in parent.modules()
    }

    def init(module: nn.Module) -> None:
        if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()
        if module in schemes:
            schemes[module](module)

    return init


def _own_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module
