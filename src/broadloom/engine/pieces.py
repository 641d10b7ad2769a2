"""A rank's state, described without its layout, for checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import Parameter

Quantity = Literal["weight", "exp_avg", "exp_avg_sq"]


@dataclass(frozen=True)
class Piece:
    """One box of one parameter."""

    parameter: Parameter
    box: Box
    # Contiguous views of `box.shape` into the live state: fp32, on the device or, if offloaded, in pinned host memory.
    # Read them after `AdamW.finish`. A frozen parameter has only its weight, in the compute precision.
    tensors: Mapping[Quantity, Tensor]
    primary: bool  # over all ranks, the primary pieces cover each parameter exactly once
