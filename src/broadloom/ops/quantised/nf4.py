"""Frozen weights in NF4 (QLoRA, arXiv 2305.14314), with the values of bitsandbytes.

A block of 64 weights is nine int32 words: 32 bytes of codes, the first of each pair in the upper half, and the bits of
its fp32 scale. So one stretch of a buffer holds both.
"""

import math
from functools import cache

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.weight import Backlog, Weight
from broadloom.spec.parameters import NF4_BLOCK, NF4_BLOCK_BYTES, NF4_ELEMENTS

WORDS = NF4_BLOCK_BYTES // 4
_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@cache
def levels(device: torch.device) -> Tensor:
    return torch.tensor(_LEVELS, device=device)


def quantize(values: Tensor) -> Tensor:
    """Whole blocks of any shape, to [blocks, WORDS]."""
    blocks, table = values.reshape(-1, NF4_BLOCK).float(), levels(values.device)
    scales = blocks.abs().amax(1, keepdim=True)
    shares = blocks * scales.clamp(min=1e-38).reciprocal()
    codes = torch.bucketize(shares, (table[:-1] + table[1:]) / 2, out_int32=True).to(torch.uint8)
    return torch.cat([(codes[:, ::2] << 4 | codes[:, 1::2]).view(torch.int32), scales.view(torch.int32)], 1)


def blocks_in(flat: Tensor) -> Tensor:
    """A view of a stretch of a flat buffer as the blocks that lie in it."""
    return flat.view(-1, NF4_ELEMENTS).view(torch.int32)[:, :WORDS]


def codes_of(pairs: Tensor) -> Tensor:
    """Bytes to twice as many indices."""
    return torch.stack([pairs >> 4, pairs & 15], -1).flatten(-2).int()


@has_kernel
def dequantize(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    codes = codes_of(blocks[:, :-1].view(torch.uint8))
    return (levels(blocks.device)[codes] * blocks[:, -1:].view(torch.float32)).to(dtype).flatten()


class QuantizedWeight(Weight):
    """Each read of `data` makes the whole weight afresh, which costs little beside a matmul over many tokens."""

    def __init__(self, blocks: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        assert math.prod(shape) == len(blocks) * NF4_BLOCK
        self._blocks, self._shape, self._dtype, self.backlog = blocks, shape, dtype, Backlog()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return dequantize(self._blocks, self._dtype).view(self._shape)
