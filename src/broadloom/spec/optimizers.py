"""What an optimizer keeps and costs. The planner and the checkpoints read this, and never its name."""

from dataclasses import dataclass

from broadloom.spec.cost import Load


@dataclass(frozen=True)
class OptimizerSpec:
    state: tuple[str, ...]  # what it keeps for each weight beside its master, in fp32, named as in a checkpoint

    def state_bytes(self, element: int) -> int:
        """For a weight whose shadow has `element` bytes. In fp32 the shadow is its own master."""
        return 4 * len(self.state) + (4 if element < 4 else 0)

    def crossing_bytes(self, element: int) -> int:
        """For a weight whose state is offloaded: that state, and what the shadow lacks of the master."""
        return 4 * len(self.state) + 4 - element

    def load(self, weights: int, units: int, element: int) -> Load:
        """The norm reads the gradient. The update reads it again, rewrites the master and state, and casts."""
        moved = 4 + 4 + 8 * (1 + len(self.state)) + element
        return Load(streamed_bytes=weights * moved, launches=3 * units + 16)


ADAMW = OptimizerSpec(("exp_avg", "exp_avg_sq"))
