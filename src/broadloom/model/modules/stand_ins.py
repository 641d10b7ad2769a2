"""Random weights that take almost no memory or time, so that a model of any size can run a few tokens on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from broadloom.model.hashing import key_of

_LARGE = 2**20  # elements; no activation of a few tokens has as many
_RANK = 32
_MATMULS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__)


def stand_in(name: str, tensor: Tensor) -> Tensor:
    """A buffer stays as it is. In a large weight, each row is the last one moved along by a place."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    shape, generator = tensor.shape, torch.Generator().manual_seed(key_of(name) % 2**31)
    if tensor.numel() > _LARGE:
        return (torch.randn(sum(shape), generator=generator) / math.sqrt(shape[-1])).as_strided(shape, [1] * len(shape))
    noise = torch.randn(shape, generator=generator)
    return noise / math.sqrt(shape[-1]) if len(shape) > 1 else noise / 10 + ("bias" not in name.rpartition(".")[2])


class ThinMatmuls(TorchFunctionMode):
    """Multiplies by a large matrix as by one of low rank. `watch` is told of every argument that makes a tensor."""

    def __init__(self, watch: Callable[[Any], None] | None = None) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and args[1].numel() > _LARGE:
            bias = args[2] if args[2:] else (kwargs or {}).get("bias")
            result = _thin(args[0], args[1].T) + (0 if bias is None else bias)
        elif function in _MATMULS and args[1].ndim > 1 and args[1].numel() > _LARGE:
            result = _thin(*args)
        else:
            result = function(*args, **kwargs or {})
        if self._watch and isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            self._watch((args, kwargs))
        return result


def _thin(x: Tensor, matrix: Tensor) -> Tensor:
    return x @ matrix[..., :_RANK] @ matrix[..., :_RANK, :] * math.sqrt(matrix.shape[-2] / _RANK)
