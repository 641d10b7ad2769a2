"""A block whose experts lie on several ranks, cut into the parts between which its tokens travel."""

from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch, Hidden
from broadloom.model.layers.dispatch import Route
from broadloom.model.layers.experts import Experts
from broadloom.model.transformer import Block


class SplitBlock:
    """For one micro-batch. Each method is a `Part`, and gives a tuple of activations."""

    route: Route

    def __init__(self, block: Block, batch: Batch) -> None:
        assert not (block.feed_forward.norm_after or block.scalar), "schedules take the last part to read no weight"
        self._mixer, self._branch, self._batch = block.mixer, block.feed_forward, batch
        self._experts: Experts = block.feed_forward.layer

    def routing(self, hidden: Hidden) -> tuple[Tensor, ...]:
        """The stream, the rows and notes to dispatch, and the shared expert's input if there is one."""
        experts, (stream, x) = self._experts, self._branch.enter(self._mixer(hidden, self._batch))
        chosen, weights = experts.choose(x, self._batch)
        if not hasattr(self, "route"):  # a recomputation chooses the same experts
            self.route = Route(chosen, experts.splits.experts, experts.count)
        return stream, *ops.pack(x, chosen, weights, self.route.destinations), *([x] if experts.shared else [])

    def shared(self, x: Tensor) -> tuple[Tensor, ...]:
        return (self._experts.run_shared(x, self._batch),)

    def experts(self, rows: Tensor, notes: Tensor) -> tuple[Tensor, ...]:
        top_k = notes.shape[1] // 2
        return (self._experts.run(rows, notes[:, :top_k].int(), notes[:, top_k:], self.route.counts.choices),)

    def sum(self, rows: Tensor, shared: Tensor | None = None) -> tuple[Tensor, ...]:
        """The block's update."""
        routed = ops.unpack(rows, self.route.destinations)
        return (self._branch.leave(routed if shared is None else routed + shared),)
