"""The feed-forward part of a block."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from broadloom.model.batch import Batch
from broadloom.model.layers.base import Layer, Scope
from broadloom.model.layers.linear import Matmul
from broadloom.ops.quantised.float8 import ScaleGuess
from broadloom.ops.recomputation import unread
from broadloom.spec import layers as specs


class FeedForward(Layer):
    def __init__(self, spec: specs.FeedForward, scope: Scope) -> None:
        self.up, self.down, self.activation = Matmul(spec.up, scope), Matmul(spec.down, scope), spec.activation
        self._slice_tokens = scope.slice_tokens

    def __call__(self, x: Tensor, batch: Batch, read: bool = True) -> Tensor:
        if self._slice_tokens and len(x) > self._slice_tokens:
            return _Sliced.apply(x, self._whole, batch, self._slice_tokens, read)
        return self._whole(x, batch, read)

    def unread(self, x: Tensor, batch: Batch) -> Tensor:
        return self(x, batch, read=False)

    def _whole(self, x: Tensor, batch: Batch, read: bool) -> Tensor:
        return self.up.then(self.activation, self.down, x, batch, read)

    @property
    def float8_input(self) -> ScaleGuess | None:
        return None if self._slice_tokens else self.up.float8_input


class _Sliced(torch.autograd.Function):
    """Keeps only its input, and works each slice out again for its gradient (Mini-Sequence, arXiv 2407.15892)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Callable[..., Tensor], batch: Batch, tokens: int, read: bool) -> Tensor:
        ctx.layer, ctx.slices = layer, list(_slices(batch, len(x), tokens))
        ctx.save_for_backward(x)
        if not read:
            return unread(x, x.shape[1])
        output = torch.empty_like(x)
        for span, own in ctx.slices:
            output[span] = layer(x[span].detach(), own, read=True)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x,), x_gradient = ctx.saved_tensors, torch.empty_like(gradient)
        for span, own in ctx.slices:
            leaf = x[span].detach().requires_grad_()
            with torch.enable_grad():
                output = ctx.layer(leaf, own, read=False)
            x_gradient[span] = torch.autograd.grad(output, leaf, gradient[span])[0]
        return x_gradient, None, None, None, None


def _slices(batch: Batch, total: int, tokens: int) -> Iterator[tuple[slice, Batch]]:
    for start in range(0, total, tokens):
        span, noise = slice(start, start + tokens), batch.noise
        yield span, replace(batch, noise=noise and replace(noise, places=noise.places[span]))
