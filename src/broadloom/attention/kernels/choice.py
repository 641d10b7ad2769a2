"""Chooses the kernel and its tiling for a launch, and passes tensors in the form that it takes."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from broadloom.attention.kernels import by_keys, by_queries, settings
from broadloom.attention.kernels.settings import Kernel, Tiling
from broadloom.attention.kernels.tiles import Job, Kind, Shape, Statistics, View, seal_job


@dataclass(frozen=True)
class Launch:
    """One of the portable kernels."""

    kernel: Kernel
    shape: Shape
    tiling: Tiling

    @property
    def owns_queries(self) -> bool:
        return self.kernel in ("forward", "queries")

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
            return TensorDescriptor(*descriptor_fields(tensor), [1, 1, self.shape.step, self.shape.width])
        return view(tensor)

    def statistics(self, statistics: Statistics) -> Any:
        return statistics

    def run(self, job: Job, *tensors: Any) -> None:
        kernels = {"forward": by_queries.attention_forward, "queries": by_queries.attention_query_gradient}
        options = {"num_warps": self.tiling.warps, "num_stages": self.tiling.stages}
        if self.tiling.registers is not None:
            options["maxnreg"] = self.tiling.registers
        kernel = kernels.get(self.kernel, by_keys.attention_key_gradients)
        kernel[(job.tiles * job.heads,)](*tensors, seal_job(job), self.shape, **options)


@cache
def plan_launch(
    kernel: Kernel, kind: Kind, block: int, dim: int, group: int, aligned: bool, device: torch.device
) -> Launch:
    """The table's tiling, cut down where a tile or a step must lie within one block of the pattern."""
    width, hopper = max(next_power_of_2(dim), 16), is_hopper(device)
    tiling = settings.tiling(kernel, width, sparse=kind != "dense", hopper=hopper)
    owns_queries = kernel in ("forward", "queries")
    stack = min(group & -group, 2 if tiling.specialized else tiling.rows // 16) if owns_queries else 1
    if kind == "table" and tiling.rows > block * stack:
        tiling = replace(tiling, rows=block * stack, warps=4, stages=2, registers=None)
    shape = Shape(
        kind=kind,
        block=block,
        dim=dim,
        width=width,
        group=group,
        stack=stack,
        rows=tiling.rows,
        step=min(tiling.step, block) if owns_queries or kind == "table" else tiling.step,
        remote=kernel == "remote_keys",
        descriptors=hopper and aligned,
        stages=tiling.stages,
        registers=tiling.registers,
        resident=tiling.resident,
        variant=tiling.variant,
    )
    if tiling.specialized:
        from broadloom.attention.kernels.hopper.launch import HopperLaunch

        return HopperLaunch(kernel, shape, tiling)
    return Launch(kernel, shape, tiling)


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] == 9


def view(tensor: Tensor) -> View:
    return View(tensor, *_strides(tensor))


def fits_descriptor(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in _strides(tensor))


def descriptor_fields(tensor: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """The base, shape and strides of the tensor as [batch, heads, tokens, dim]."""
    batch, tokens, heads, dim = tensor.shape
    batch_stride, token_stride, head_stride = _strides(tensor)
    return tensor, [batch, heads, tokens, dim], [batch_stride, head_stride, token_stride, 1]


def _strides(tensor: Tensor) -> list[int]:
    """An axis of one element may have any stride. A fixed one keeps it from costing alignment or a new compilation."""
    return [stride if size > 1 else 16 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)]
