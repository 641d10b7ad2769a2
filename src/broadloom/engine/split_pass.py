"""A micro-batch's way through a block in parts. Each part has its own graph, so other work can go between them."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from broadloom.model.batch import Hidden
from broadloom.model.split_block import TAKES, TRAVELLING, Named, SplitBlock
from broadloom.plan.schedule.actions import Kind
from broadloom.spec.cost import Part


class SplitPass:
    def __init__(self, block: SplitBlock) -> None:
        self._block, self._values, self._gradients = block, _Handover(), _Handover()
        self._backwards: dict[Part, Callable[[], None]] = {}

    def start(self, hidden: Hidden, graph: bool) -> None:
        """The first part. A pending update has its stream's gradient, so it needs no place in the graph."""
        self._values.tensors["stream"] = hidden.stream
        self._run(Part.ROUTING, lambda stream: self._block.routing(hidden._replace(stream=stream)), graph)

    def forward(self, part: Part, graph: bool) -> None:
        self._run(part, getattr(self._block, part.name.lower()), graph)

    def output(self) -> Hidden:
        return Hidden(*(each.detach() for each in self._values.take(("stream", "update")).values()))

    def start_backward(self, gradient: Tensor) -> None:
        self._gradients.tensors |= {"stream": gradient, "update": gradient}

    def backward(self, part: Part) -> None:
        self._backwards.pop(part)()

    def input_gradient(self) -> Tensor:
        return self._gradients.tensors.pop("stream")

    def all_to_all(self, kind: Kind) -> None:
        handover = self._values if kind in (Kind.DISPATCH, Kind.COMBINE) else self._gradients
        route = self._block.route
        start = route.dispatch if kind in (Kind.DISPATCH, Kind.DISPATCH_GRADIENT) else route.combine
        for name, tensor in handover.take(TRAVELLING).items():
            handover.tensors[name], handover.arrivals[name] = start(tensor.detach())

    def _run(self, part: Part, function: Callable[..., Named], graph: bool) -> None:
        inputs = self._values.take(TAKES[part])
        if not graph:
            self._values.tensors |= function(**inputs)
            return
        with torch.enable_grad():
            inputs = _new_graph(inputs)
            outputs = function(**inputs)
            sources, results = ({name: get_gradient_edge(x) for name, x in side.items()} for side in (inputs, outputs))
        self._values.tensors |= outputs
        values, gradients = self._values, self._gradients

        def backward() -> None:
            values.take(results)  # nothing reads what a recomputation has left
            found = torch.autograd.grad([*results.values()], [*sources.values()], [*gradients.take(results).values()])
            gradients.tensors.update(zip(sources, found, strict=True))

        self._backwards[part] = backward


class _Handover:
    """What the parts leave for each other, by name. It lets go of each tensor as that is taken."""

    def __init__(self) -> None:
        self.tensors: Named = {}
        self.arrivals: dict[str, dist.Work] = {}  # of those that are on their way from other ranks

    def take(self, names: Collection[str]) -> Named:
        """Those that are there. On a GPU only the current stream waits for them."""
        for name in names:
            if name in self.arrivals:
                self.arrivals.pop(name).wait()
        return {name: self.tensors.pop(name) for name in names if name in self.tensors}


def _new_graph(inputs: Named) -> Named:
    """The same tensors at the start of a graph that, unlike one with leaves, keeps only those that its ops save."""
    originals = tuple(inputs.values())
    aliases = _Inputs.apply(originals[0].new_empty(0, requires_grad=True), originals)
    for alias, original in zip(aliases, originals, strict=True):
        vars(alias).update(vars(original))  # the way to make it again
    return dict(zip(inputs, aliases, strict=True))


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(each.detach() for each in inputs)
