"""The weights of a model that starts from scratch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.model.hashing import random_bits
from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import Parameter


@dataclass(frozen=True)
class InitialWeights:
    """Each value depends on the seed, the parameter's name and its own place in the whole parameter."""

    seed: int
    device: torch.device | str = "cpu"

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        if parameter.init == "constant":
            return torch.full(box.shape, parameter.scale, device=self.device)
        rows = torch.arange(box.rows.start, box.rows.stop, dtype=torch.int32, device=self.device)
        bits = random_bits(rows, box.columns, self.seed, parameter.name)
        uniform = (bits >> 9).float().add_(0.5).div_(2**22)  # exact in fp32, and strictly inside (-1, 1)
        if parameter.init == "log_of_uniform":
            return uniform.add_(1).mul_(parameter.scale / 2).log_()
        if parameter.init == "uniform":
            return uniform.mul_(parameter.scale)
        return uniform.erfinv_().mul_(math.sqrt(2) * parameter.scale)
