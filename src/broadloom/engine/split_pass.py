"""A micro-batch's way through a block in parts. Each part has its own graph, so other work can go between them."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from broadloom.model.batch import Hidden
from broadloom.model.layers.dispatch import Flight
from broadloom.model.split_block import SplitBlock
from broadloom.spec.cost import Part

Tensors = tuple[Tensor, ...]


class SplitPass:
    """It holds what one part leaves for the next, and lets go of each tensor as that part takes it."""

    def __init__(self, block: SplitBlock) -> None:
        self._block = block
        self._backwards: dict[Part, Callable[[Tensors], Tensors]] = {}
        self._flights: deque[Flight] = deque()  # a recomputation's tokens and the gradients can be under way at once
        self._held: dict[str, Tensors] = {}

    def start(self, hidden: Hidden, graph: bool) -> None:
        """The first part."""

        def routing(stream: Tensor) -> Tensors:
            return self._block.routing(hidden._replace(stream=stream))

        outputs = self._run(Part.ROUTING, routing, (hidden.stream,), graph)
        self._held |= {"stream": outputs[:1], "leaving": outputs[1:3], "shared": outputs[3:]}

    def forward(self, part: Part, graph: bool) -> None:
        if part is Part.SHARED:
            self._held["shared"] = self._run(part, self._block.shared, self._held.pop("shared"), graph)
        else:
            self._held["leaving"] = self._run(part, self._block.experts, self._arrived(), graph)

    def finish(self, graph: bool) -> Hidden:
        """The last part."""
        update = self._run(Part.SUM, self._block.sum, self._arrived() + self._held.pop("shared"), graph)
        return Hidden(*(each.detach() for each in self._held.pop("stream") + update))

    def start_backward(self, gradient: Tensor) -> None:
        gradients = self._backwards.pop(Part.SUM)((gradient,))
        self._held |= {"gradient": (gradient,), "leaving": gradients[:1], "shared gradient": gradients[1:]}

    def backward(self, part: Part) -> None:
        name = "shared" if part is Part.SHARED else "leaving"
        self._held.pop(name, None)  # a recomputed result
        if part is Part.SHARED:
            self._held["shared gradient"] = self._backwards.pop(part)(self._held.pop("shared gradient"))
        else:
            self._held["leaving"] = self._backwards.pop(part)(self._arrived())

    def finish_backward(self) -> Tensor:
        gradients = self._held.pop("gradient") + self._arrived() + self._held.pop("shared gradient")
        return self._backwards.pop(Part.ROUTING)(gradients)[0]

    def dispatch(self) -> None:
        self._flights.append(self._block.route.dispatch(self._leaving()))

    def combine(self) -> None:
        self._flights.append(self._block.route.combine(self._leaving()))

    def _leaving(self) -> Tensors:
        return tuple(each.detach() for each in self._held.pop("leaving"))

    def _arrived(self) -> Tensors:
        return self._flights.popleft().wait()

    def _run(self, part: Part, function: Callable[..., Tensors], inputs: Tensors, graph: bool) -> Tensors:
        if not graph:
            return function(*inputs)
        with torch.enable_grad():
            aliases = _Inputs.apply(inputs[0].new_empty(0, requires_grad=True), inputs)
            for alias, original in zip(aliases, inputs, strict=True):
                vars(alias).update(vars(original))  # the way to make it again
            outputs = function(*aliases)
            sources, results = ([get_gradient_edge(each) for each in side] for side in (aliases, outputs))
        self._backwards[part] = lambda gradients: torch.autograd.grad(results, sources, gradients)
        return outputs


class _Inputs(torch.autograd.Function):
    """Starts a graph that, unlike one with leaves, keeps only the inputs that its ops save."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inputs: Tensors) -> Tensors:
        return tuple(each.detach() for each in inputs)
