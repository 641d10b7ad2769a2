"""Sizes that the launchers share. Triton has its own `cdiv` and `next_power_of_2`, but they cost 5 µs a call."""

import functools

import torch

from broadloom.ops.cards import is_hopper, most_warps


def multiprocessors(device: torch.device) -> int:
    """Those that a kernel may count on: all but a `carveout`."""
    return _all_multiprocessors(device) - (torch._C._get_sm_carveout_experimental() or 0)


@functools.cache
def _all_multiprocessors(device: torch.device) -> int:
    """On the CPU, Triton's interpreter stands for a device with two."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


@functools.cache
def is_hopper_bf16(device: torch.device, dtype: torch.dtype) -> bool:
    """What the kernels that fill shared memory are sized for. The interpreter runs them too."""
    return device.type != "cuda" or (dtype == torch.bfloat16 and is_hopper(device))


def warps_for(elements: int) -> int:
    """Warps for a tile of this power of two, such that a thread has two 16-byte loads of bf16 in flight."""
    return min(max(elements // 512, 1), most_warps())


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def with_whole_heads(x: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, dim] such that only its tokens may lie apart."""
    return x if x[0].is_contiguous() else x.contiguous()
