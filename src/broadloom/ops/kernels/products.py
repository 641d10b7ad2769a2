"""Kernel of `ops.products`. cuBLAS is at its best on all but a few rows."""

from torch import Tensor
from torch.nn.functional import linear

from broadloom.ops.kernels import few_rows


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return (few_rows.product if few_rows.suits(x, matrix) else linear)(x, matrix, bias)
