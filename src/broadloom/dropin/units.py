"""Divide a model into units, whose weights are gathered together and whose gradients are reduced together.

A block is a unit that is needed only while its module runs. The other parameters stay for a whole pass, in at most two
outer units: one that is gathered before the blocks, and one, such as a head, that is gathered behind them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from broadloom.dropin.buffers import Entry, FlatBuffer
from broadloom.errors import BroadloomError
from broadloom.plan.layout.placement import spread

BlockChoice = Iterable[nn.Module | type[nn.Module]]


@dataclass(eq=False)
class Unit:
    modules: list[nn.Module]  # those whose own parameters are in this unit
    block: nn.Module | None = None
    flats: list[FlatBuffer] = field(default_factory=list)
    linears: list[nn.Module] = field(default_factory=list)  # those that write their gradients straight into the slot

    @property
    def entries(self) -> list[Entry]:
        return [entry for flat in self.flats for entry in flat.entries]

    @property
    def trained(self) -> list[FlatBuffer]:
        return [flat for flat in self.flats if flat.trained]


def find_units(model: nn.Module, chosen: BlockChoice | None) -> list[Unit]:
    """The units in the order in which they are expected to run. The first is an outer one, and may be empty."""
    blocks = _listed_blocks(model) if chosen is None else _chosen_blocks(model, list(chosen))
    first, last = Unit([]), Unit([])
    units = {block: Unit([], block) for block in blocks}
    homes: dict[nn.Module, Unit] = {}
    unmet = set(units)
    for module, block in _walk(model, units):
        unmet.discard(module)
        home = units[block] if block is not None else first if unmet else last
        if own_parameters(module):
            homes[module] = home if homes.get(module, home) is home and not keeps_own_dtype(module) else first
    _move_shared(homes, first)
    if not units or not any(_has_matrix(module, recurse=False) for module, home in homes.items() if home is last):
        homes = {module: first if home is last else home for module, home in homes.items()}
    for module, home in homes.items():
        home.modules.append(module)
    return [first, *(unit for unit in (*units.values(), last) if unit.modules)]


def kept_blocks(units: list[Unit], chosen: int | Iterable[nn.Module], slots: int) -> list[Unit]:
    """The blocks that get a slot of their own. The last ones need none, since they are still in the shared `slots`."""
    blocks = {unit.block: unit for unit in units if unit.block is not None}
    if isinstance(chosen, int) and chosen >= 0 and chosen is not True:
        return spread(list(blocks.values())[:-slots], chosen)
    modules = list(chosen) if isinstance(chosen, Iterable) else [chosen]
    first = {parameter for module in units[0].modules for parameter in own_parameters(module).values()}
    for module in modules:  # the first unit stays gathered anyway
        if not isinstance(module, nn.Module) or not (module in blocks or first.issuperset(module.parameters())):
            raise BroadloomError(
                "keep_gathered must be a number of blocks, or a list of modules that are blocks. zero=2 keeps them all."
            )
    return [unit for block, unit in blocks.items() if block in modules]


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module._parameters.items() if parameter is not None}


def keeps_own_dtype(module: nn.Module) -> bool:
    """Batch norm's weights must have the dtype of its running statistics, and buffers are never cast."""
    return isinstance(module, _NormBase) and module.track_running_stats


def outside_blocks(model: nn.Module, units: list[Unit]) -> list[nn.Module]:
    blocks = {unit.block: unit for unit in units if unit.block is not None}
    return list(dict.fromkeys(module for module, block in _walk(model, blocks) if block is None))


def _walk(
    module: nn.Module, blocks: dict[nn.Module, Unit], block: nn.Module | None = None
) -> Iterator[tuple[nn.Module, nn.Module | None]]:
    """Every module, once for each path to it, with the outermost block on that path."""
    if block is None and module in blocks:
        block = module
    yield module, block
    for child in module.children():
        yield from _walk(child, blocks, block)


def _listed_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that a transformers model names, else the members of the outermost lists that hold a matrix."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            listed = isinstance(parent, nn.ModuleList | nn.Sequential) and _has_matrix(child)
            stack = isinstance(child, nn.ModuleList | nn.ModuleDict) or _stacks_named(child, names)
            if listed and not stack:
                yield child
            else:
                yield from search(child)

    return list(dict.fromkeys(search(model)))


def _stacks_named(module: nn.Module, names: set[str]) -> bool:
    return type(module).__name__ not in names and any(type(inner).__name__ in names for inner in module.modules())


def _chosen_blocks(model: nn.Module, chosen: list[nn.Module | type[nn.Module]]) -> list[nn.Module]:
    def matches(module: nn.Module, choice: nn.Module | type[nn.Module]) -> bool:
        return isinstance(module, choice) if isinstance(choice, type) else module is choice

    inner = list(model.modules())[1:]
    for choice in chosen:
        if not any(matches(module, choice) for module in inner):
            raise BroadloomError(
                f"blocks= names {getattr(choice, '__name__', repr(choice))}, which is nowhere inside the model. "
                "Give a list of its modules, or of their classes."
            )
    return [module for module in inner if any(matches(module, choice) for choice in chosen)]


def _has_matrix(module: nn.Module, recurse: bool = True) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse))


def _move_shared(homes: dict[nn.Module, Unit], first: Unit) -> None:
    """Move modules that share a parameter across units into the first unit, until there are none."""
    while True:
        holders: dict[nn.Parameter, set[nn.Module]] = {}
        for module in homes:
            for parameter in own_parameters(module).values():
                holders.setdefault(parameter, set()).add(module)
        split = [modules for modules in holders.values() if len({homes[module] for module in modules}) > 1]
        if not split:
            return
        homes.update({module: first for modules in split for module in modules})
