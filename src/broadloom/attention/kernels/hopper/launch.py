"""Launches the Hopper kernels, which read every input through a descriptor."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from broadloom.attention.kernels.choice import Launch, descriptor_fields, hashed_in_order
from broadloom.attention.kernels.hopper.by_keys import hopper_key_gradients
from broadloom.attention.kernels.hopper.by_queries import hopper_forward, hopper_query_gradient
from broadloom.attention.kernels.hopper.pipeline import STARTING_REGISTERS, WORKER_ROWS
from broadloom.attention.kernels.tiles import Job, Statistics, seal_job

_KERNELS = hashed_in_order(forward=hopper_forward, queries=hopper_query_gradient, keys=hopper_key_gradients)
_SWIZZLED = NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_PLAIN = NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skips the slow checks, as the portable launch does."""


class HopperLaunch(Launch):
    def own(self, tensor: Tensor) -> Any:
        return _Descriptor(*descriptor_fields(tensor), [1, 1, WORKER_ROWS.value, self.shape.width], _SWIZZLED)

    def streamed(self, tensor: Tensor) -> Any:
        return _Descriptor(*descriptor_fields(tensor), [1, 1, self.shape.step, self.shape.width], _SWIZZLED)

    def statistics(self, statistics: Statistics) -> Any:
        tensor = statistics.pointer
        return _Descriptor(tensor, tensor.shape, tensor.stride(), [1, self.shape.step], _PLAIN)

    def run(self, job: Job, *tensors: Any) -> None:
        programs = min(job.tiles * job.heads, _multiprocessors(job.work_list.device))
        counter = job.work_list.new_zeros(1)
        _KERNELS[self.kernel][(programs,)](
            *tensors, counter, seal_job(job), self.shape, num_warps=self.tiling.warps, maxnreg=STARTING_REGISTERS
        )


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
