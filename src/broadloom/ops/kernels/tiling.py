"""What the persistent products for Hopper share: their tiles, and the order in which programs take them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from broadloom.ops.kernels.launch import is_hopper_bf16, multiprocessors

ROWS, COLUMNS, STEP = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
HALF = tl.constexpr(COLUMNS // 2)
DEEPEST = 4096  # an epilogue's gain shrinks as the sum gets longer, and on an H100 it is under 1% of a step here


def pays(x: Tensor, width: int) -> bool:
    """Whether `x` times a matrix of this width makes enough tiles to fill the device, and is short enough."""
    enough = len(x) * width >= 4 * multiprocessors(x.device) * ROWS.value * COLUMNS.value
    result = torch.bfloat16 if x.element_size() == 1 else x.dtype
    return enough and x.shape[1] % STEP.value == 0 and x.shape[1] <= DEEPEST and is_hopper_bf16(x.device, result)


def step_of(x: Tensor) -> int:
    """A step in FP8 has as many bytes as one in bf16."""
    return STEP.value * (2 if x.element_size() == 1 else 1)


def tiled(tensor: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [int(side) for side in block])


@triton.jit
def tile_place(tile, down, across, GROUP: tl.constexpr):
    """Tiles go down a group of rows before they go across, so that those in flight share their operands in L2."""
    first = tile // (GROUP * across) * GROUP
    within = tile - first * across
    height = tl.minimum(down - first, GROUP)
    return first + within % height, within // height


@triton.jit
def halves(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
