"""FP8 tensors with one scale each: e4m3 for weights and activations, e5m2 for gradients (arXiv 2209.05433).

A scale is a power of two that depends only on the tensor's own largest magnitude. So nothing ever overflows, and there
is no history to save or to keep in step over ranks. Finding that magnitude would cost a pass over memory, so a kernel
casts with the scale that the same place needed last time, and casts again only if that turns out to be wrong.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.activation import Curve, swiglu_backward, swiglu_forward
from broadloom.ops.dispatch import has_kernel

MULTIPLE = 16  # of every side of an FP8 product
LEAST_EXPONENT = -48  # keeps the product of two scales a normal fp32 number


class Format(NamedTuple):
    dtype: torch.dtype
    top: int  # scaled magnitudes are below 2 ** top
    rung: int  # scales go in steps of 2 ** rung: longer steps make guesses right more often, and give up some range


VALUES = Format(torch.float8_e4m3fn, top=8, rung=2)
GRADIENTS = Format(torch.float8_e5m2, top=15, rung=6)


class Narrowed(NamedTuple):
    """A matrix that is `rows * scale`. The tensor cores want each operand laid out along the sum, hence `columns`."""

    rows: Tensor | None  # [tokens, width]
    columns: Tensor | None  # [width, tokens, padded with zeros to a multiple of 16]
    scale: Tensor


@dataclass
class ScaleGuess:
    """The largest magnitude that one place in the model saw last time. It changes speed, never a result."""

    largest: Tensor | None = None

    def renew(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The guess, and a zero for a kernel to raise to the next one."""
        guessed, self.largest = self.largest, torch.zeros((), device=device)
        return torch.zeros_like(self.largest) if guessed is None else guessed, self.largest


@dataclass(eq=False)
class Float8Weight:
    data: Tensor
    scale: Tensor
    inputs: ScaleGuess = field(default_factory=ScaleGuess)
    gradients: ScaleGuess = field(default_factory=ScaleGuess)


def scale_for(largest: Tensor, form: Format) -> Tensor:
    """NaN where `largest` isn't finite, which reaches the gradient's norm and skips the step."""
    exponent = torch.frexp(largest.float().clamp(min=2.0 ** (LEAST_EXPONENT - 1))).exponent
    rounded = (exponent + form.rung - 1) // form.rung * form.rung
    return torch.where(largest.isfinite(), ((rounded - form.top + 127) << 23).view(torch.float32), torch.nan)


@has_kernel
def narrow(x: Tensor, form: Format, guess: ScaleGuess, rows: bool, columns: bool) -> Narrowed:
    """Cast [tokens, width] to FP8, in the layouts asked for."""
    scale = scale_for(x.abs().max(), form)
    scaled = x.float() / scale
    return Narrowed(scaled.to(form.dtype) if rows else None, in_columns(scaled, form) if columns else None, scale)


@has_kernel
def narrow_swiglu(gate_up: Tensor, guess: ScaleGuess, curve: Curve = "silu") -> Narrowed:
    """SwiGLU's result, in rows."""
    return narrow(swiglu_forward(gate_up, curve), VALUES, guess, rows=True, columns=False)


@has_kernel
def narrow_swiglu_backward(
    gate_up: Tensor, gradient: Tensor, result_scale: Tensor, guess: ScaleGuess, curve: Curve = "silu"
) -> tuple[Narrowed, Narrowed]:
    """The gradient of `gate_up` in both layouts, and SwiGLU's result again, now in columns."""
    gate_up = gate_up.clone()
    result = Narrowed(None, in_columns(swiglu_forward(gate_up, curve).float() / result_scale, VALUES), result_scale)
    swiglu_backward(gate_up, gradient, curve)
    return narrow(gate_up, GRADIENTS, guess, rows=True, columns=True), result


@has_kernel
def narrow_into(flat: Tensor, scale: Tensor, target: Tensor) -> None:
    """Cast a stretch of a weight, whose scale the ranks that share it have agreed on."""
    target.copy_(flat.float() / scale)


@has_kernel
def transposed(matrix: Tensor) -> Tensor:
    """Or each matrix of a stack."""
    return matrix.mT.contiguous()


def in_columns(scaled: Tensor, form: Format) -> Tensor:
    return F.pad(scaled.T, (0, -len(scaled) % MULTIPLE)).contiguous().to(form.dtype)
