"""A block whose experts lie on several ranks, cut into the parts between which its tokens travel."""

from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch, Hidden
from broadloom.model.layers.dispatch import Route
from broadloom.model.layers.experts import Experts
from broadloom.model.transformer import Block
from broadloom.spec.cost import Part

Named = dict[str, Tensor]

TAKES = {
    Part.ROUTING: ("stream",),
    Part.SHARED: ("shared",),
    Part.EXPERTS: ("rows", "notes"),
    Part.SUM: ("rows", "shared"),
}
TRAVELLING = ("rows", "notes")


class SplitBlock:
    """For one micro-batch. Each `Part` is a method, which gives its results the names that later parts take."""

    route: Route

    def __init__(self, block: Block, batch: Batch) -> None:
        assert not (block.feed_forward.norm_after or block.scalar), "schedules take the last part to read no weight"
        self._mixer, self._branch, self._batch = block.mixer, block.feed_forward, batch
        self._experts: Experts = block.feed_forward.layer
        self._again = False

    def routing(self, hidden: Hidden) -> Named:
        experts, (stream, x) = self._experts, self._branch.enter(self._mixer(hidden, self._batch))
        chosen, weights = experts.choose(x, self._batch)
        self._again = hasattr(self, "route")
        if not self._again:  # a recomputation chooses the same experts
            self.route = Route(chosen, experts.splits.experts, experts.count)
        rows, notes = ops.pack(x, chosen, weights, self.route.destinations)
        return {"stream": stream, "rows": rows, "notes": notes} | ({"shared": x} if experts.shared else {})

    def shared(self, shared: Tensor) -> Named:
        return {"shared": self._experts.run_shared(shared, self._batch)}

    def experts(self, rows: Tensor, notes: Tensor) -> Named:
        chosen, weights = notes.chunk(2, dim=1)
        return {"rows": self._experts.run(rows, chosen.int(), weights, not self._again, self.route.counts.choices)}

    def sum(self, rows: Tensor, shared: Tensor | None = None) -> Named:
        routed = ops.unpack(rows, self.route.destinations)
        return {"update": self._branch.leave(routed if shared is None else routed + shared)}
