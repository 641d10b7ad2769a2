"""What a step waits for while the update of the step before is still running on its own stream."""

from collections.abc import Callable

from torch import Tensor

from broadloom.comm.streams import Event, SideStream


class PendingUpdate:
    """The optimizer leaves its events here by owner, and the next pass takes them."""

    def __init__(self, stream: SideStream) -> None:
        self._stream = stream
        self.weights_ready: dict[int, Event] = {}
        self.gradient_free: dict[int, Event] = {}  # only where the shard holds something else meanwhile
        # Memory of the compute stream that the update uses. Freed any sooner, it would be given to activations.
        self.borrowed: dict[int, list[Tensor]] = {}
        self.before_gradient: Callable[[], None] = lambda: None
        self.after_last_gradient: Callable[[int], None] = lambda owner: None

    def wait_for_weights(self, owner: int, computing: bool = True) -> None:
        """Make the current stream wait. Once the compute stream has, the others follow from it."""
        if owner in self.weights_ready:
            self._stream.wait(self.weights_ready[owner])
            if computing:
                del self.weights_ready[owner]
                self.borrowed.pop(owner, None)

    def wait_for_gradient(self, owner: int) -> None:
        self.before_gradient()
        if owner in self.gradient_free:
            self._stream.wait(self.gradient_free.pop(owner))

    def clear(self) -> None:
        """The compute stream has waited for the whole update."""
        for by_owner in (self.weights_ready, self.gradient_free, self.borrowed):
            by_owner.clear()
