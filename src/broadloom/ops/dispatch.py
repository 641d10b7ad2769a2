"""Runs a plain reference on the CPU, and the Triton kernel of the same name on a GPU."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from broadloom.ops.cards import why_no_kernels

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def uses_kernels(device: torch.device) -> bool:
    """Whether ops on this device run Triton kernels rather than their references."""
    reason = why_no_kernels(device)
    if reason and device.type == "cuda":
        logging.getLogger(__name__).warning(f"The GPU runs the slow reference of each op, because {reason}.")
    return reason is None


def has_kernel(
    reference: Callable[Concatenate[Tensor, Arguments], Result],
) -> Callable[Concatenate[Tensor, Arguments], Result]:
    """Pair `ops.NAME.function` with `ops.kernels.NAME.function`, which is imported when a GPU first needs it."""
    module = reference.__module__.replace(".ops.", ".ops.kernels.")

    @functools.cache
    def kernel() -> Callable[Concatenate[Tensor, Arguments], Result]:
        return getattr(importlib.import_module(module), reference.__name__)

    @functools.wraps(reference)
    def run(first: Tensor, /, *rest: Arguments.args, **named: Arguments.kwargs) -> Result:
        # A grid of no programs can't be launched.
        chosen = kernel() if first.numel() and uses_kernels(first.device) else reference
        return chosen(first, *rest, **named)

    return run


def widened(tensor: Tensor) -> Tensor:
    """The references, like the kernels, compute in at least fp32 and round once."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """An array on the device. Through pinned memory, the host doesn't wait for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
