"""The kernel of `ops.quantised.nf4`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv
from broadloom.ops.quantised.nf4 import levels
from broadloom.spec.parameters import NF4_BLOCK

ROWS = 64


def dequantize(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    values = blocks.new_empty(len(blocks) * NF4_BLOCK, dtype=dtype)
    _dequantize[(cdiv(len(blocks), ROWS),)](
        blocks, levels(blocks.device), values, len(blocks), blocks.stride(0), ROWS, num_warps=4
    )
    return values


@triton.jit
def _dequantize(blocks, table, values, count, STRIDE: tl.constexpr, ROWS: tl.constexpr):
    """A row of the tile is one word of codes, so that a thread reads four bytes and writes 16 in bf16."""
    word = tl.program_id(0).to(tl.int64) * ROWS * 8 + tl.arange(0, ROWS * 8)[:, None]
    block, place = word // 8, tl.arange(0, 8)[None, :]
    packed = tl.load(blocks + block * STRIDE + word % 8, block < count, 0)
    scale = tl.load(blocks + block * STRIDE + 8, block < count, 0).to(tl.float32, bitcast=True)
    level = tl.load(table + ((packed >> ((place ^ 1) * 4)) & 15))
    tl.store(values + word * 8 + place, level * scale, block < count)
