"""Executes one pipeline rank's list of actions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from broadloom.engine.passes import Backward, forward_keeping_activations, forward_keeping_input, head_gradient
from broadloom.engine.sharding import Sharding
from broadloom.engine.side_products import SideProducts
from broadloom.engine.state import State
from broadloom.engine.transfers import Transfer, Transfers
from broadloom.model.batch import Batch
from broadloom.model.transformer import Block, Embedding, Head, Residual
from broadloom.ops import recomputing_activations
from broadloom.plan.schedule.actions import Action, Kind, Schedule
from broadloom.spec.parameters import Unit

Score = Callable[[int, Tensor], Tensor | None]
"""Given a micro-batch's number and final features, records its loss. In training, returns the features' gradient."""

Key = tuple[int, int]  # a unit and a micro-batch


class Runner:
    def __init__(
        self,
        units: tuple[Unit, ...],
        modules: Mapping[int, Embedding | Block | Head],
        state: State,
        sharding: Sharding,
        width: int,
        recompute_activations: bool,
    ) -> None:
        self._units, self._modules, self._state, self._width = units, modules, state, width
        self.sharding, self._transfers = sharding, Transfers(state.world.pipeline)
        self._side_products = SideProducts(state)
        self._saving = recomputing_activations() if recompute_activations else nullcontext()
        self._inputs: dict[Key, Residual | Transfer] = {}
        self._input_gradients: dict[Key, Tensor | Transfer] = {}
        self._backwards: dict[Key, Backward] = {}
        self._deferred: dict[Key, list[Callable[[], None]]] = {}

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
        match action.kind:
            case Kind.GATHER:
                self.sharding.gather(action.unit)
            case Kind.CLAIM:
                self.sharding.claim(action.unit)
            case Kind.REDUCE:
                self.sharding.reduce(action.unit)
            case Kind.FORWARD:
                self._forward(key, schedule, batch, score)
            case Kind.BACKWARD:
                self._backward(key, schedule, batch, action.deferred)
            case Kind.WEIGHT_GRADIENT:
                for product in self._deferred.pop(key):
                    product()
            case Kind.SEND_ACTIVATION:
                self._transfers.send(self._take_input(key).settled(), action.peer)
            case Kind.SEND_GRADIENT:
                self._transfers.send(self._take_gradient(key), action.peer)
            case Kind.RECEIVE_ACTIVATION:
                self._inputs[key] = self._transfers.receive(self._buffer(batch), action.peer)
            case Kind.RECEIVE_GRADIENT:
                self._input_gradients[key] = self._transfers.receive(self._buffer(batch), action.peer)

    def _forward(self, key: Key, schedule: Schedule, batch: Batch, score: Score) -> None:
        unit, micro_batch = key
        module, placement = self._modules[unit], schedule.placement
        self.sharding.wait_for_weights(self._units[unit].owner)
        if isinstance(module, Embedding):
            self._inputs[unit + 1, micro_batch] = module(batch)
        elif isinstance(module, Head) and schedule.training:
            gradient = head_gradient(module, self._take_input(key), lambda features: score(micro_batch, features))
            self._pass_back(key, gradient, schedule)
        elif isinstance(module, Head):
            score(micro_batch, module(self._take_input(key)))
        elif schedule.training and unit >= placement.first_trained:
            forward = forward_keeping_input if unit in placement.recomputed else forward_keeping_activations
            self._inputs[unit + 1, micro_batch], self._backwards[key] = forward(module, self._take_input(key), batch)
        else:
            self._inputs[unit + 1, micro_batch] = module(self._take_input(key), batch)

    def _backward(self, key: Key, schedule: Schedule, batch: Batch, deferred: bool) -> None:
        unit, micro_batch = key
        module, gradient = self._modules[unit], self._take_gradient((unit + 1, micro_batch))
        if deferred:
            self._state.backlog.products = self._deferred[key] = []
        if isinstance(module, Embedding):
            module.backward(gradient, batch)
        else:
            self.sharding.wait_for_weights(unit)
            with self._side_products.during(gradient):
                self._pass_back(key, self._backwards.pop(key)(gradient), schedule)
        self._state.backlog.products = None

    def _pass_back(self, key: Key, gradient: Tensor, schedule: Schedule) -> None:
        if key[0] > schedule.placement.first_trained:
            self._input_gradients[key] = gradient

    def _take_input(self, key: Key) -> Residual:
        hidden = self._inputs.pop(key)
        return Residual(hidden.wait()) if isinstance(hidden, Transfer) else hidden

    def _take_gradient(self, key: Key) -> Tensor:
        gradient = self._input_gradients.pop(key)
        return gradient.wait() if isinstance(gradient, Transfer) else gradient

    def _buffer(self, batch: Batch) -> Tensor:
        like = next(iter(self._state.units.values())).shadow
        return like.new_empty(len(batch.tokens) // self._state.world.tensor.size, self._width)
