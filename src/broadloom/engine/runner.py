"""Executes one pipeline rank's list of actions. Of the model it knows only units, each with a small autograd graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from broadloom.engine.host_inputs import HostInputs
from broadloom.engine.sharding import Sharding
from broadloom.engine.side_products import SideProducts
from broadloom.engine.split_pass import SplitPass
from broadloom.engine.state import State
from broadloom.engine.transfers import Transfer, Transfers
from broadloom.model.batch import Batch, Hidden
from broadloom.model.split_block import SplitBlock
from broadloom.model.transformer import Block
from broadloom.ops import recomputing_activations
from broadloom.plan.schedule.actions import Action, Kind, Schedule
from broadloom.plan.schedule.slots import reads_weights
from broadloom.spec.cost import Part
from broadloom.spec.units import Unit

Module = Callable[[Hidden, Batch], Hidden]
"""A unit's forward pass. The first is given an empty stream to hang its graph from, and the last gives the features."""

Backward = Callable[[Tensor], Tensor]
"""The gradient of a unit's output to that of its input. A stream and its pending update have the same gradient."""

Score = Callable[[int, Tensor], Tensor | None]
"""Given a micro-batch's number and final features, records its loss. In training, returns the features' gradient."""

Key = tuple[int, int]  # a unit and a micro-batch


class Runner:
    def __init__(
        self,
        units: tuple[Unit, ...],
        modules: Mapping[int, Module],
        state: State,
        sharding: Sharding,
        width: int,
        recompute_activations: bool,
        host_inputs: HostInputs | None = None,
    ) -> None:
        self._units, self._modules, self._state, self._width = units, modules, state, width
        self.sharding, self._transfers = sharding, Transfers(state.world.pipeline)
        self.side_products = SideProducts(state)
        self._host_inputs = host_inputs
        self._saving = recomputing_activations() if recompute_activations else nullcontext()
        self._nothing = next(iter(state.units.values())).shadow.new_empty(0)
        self._inputs: dict[Key, Hidden | Transfer] = {}
        self._input_gradients: dict[Key, Tensor | Transfer] = {}
        self._backwards: dict[Key, Backward] = {}
        self._deferred: dict[tuple[Key, Part | None], list[Callable[[], None]]] = {}
        self._passes: dict[Key, SplitPass] = {}
        self._kept: dict[Key, Callable[[], Hidden]] = {}  # the inputs of split blocks that are recomputed

    def run(self, schedule: Schedule, batches: Sequence[Batch], score: Score) -> None:
        actions = schedule.actions[self._state.world.pipeline.rank]
        self.sharding.begin(actions)
        # Graphs are small and on one device, so handing each to autograd's worker thread would only add latency.
        with torch.no_grad(), torch.autograd.set_multithreading_enabled(False), self._saving:
            for action in actions:
                self._act(action, schedule, batches[action.micro_batch], score)
        self._transfers.end()
        self.sharding.end()

    def _act(self, action: Action, schedule: Schedule, batch: Batch, score: Score) -> None:
        key = action.unit, action.micro_batch
        if reads_weights(action, self._units):
            self.sharding.wait_for_weights(self._units[action.unit].owner)
        self._state.backlog.products = self._deferred.setdefault((key, action.part), []) if action.deferred else None
        match action.kind:
            case Kind.GATHER:
                self.sharding.gather(action.unit)
            case Kind.CLAIM:
                self.sharding.claim(action.unit)
            case Kind.REDUCE:
                self.sharding.reduce(action.unit)
            case Kind.FORWARD if action.part:
                self._forward_part(key, action.part, schedule, batch)
            case Kind.RECOMPUTE if action.part is Part.ROUTING:
                self._passes[key].start(self._kept.pop(key)(), graph=True)
            case Kind.RECOMPUTE if action.part:
                self._passes[key].forward(action.part, graph=True)
            case Kind.BACKWARD if action.part:
                self._backward_part(key, action.part, schedule)
            case Kind.DISPATCH | Kind.COMBINE | Kind.DISPATCH_GRADIENT | Kind.COMBINE_GRADIENT:
                self._passes[key].all_to_all(action.kind)
            case Kind.FORWARD:
                self._forward(key, schedule, batch, score)
            case Kind.BACKWARD:
                self._backward(key, schedule)
            case Kind.WEIGHT_GRADIENT:
                for product in self._deferred.pop((key, action.part)):
                    product()
            case Kind.SEND_ACTIVATION:
                self._transfers.send(self._take_input(key).settled().stream.to(self._nothing.dtype), action.peer)
            case Kind.SEND_GRADIENT:
                self._transfers.send(self._take_gradient(key).to(self._nothing.dtype), action.peer)
            case Kind.RECEIVE_ACTIVATION:
                self._inputs[key] = self._transfers.receive(self._buffer(batch), action.peer)
            case Kind.RECEIVE_GRADIENT:
                self._input_gradients[key] = self._transfers.receive(self._buffer(batch), action.peer)

    def _forward(self, key: Key, schedule: Schedule, batch: Batch, score: Score) -> None:
        (unit, micro_batch), placement = key, schedule.placement
        forward = self._keeping_input if unit in placement.recomputed else _keeping_activations
        if schedule.training and unit >= placement.first_trained:
            output, self._backwards[key] = forward(self._modules[unit], self._take_input(key), batch)
        else:
            output = self._modules[unit](self._take_input(key), batch)
        if unit + 1 < len(self._units):
            self._inputs[unit + 1, micro_batch] = output
        elif (gradient := score(micro_batch, output.stream)) is not None:
            self._pass_back(key, self._backwards.pop(key)(gradient), schedule)

    def _backward(self, key: Key, schedule: Schedule) -> None:
        gradient = self._take_gradient((key[0] + 1, key[1]))
        with self.side_products.during(gradient):
            self._pass_back(key, self._backwards.pop(key)(gradient), schedule)

    def _forward_part(self, key: Key, part: Part, schedule: Schedule, batch: Batch) -> None:
        unit, micro_batch = key
        returns = schedule.training and unit >= schedule.placement.first_trained
        again = returns and unit in schedule.placement.recomputed and part is not Part.SUM  # that keeps no activation
        if part is Part.ROUTING:
            self._passes[key] = SplitPass(SplitBlock(cast(Block, self._modules[unit]), batch))
        own = self._passes[key] if returns or part is not Part.SUM else self._passes.pop(key)
        if part is not Part.ROUTING:
            own.forward(part, graph=returns and not again)
        elif again:
            with self._keeping(kept := self._take_input(key).settled()) as self._kept[key]:
                own.start(kept, graph=False)
        else:
            own.start(self._take_input(key), graph=returns)
        if part is Part.SUM:
            self._inputs[unit + 1, micro_batch] = own.output()

    def _backward_part(self, key: Key, part: Part, schedule: Schedule) -> None:
        if part is Part.SUM:
            self._passes[key].start_backward(self._take_gradient((key[0] + 1, key[1])))
        self._passes[key].backward(part)
        if part is Part.ROUTING:
            self._pass_back(key, self._passes.pop(key).input_gradient(), schedule)

    def _pass_back(self, key: Key, gradient: Tensor, schedule: Schedule) -> None:
        if key[0] > schedule.placement.first_trained:
            self._input_gradients[key] = gradient

    def _keeping_input(self, module: Module, hidden: Hidden, batch: Batch) -> tuple[Hidden, Backward]:
        again = partial(module, read=False) if isinstance(module, Block) else module
        with self._keeping(kept := hidden.settled()) as fetch:
            return module(kept, batch), lambda gradient: _keeping_activations(again, fetch(), batch)[1](gradient)

    @contextmanager
    def _keeping(self, hidden: Hidden) -> Iterator[Callable[[], Hidden]]:
        """Around the work that reads a unit's input. Gives the way to get it back for a recomputation."""
        if self._host_inputs is None:
            yield lambda: hidden
            return
        carried = hidden.carried
        with self._host_inputs.sending(hidden.stream) as fetch:
            yield lambda: Hidden(fetch(), carried=carried)

    def _take_input(self, key: Key) -> Hidden:
        hidden = self._inputs.pop(key) if key[0] else Hidden(self._nothing)
        return Hidden(hidden.wait()) if isinstance(hidden, Transfer) else hidden

    def _take_gradient(self, key: Key) -> Tensor:
        gradient = self._input_gradients.pop(key)
        return gradient.wait() if isinstance(gradient, Transfer) else gradient

    def _buffer(self, batch: Batch) -> Tensor:
        return self._nothing.new_empty(len(batch.tokens) // self._state.world.tensor.size, self._width)


def _keeping_activations(module: Module, hidden: Hidden, batch: Batch) -> tuple[Hidden, Backward]:
    leaf = hidden.stream.detach().requires_grad_()
    with torch.enable_grad():
        output = module(hidden._replace(stream=leaf), batch)
    stream, update = output.stream, output.update
    # Edges, unlike the tensors themselves, let the update be freed as soon as the next unit has added it.
    edges = [get_gradient_edge(each) for each in (stream, update) if each is not None]

    def backward(gradient: Tensor) -> Tensor:
        return torch.autograd.grad(edges, leaf, [gradient] * len(edges), materialize_grads=True)[0]

    return output._replace(stream=stream.detach(), update=None if update is None else update.detach()), backward
