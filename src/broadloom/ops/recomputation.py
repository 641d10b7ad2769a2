"""What the backward pass works out again: cheap activations, from tensors that it keeps anyway, and not outputs."""

from collections.abc import Callable

import torch
from torch import Tensor


def unread(x: Tensor, width: int) -> Tensor:
    """Stands for an op's output, [tokens, width], whose values aren't `read`, as in a recomputation."""
    return x.new_full((), torch.nan).expand(len(x), width)


def cheap(result: Tensor, remake: Callable[[], Tensor]) -> Tensor:
    """Mark a result as one that `remake` gives again, bit for bit, for as long as the graph needs it."""
    vars(result)["remake"] = remake
    return result


def recomputing_activations() -> torch.autograd.graph.saved_tensors_hooks:
    """A context in which an op that saves a cheap result for its backward pass saves only the way to make it."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
    return vars(tensor).get("remake") or tensor.detach()


def _unpack(packed: Tensor | Callable[[], Tensor]) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed()
