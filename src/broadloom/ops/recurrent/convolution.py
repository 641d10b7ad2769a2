"""The short causal convolution before the delta rule, with its activation and its norm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened

EPS = 1e-6  # under the root of a head's length


@has_kernel
def convolve(x: Tensor, filters: Tensor, positions: Tensor, length: float | None = None) -> Tensor:
    """SiLU of each channel's convolution within documents. With `length`, each head is then scaled to that length.

    x is [tokens, heads, dim], and `filters` [heads, dim, taps], of which the last tap is for the token itself.
    """
    taps = filters.shape[2]
    padded, ages = F.pad(widened(x), (0, 0, 0, 0, taps - 1, 0)), torch.arange(taps - 1, -1, -1, device=x.device)
    windows = padded.unfold(0, taps, 1) * (positions[:, None] >= ages)[:, None, None]
    y = F.silu((windows * filters).sum(-1))
    if length is not None:
        y = y * (length * torch.rsqrt(y.square().sum(-1, keepdim=True) + EPS))
    return y.to(x.dtype)
