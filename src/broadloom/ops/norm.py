"""The residual add and the norm that follows it, in one pass over memory."""

from typing import Any

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel
from broadloom.ops.quantised.float8 import ScaleGuess
from broadloom.ops.quantised.float8_norm import add_norm_in_float8
from broadloom.ops.recomputation import cheap
from broadloom.ops.standardising import norm_gradients, standardised
from broadloom.ops.weight import Gain, Weight


def add_norm(
    stream: Tensor,
    update: Tensor | None,
    weight: Gain,
    bias: Weight | None,
    eps: float,
    float8: ScaleGuess | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `stream + update` and its norm: RMSNorm without a bias, LayerNorm with one. All are [tokens, width].

    Go on with the returned stream even if there is no update, so that its gradient is added inside the kernel.
    If only FP8 products will read the norm, give their `float8` guess, and an RMSNorm is made in FP8 alone.
    """
    stream, normed = _AddNorm.apply(stream, update, weight, bias, eps, float8)

    def remake() -> Tensor:
        return add_norm_forward(stream.detach(), None, weight.data, None if bias is None else bias.data, eps)[1]

    return stream, cheap(normed, remake)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: Tensor,
        update: Tensor | None,
        weight: Gain,
        bias: Weight | None,
        eps: float,
        float8: ScaleGuess | None,
    ) -> tuple[Tensor, Tensor]:
        if float8 and bias is None:
            stream, normed = add_norm_in_float8(stream, update, weight, eps, float8)
        else:
            stream, normed = add_norm_forward(stream, update, weight.data, None if bias is None else bias.data, eps)
        ctx.weight, ctx.bias, ctx.eps, ctx.has_update = weight, bias, eps, update is not None
        ctx.save_for_backward(stream)
        ctx.set_materialize_grads(False)
        return stream, normed

    @staticmethod
    def backward(ctx: Any, stream_gradient: Tensor | None, normed_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (stream,) = ctx.saved_tensors
        weight, bias = ctx.weight, ctx.bias
        if normed_gradient is not None:
            stream_gradient, weight_gradient = add_norm_backward(
                stream,
                normed_gradient,
                stream_gradient,
                weight.data,
                ctx.eps,
                centred=bias is not None,
                trained=weight.grad is not None,
            )
            if weight_gradient is not None:
                weight.add_gradient(weight_gradient)
            if bias is not None:
                bias.add_column_sums(normed_gradient)
        return stream_gradient, stream_gradient if ctx.has_update else None, None, None, None, None


@has_kernel
def add_norm_forward(
    stream: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    if update is not None:
        stream = stream + update
    normed = standardised(stream, eps, centred=bias is not None)[0].mul_(weight)
    if bias is not None:
        normed += bias
    return stream, normed.to(stream.dtype)


@has_kernel
def add_norm_backward(
    stream: Tensor,
    normed_gradient: Tensor,
    stream_gradient: Tensor | None,
    weight: Tensor,
    eps: float,
    centred: bool,
    trained: bool,
) -> tuple[Tensor, Tensor | None]:
    gradient, weight_gradient = norm_gradients(stream, normed_gradient, weight, eps, centred)
    if stream_gradient is not None:
        gradient += stream_gradient
    return gradient.to(stream.dtype), weight_gradient if trained else None
