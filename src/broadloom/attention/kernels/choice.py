"""Chooses the kernel and its tiling for a launch, and passes tensors in the form that it takes."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from broadloom.attention.kernels import by_keys, by_queries
from broadloom.attention.kernels.settings import HOPPER, PORTABLE, SPECIALIZED, Kernel, Tiling
from broadloom.attention.kernels.tiles import Job, Kind, Shape, Statistics, View, seal_job
from broadloom.ops.cards import is_hopper

GLUON_RELEASES = ("3.6.", "3.7.")


def hashed_in_order(**kernels: Any) -> dict[str, Any]:
    """A kernel's key in Triton's disk cache depends on which kernels were hashed before it, so this fixes the order."""
    for kernel in kernels.values():
        # The interpreter has no key. The globals are constants, and checking them would take a quarter of each launch.
        if getattr(kernel, "cache_key", None):
            kernel.used_global_vals = {}
    return kernels


_KERNELS = hashed_in_order(
    forward=by_queries.attention_forward,
    queries=by_queries.attention_query_gradient,
    keys=by_keys.attention_key_gradients,
    sum_segments=by_keys.attention_sum_segments,
)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`fits_descriptor` has made the checks that matter, in a fraction of the time."""


@dataclass(frozen=True)
class Launch:
    """One of the portable kernels."""

    kernel: Kernel
    shape: Shape
    tiling: Tiling

    @property
    def owns_queries(self) -> bool:
        return self.kernel != "keys"

    @property
    def tokens(self) -> int:
        """In a tile."""
        return self.shape.rows // self.shape.stack

    def own(self, tensor: Tensor) -> Any:
        """A tensor of which a program reads its tile's rows."""
        return view(tensor)

    def streamed(self, tensor: Tensor) -> Any:
        """A tensor of which a program reads step after step."""
        if self.shape.descriptors:
            return _Descriptor(*descriptor_fields(tensor), [1, 1, self.shape.step, self.shape.width])
        return view(tensor)

    def statistics(self, statistics: Statistics) -> Any:
        return statistics

    def run(self, job: Job, *tensors: Any) -> None:
        _KERNELS[self.kernel][job.tiles * job.heads, 1 + self.shape.apart](
            *tensors, seal_job(job), self.shape, num_warps=self.tiling.warps, num_stages=self.tiling.stages
        )


class Request(NamedTuple):
    kernel: Kernel
    kind: Kind
    block: int
    dim: int
    group: int
    aligned: bool  # every input suits a descriptor
    device: torch.device
    remote: bool
    brief: bool  # each tile takes so few steps that the launch is bound by memory
    cap: float = 0.0  # only the portable kernels have one


@cache
def plan_launch(request: Request) -> Launch:
    kernel, width, hopper = request.kernel, max(next_power_of_2(request.dim), 16), is_hopper(request.device)
    stack = 1 if kernel == "keys" else request.group & -request.group  # the largest power of two in the group
    special = SPECIALIZED.get((kernel, width)) if hopper and request.aligned and not request.brief else None
    # Its two workers take the same steps, which the blocks of a table would not.
    if special and special.step <= request.block and request.kind != "table" and not request.cap and _knows_gluon():
        from broadloom.attention.kernels.hopper.launch import HopperLaunch

        return HopperLaunch(kernel, *_fit(request, special, width, min(stack, 2)))
    key = kernel, max(width, 64)
    tiling = HOPPER[key] if hopper and key in HOPPER else PORTABLE[key]
    return Launch(kernel, *_fit(request, tiling, width, min(stack, tiling.rows // 16)))


def _fit(request: Request, tiling: Tiling, width: int, stack: int) -> tuple[Shape, Tiling]:
    """Cuts a tiling down where a step, or a tile, must lie within one block of the pattern."""
    listed = request.kind == "table"
    if tiling.step > request.block and (listed or request.kernel != "keys"):
        tiling = replace(tiling, step=request.block, stages=max(tiling.stages, 3))
    if listed and tiling.rows > request.block * stack:
        tiling = replace(tiling, rows=request.block * stack, warps=4, stages=2)
    shape = Shape(
        kind=request.kind,
        block=request.block,
        dim=request.dim,
        width=width,
        group=request.group,
        stack=stack,
        rows=tiling.rows,
        step=tiling.step,
        remote=request.remote,
        descriptors=request.aligned and is_hopper(request.device) and width <= 256,
        stages=tiling.stages,
        cap=request.cap,
        apart=tiling.apart,
    )
    return shape, tiling


@cache
def _knows_gluon() -> bool:
    """Gluon is experimental, and may change its meaning between releases."""
    known = triton.__version__.startswith(GLUON_RELEASES)
    if not known:
        logging.getLogger(__name__).info(
            "Attention takes its portable kernels: the faster ones for Hopper aren't checked with Triton %s.",
            triton.__version__,
        )
    return known and not triton.knobs.runtime.interpret


def view(tensor: Tensor) -> View:
    return View(tensor, *_strides(tensor))


def fits_descriptor(tensor: Tensor) -> bool:
    strides = _strides(tensor)
    return tensor.data_ptr() % 16 == 0 and min(strides) > 0 and math.gcd(*strides) % 8 == 0


def descriptor_fields(tensor: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """The base, shape and strides of the tensor as [batch, heads, tokens, dim]."""
    batch, tokens, heads, dim = tensor.shape
    batch_stride, token_stride, head_stride = _strides(tensor)
    return tensor, [batch, heads, tokens, dim], [batch_stride, head_stride, token_stride, 1]


def _strides(tensor: Tensor) -> list[int]:
    """An axis of one element may have any stride. A fixed one keeps it from costing alignment or a new compilation."""
    (batch, tokens, heads, _), strides = tensor.shape, tensor.stride()
    return [strides[0] if batch > 1 else 16, strides[1] if tokens > 1 else 16, strides[2] if heads > 1 else 16]
