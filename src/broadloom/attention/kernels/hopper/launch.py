"""Binds the Hopper kernels, which read every input through a descriptor."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from broadloom.attention.kernels.binding import BoundKernel, Form, by_head, statistics_view, view
from broadloom.attention.kernels.choice import Launch, hashed_in_order
from broadloom.attention.kernels.hopper.by_keys import hopper_key_gradients
from broadloom.attention.kernels.hopper.by_queries import hopper_forward, hopper_query_gradient
from broadloom.attention.kernels.hopper.one_pass import hopper_backward
from broadloom.attention.kernels.hopper.pipeline import STARTING_REGISTERS, WORKER_ROWS
from broadloom.attention.kernels.hopper.sums import SIDE
from broadloom.attention.kernels.tiles import Job, seal_job

_KERNELS = hashed_in_order(
    forward=hopper_forward, queries=hopper_query_gradient, keys=hopper_key_gradients, one_pass=hopper_backward
)
_SWIZZLED = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_PLAIN = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skips the slow checks, as the portable launch does."""


class HopperLaunch(Launch):
    @property
    def own(self) -> Form:
        return by_head(_Descriptor, WORKER_ROWS.value, self.shape.width, _SWIZZLED)

    @property
    def streamed(self) -> Form:
        return by_head(_Descriptor, self.shape.step, self.shape.width, _SWIZZLED)

    @property
    def statistics(self) -> Form:
        return _matrix(1, self.shape.step)

    def key_forms(self, partials: str) -> list[tuple[str, Form]]:
        sums = [("grad_q", view), ("sums", _matrix(SIDE.value, SIDE.value)), ("statistics", statistics_view)]
        return super().key_forms(partials) + (sums if self.shape.one_pass else [])

    def bind(self, job: Job, forms: list[tuple[str, Form]]) -> BoundKernel:
        grid = min(job.tiles * job.heads, _multiprocessors(job.work_list.device)), 1
        fixed = job.work_list.new_zeros(1), seal_job(job), self.shape
        options = {"num_warps": self.tiling.warps, "maxnreg": STARTING_REGISTERS}
        return BoundKernel(_KERNELS[self.kernel], grid, forms, fixed, **options)


def _matrix(rows: int, columns: int) -> Form:
    def form(first: Tensor) -> Callable[[Tensor], Any]:
        fields = list(first.shape), list(first.stride()), [rows, columns], _PLAIN
        return lambda tensor: _Descriptor(tensor, *fields)

    return form


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
