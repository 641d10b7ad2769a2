"""Random numbers that depend only on a key and a place, so that every layout and device draws the same ones."""

import hashlib

import torch
from torch import Tensor


def key_of(*parts: object) -> int:
    """A signed 32-bit key."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little", signed=True)


def random_bits(rows: Tensor, columns: range, *key: object) -> Tensor:
    """Uniform int32 of shape [rows, columns], for int32 row numbers."""
    column_numbers = torch.arange(columns.start, columns.stop, dtype=torch.int32, device=rows.device)
    return _mix(_mix(rows ^ key_of("rows", *key))[:, None] + _mix(column_numbers ^ key_of("columns", *key)))


def _mix(bits: Tensor) -> Tensor:
    """Chris Wellons's `lowbias32` permutation, in place. The masks make torch's signed shifts logical."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32), (16, 1)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        bits *= factor
    return bits
