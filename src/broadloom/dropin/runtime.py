"""Follow a sharded model through its forward and backward passes, and have each unit's weights there in time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from broadloom.dropin.autograd import BackwardState, ShardedParameters, swap_parameters
from broadloom.dropin.calls import calls_on_the_stack, cast_floats, copy_out_of, nodes_of
from broadloom.dropin.changes import ChangeTracker, WriteBack, replaced
from broadloom.dropin.direct import offer_to_compiler
from broadloom.dropin.gathering import Gatherer
from broadloom.dropin.ranks import Ranks
from broadloom.dropin.reducing import Reducer
from broadloom.dropin.units import Unit, keeps_own_dtype, outside_blocks
from broadloom.errors import BroadloomError
from broadloom.model.sources.conversion import Conversion

logger = logging.getLogger(__name__)

ATTRIBUTE = "_broadloom_runtime"
DEFERRED = "_broadloom_shard_now"  # on a model that `fully_shard` has marked, until it is sharded


@dataclass(frozen=True)
class Settings:
    zero: int
    prefetch: int
    reduce_dtype: torch.dtype
    input_dtype: torch.dtype | None
    elementwise: tuple[type, ...]
    kept: list[Unit]


@dataclass
class _Call:
    """A module that is running. A block's call has the weights that were gathered for it."""

    module: nn.Module | None
    unit: Unit | None = None
    state: BackwardState | None = None
    weights: list[Tensor] | None = None


class Runtime:
    """A pass lasts from the outermost call of any of the model's modules until it returns. Recomputation is one too."""

    def __init__(
        self, model: nn.Module, units: list[Unit], ranks: Ranks, settings: Settings, conversion: Conversion
    ) -> None:
        self.model, self.units, self.ranks, self.settings = model, units, ranks, settings
        self.conversion = conversion  # made while the parameters had their whole shapes
        self.flats = [flat for unit in units for flat in unit.flats]
        self.entries = [entry for flat in self.flats for entry in flat.entries]
        self.gatherer = Gatherer(units, ranks, settings.zero == 3, settings.prefetch, settings.kept)
        slots = 2 if settings.prefetch else 1  # one is on the link while the other fills
        self.reducer = Reducer(units, ranks, slots if settings.zero > 1 else None, settings.reduce_dtype)
        self.changes = ChangeTracker(model, self.flats)
        self._tables = {
            module: ShardedParameters(module, unit, self._unshard_weight) for unit in units for module in unit.modules
        }
        self.adapt_optimizer: Callable[[torch.optim.Optimizer], None] | None = None  # under `fully_shard`
        self._hooked: dict[nn.Module, Unit | None] = {}
        self._calls: list[_Call] = []
        self._for_the_pass: dict[Unit, list[Tensor]] = {}
        self._nested: set[Unit] = set()  # blocks that another block has called, whose slot may be the caller's
        self._last: Unit = units[0]  # that the forward pass has begun
        self._last_block: Unit | None = None
        self._in_backward_of: _Call | None = None  # the block whose backward pass is running
        self._write_back: WriteBack | None = None  # inside `whole_weights`
        self._in_backward = self._syncing_off = self._warned = False
        self._install()

    @staticmethod
    def of(model: nn.Module) -> "Runtime":
        runtime = getattr(model, DEFERRED)() if hasattr(model, DEFERRED) else getattr(model, ATTRIBUTE, None)
        if not isinstance(runtime, Runtime):
            raise BroadloomError(f"This {type(model).__name__} isn't sharded. Pass the model that shard() returned.")
        return runtime

    def __reduce__(self) -> NoReturn:
        raise BroadloomError("A sharded model can't be copied or pickled. Copy it before shard(), or save its weights.")

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As with DDP, backward passes in here keep their gradients local, where each unit has a slot for them."""
        previous, self._syncing_off = self._syncing_off, True
        try:
            yield
        finally:
            self._syncing_off = previous

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """A pass of the user's own. The outermost one keeps what is written to its weights, unless it raises."""
        self.recover()
        depth, stale = len(self._calls), True
        try:
            if not depth:
                self._write_back = WriteBack(self.changes, self.ranks)
            self._push(None)
            yield
            if not depth and self._write_back is not None:
                self._check_not_replaced()
                stale = self._write_back.commit()
        finally:
            while len(self._calls) > depth:
                self._pop()
            if not depth:
                self._write_back = None
                self.gatherer.forget_writable()
                if stale:
                    self.gatherer.refresh()

    def unshard(self, unit: Unit) -> None:
        """Inside `whole_weights`, make the unit's `parameters()` whole too."""
        swap_parameters(self._tables, unit, self._unshard_for_the_pass(unit))

    def recover(self, entering: bool = False) -> None:
        """End a pass that Ctrl-C has cut short, since that skips even the hooks that exceptions don't."""
        outermost = self._calls[0].module if self._calls else None
        if outermost is not None and calls_on_the_stack(outermost) == int(entering and outermost is self.model):
            while self._calls:
                self._pop()

    def begin_backward(self) -> None:
        if not self._in_backward:
            self._in_backward = True
            self.reducer.begin()
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)

    def post_backward(self, state: BackwardState) -> None:
        """The gradients of a call are in their slot. The next gather goes ahead of their reduction."""
        # Reentrant checkpointing inside a block comes here from a nested run, while the block still needs its weights.
        if state.task == torch._C._current_graph_task_id():
            self._in_backward_of = None
            self.gatherer.fetch(self.gatherer.before.get(state.unit), self.gatherer.before)
        if not self._holding_back:
            self.reducer.reduce(state.unit)

    @property
    def _holding_back(self) -> bool:
        return self._syncing_off and self.settings.zero == 1

    def _install(self) -> None:
        homes = {module: unit for unit in self.units if unit.block is None for module in unit.modules}
        self._hooked = {unit.block: unit for unit in self.units if unit.block is not None}
        for module in outside_blocks(self.model, self.units):
            if next(module.parameters(), None) is not None:
                self._hooked[module] = homes.get(module)
        for module in self._hooked:
            module.register_forward_pre_hook(self.enter, prepend=True, with_kwargs=True)
            module.register_forward_hook(self._leave, always_call=True)
        for unit in self.units:
            swap_parameters(self._tables, unit, None)
        vars(self.model)[ATTRIBUTE] = self

    @torch.compiler.disable
    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if module not in self._hooked:
            return None
        unit = self._hooked[module]
        self._push(module)
        if unit is not None and unit.block is not None:
            self._begin_block(unit)
        elif unit is not None:
            self._unshard_for_the_pass(unit)
        dtype = self.settings.input_dtype
        if dtype is None or torch.is_autocast_enabled(self.ranks.device.type) or keeps_own_dtype(module):
            return None
        if module is self.model:
            return cast_floats(args, dtype), cast_floats(kwargs, dtype)
        # An fp32 buffer, such as a table of positions, widens the stream that it is added to.
        return ((cast_floats(args[0], dtype), *args[1:]), kwargs) if args and unit is not None else None

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        call = self._calls[-1]
        if call.state is not None:
            output = copy_out_of(self.gatherer.allocations[call.state.unit].slot.memory, output)
            for node in nodes_of(output, newer_than=call.state.first_node):
                node.register_prehook(partial(self._pre_backward, call))
        self._pop()
        # Recomputing other blocks may have taken the slot, and what checkpointing saves is not checked for changes.
        if call.state is not None and self._in_backward_of is not None and self._in_backward_of.unit is not None:
            self.gatherer.wait(self._in_backward_of.unit)
        return output

    def _push(self, module: nn.Module | None) -> None:
        if module is self.model and not _autograd_is_running():
            self.recover(entering=True)
        self._calls.append(_Call(module))
        if len(self._calls) == 2 and module is not None and self._write_back is not None:
            self._write_back.check_before_forward()
        if len(self._calls) > 1:
            return
        first = self.units[0]
        if _autograd_is_running():
            self.begin_backward()
        else:
            self._begin_forward(always=module in (self.model, None) and self.settings.zero == 3)
            self.gatherer.fetch(first, self.gatherer.after if module is self.model else {})
        self._unshard_for_the_pass(first)

    def _pop(self) -> None:
        if (unit := self._calls.pop().unit) is not None:
            swap_parameters(self._tables, unit, None)
            offer_to_compiler(unit, None)
        if not self._calls:
            self._end_pass()

    def _begin_forward(self, always: bool) -> None:
        if self._in_backward:  # the last one raised, or it would have finished
            self._in_backward, self._in_backward_of = False, None
            self._end_pass()
            self.reducer.abandon()
        if self.changes.since_last_time() or always:
            self.gatherer.refresh()
            self._last, self._last_block = self.units[0], None

    def _end_pass(self) -> None:
        for unit in self._for_the_pass:
            swap_parameters(self._tables, unit, None)
        self._for_the_pass.clear()

    def _begin_block(self, unit: Unit) -> None:
        call, running = self._calls[-1], [call.unit for call in self._calls if call.unit is not None]
        if unit in running:
            return
        if running or unit in self._nested:
            self._nested.add(unit)
            self._unshard_for_the_pass(unit)
            return
        self._learn_order(unit)
        if not _autograd_is_running():
            self.gatherer.fetch(unit, self.gatherer.after)
        call.unit, call.state = unit, BackwardState(self, unit, is_call=True)
        call.weights = call.state.track(self.gatherer.wait(unit))
        swap_parameters(self._tables, unit, call.weights)
        offer_to_compiler(unit, call.weights)

    def _learn_order(self, unit: Unit) -> None:
        if unit is self._last or unit is self.units[0] or _autograd_is_running():
            return
        self.gatherer.after[self._last], self._last = unit, unit
        if unit.block is not None:
            self.gatherer.before[unit], self._last_block = self._last_block, unit

    def _unshard_for_the_pass(self, unit: Unit) -> list[Tensor]:
        if unit not in self._for_the_pass:
            if unit.block is None:
                self._learn_order(unit)
                weights = self.gatherer.wait(unit)
                if self._write_back is not None:  # `.data = ...` must not move the slot's own views
                    weights = [weight.detach() for weight in weights]
            else:
                self._warn_of_outside_use(unit)
                weights = self.gatherer.gather_apart(unit)
            weights = self._for_the_pass[unit] = BackwardState(self, unit).track(weights)
            if unit.block is None:
                swap_parameters(self._tables, unit, weights)
            if self._write_back is not None:
                self._write_back.watch(unit, weights)
                if unit.block is not None:
                    self.gatherer.writable[unit] = weights
        return self._for_the_pass[unit]

    def _check_not_replaced(self) -> None:
        for unit, weights in self._for_the_pass.items():
            for module in unit.modules:
                table = self._tables[module]
                for name, position in table.positions.items() if module._parameters is not table else ():
                    if module._parameters.get(name) is not weights[position]:
                        raise replaced(unit.entries[position])

    @torch.compiler.disable
    def _unshard_weight(self, unit: Unit, position: int) -> Tensor | None:
        if not self._calls:
            if not _autograd_is_running():
                return None
            self.begin_backward()
        if self._in_backward_of is not None and self._in_backward_of.unit is unit:  # checkpointing inside a block
            assert self._in_backward_of.weights is not None
            return self._in_backward_of.weights[position]
        return self._unshard_for_the_pass(unit)[position]

    def _warn_of_outside_use(self, unit: Unit) -> None:
        if self._write_back is not None:
            return
        if not self._warned and self.ranks.everyone.rank == 0:
            logger.warning(
                f"The block that holds {unit.entries[0].name} is used outside its own forward, which costs "
                "an extra gather into new memory. To avoid that, leave it out of shard(blocks=...)."
            )
        self._warned = True

    def _pre_backward(self, call: _Call, gradients: object) -> None:
        assert call.unit is not None and call.state is not None
        self.begin_backward()
        call.state.task, self._in_backward_of = torch._C._current_graph_task_id(), call
        self.gatherer.fetch(call.unit, self.gatherer.before)
        self.gatherer.wait(call.unit)

    def _finish_backward(self) -> None:
        self._in_backward, self._in_backward_of = False, None
        if not self._calls:
            self._end_pass()
        self.gatherer.stream.join()
        if not self._holding_back:
            with torch.no_grad():
                self.reducer.finish()
        self.changes.note_backward(last_of_step=not self._syncing_off)


def _autograd_is_running() -> bool:
    return torch._C._current_graph_task_id() != -1
