"""Optimizer state in 8 bits, and the updates that take state in either form, on the device or in pinned memory.

A compact master weight is its bf16 shadow and a byte of correction, which make its upper 24 bits. A compact moment is a
byte, on levels that crowd towards zero, times the largest magnitude in its group. Both follow FlashOptim (Gonzalez
Ortiz et al.). Rounding is dithered, so that a change of less than a level isn't lost in every step. The dither depends
on the step alone, which keeps a run the same on any shards and after a resume.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.optim.optimizer import PIECE, AdamWStep, adamw
from broadloom.spec.optimizers import GROUP

GOLDEN = 40503  # of 2**16. Its multiples spread evenly over any stretch of steps.


class Levels(NamedTuple):
    """A code stands for `(code / top) ** power` of its group's scale."""

    top: int
    power: int
    least: int


# The root of the least second moment is the least first moment, so that no weight's step is divided by nearly nothing.
LEVELS = {torch.int8: Levels(127, 2, least=0), torch.uint8: Levels(255, 4, least=2)}


class Moment(NamedTuple):
    values: Tensor  # fp32, or codes: int8 with a sign, and uint8 for squares
    scales: Tensor | None = None  # of each group of codes

    def part(self, span: slice) -> "Moment":
        """The span starts where a group does."""
        groups = slice(span.start // GROUP, -(-span.stop // GROUP))
        return Moment(self.values[span], None if self.scales is None else self.scales[groups])

    def read(self, device: torch.device) -> Tensor:
        values = self.values.to(device)
        if self.scales is None:
            return values
        top, power, _ = LEVELS[values.dtype]
        shares = (values.double().abs() / top).pow(power).float()  # the top one is exactly 1
        return shares.copysign(values) * self.scales.to(device).repeat_interleave(GROUP)[: len(values)]

    def write(self, values: Tensor, dither: float = 0.5) -> None:
        """With the default dither, what `read` gave comes back to the bit."""
        if self.scales is not None:
            top, power, least = LEVELS[self.values.dtype]
            sizes = F.pad(values.abs(), (0, -len(values) % GROUP)).view(-1, GROUP)
            scales = sizes.amax(1, keepdim=True)
            wanted = sizes / scales.clamp(min=1e-37) * float(top**power)
            below = wanted.pow(1 / power).floor()
            codes = below + (wanted - below**power > dither * ((below + 1) ** power - below**power))
            codes = torch.where(sizes == scales, top, codes.clamp(least, top))
            values = codes.flatten()[: len(values)].copysign(values)
            self.scales.copy_(scales.flatten())
        self.values.copy_(values.to(self.values.dtype))


class Master(NamedTuple):
    shadow: Tensor
    rest: Tensor | None  # the weights in fp32, or their int8 corrections. An fp32 shadow needs neither.

    def part(self, span: slice) -> "Master":
        return Master(self.shadow[span], None if self.rest is None else self.rest[span])

    def read(self) -> Tensor:
        rest = self.shadow if self.rest is None else self.rest.to(self.shadow.device)
        if rest.dtype != torch.int8:
            return rest
        return ((self.shadow.view(torch.int16).int() << 16) + (rest.int() << 8)).view(torch.float32)

    def write(self, weights: Tensor, dither: float = 0.5) -> None:
        if self.rest is not None and self.rest.dtype == torch.int8:
            bits = (weights.view(torch.int32) + int(dither * 256)) >> 8
            self.shadow.view(torch.int16).copy_((bits + 128) >> 8)
            self.rest.copy_(bits.to(torch.int8))
            return
        self.shadow.copy_(weights)
        if self.rest is not None:
            self.rest.copy_(weights)


def dither_of(step: AdamWStep) -> float:
    return int(step.count.item()) * GOLDEN % 2**16 / 2**16


def pieces_of(size: int, step: AdamWStep) -> list[slice]:
    """What a reference works through, which is nothing if the step is skipped."""
    starts = () if math.isnan(step.gradient_scale.item()) else range(0, size, PIECE)
    return [slice(start, start + PIECE) for start in starts]


@has_kernel
def stored_adamw(grad: Tensor, master: Master, mean: Moment, square: Moment, decayed: int, step: AdamWStep) -> None:
    """The step of `adamw`, in fp32 between reading the state and writing it."""
    dither = dither_of(step)
    for span in pieces_of(len(grad), step):
        weights, moments = master.part(span).read(), [each.part(span).read(grad.device) for each in (mean, square)]
        adamw(weights, grad[span], moments[0], moments[1], None, max(decayed - span.start, 0), step)
        master.part(span).write(weights, dither)
        mean.part(span).write(moments[0], dither)
        square.part(span).write(moments[1], dither)


@has_kernel
def nesterov(grad: Tensor, momentum: Moment, beta: float, step: AdamWStep) -> None:
    """Add the clipped gradient to the momentum, and replace it with the direction that Nesterov's method takes."""
    dither = dither_of(step)
    for span in pieces_of(len(grad), step):
        gradient = grad[span].mul_(step.gradient_scale)
        mean = momentum.part(span).read(grad.device).lerp_(gradient, 1 - beta)
        gradient.lerp_(mean, beta)
        momentum.part(span).write(mean, dither)


@has_kernel
def descend(direction: Tensor, master: Master, factor: float, step: AdamWStep) -> None:
    """Decay the weights, and move them against `direction` at `factor` times the learning rate."""
    dither = dither_of(step)
    for span in pieces_of(len(direction), step):
        weights = master.part(span).read().mul_(1 - step.lr * step.weight_decay)
        master.part(span).write(weights.add_(direction[span], alpha=-step.lr * factor), dither)
