"""The norm and the gate after the delta rule."""

import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.standardising import standardised


@has_kernel
def gated_norm(x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    """An RMSNorm over each head of [tokens, heads, dim], times `silu(gate)`."""
    return (standardised(x, eps)[0] * gain * F.silu(widened(gate))).to(x.dtype)
