"""AdamW on state that lies in pinned host memory, which the kernel reads and writes in place.

The bus sets the speed, so only half of each master weight crosses it. The upper half is its bf16 shadow, which is on
the device anyway, less one where the cast rounded up. The second moment has no use for its sign, which says where.
"""

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.optim.optimizer import AdamWStep, adamw


def halve_master(master: Tensor, exp_avg_sq: Tensor, shadow: Tensor) -> tuple[Tensor, Tensor]:
    """The int16 lower halves of the master weights, and the second moments with their signs."""
    bits = master.view(torch.int32)
    rounded_up = bits >> 16 != shadow.view(torch.int16)
    return bits.to(torch.int16), torch.where(rounded_up, -exp_avg_sq.abs(), exp_avg_sq.abs())


def restore_master(lower: Tensor, signed_sq: Tensor, shadow: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `halve_master`, to the bit."""
    upper = shadow.view(torch.int16).int() - signed_sq.signbit().int()
    return (upper << 16 | lower.int() & 0xFFFF).view(torch.float32), signed_sq.abs()


@has_kernel
def offloaded_adamw(
    shadow: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    lower: Tensor | None,
    decayed: int,
    step: AdamWStep,
) -> None:
    """Bitwise the step of `adamw`. An fp32 shadow is its own master, and has no `lower` halves."""
    device = shadow.device
    mean, mean_square, master = exp_avg.to(device), exp_avg_sq.to(device), shadow
    if lower is not None:
        master, mean_square = restore_master(lower.to(device), mean_square, shadow)
    adamw(master, grad, mean, mean_square, None if lower is None else shadow, decayed, step)
    if lower is not None:
        halves, mean_square = halve_master(master, mean_square, shadow)
        lower.copy_(halves)
    exp_avg.copy_(mean)
    exp_avg_sq.copy_(mean_square)
