"""Where weights come from. A rank asks only for the boxes that it holds, so none ever sees the whole model."""

from typing import Protocol

from torch import Tensor

from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import Parameter


class WeightSource(Protocol):
    def read(self, parameter: Parameter, box: Box) -> Tensor:
        """A matrix of `box.shape`, in any float type and on any device."""
