"""Splits the fused QKV product into heads, and applies rotary position embeddings (Su et al., arXiv 2104.09864)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from broadloom.comm.group import ALONE, Group
from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.standardising import norm_gradients, standardised
from broadloom.ops.weight import Gain


@dataclass(frozen=True)
class Rotation:
    """Each token's angles, fp32 [tokens, pairs]. Channel i turns with channel i + pairs, and any further ones stay."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class HeadNorms:
    """An RMSNorm over each query and key head, before the rotation."""

    query: Gain
    key: Gain
    eps: float
    across: Group | None = None  # if set, each norm spans all heads, which these ranks split


def split_and_rotate(
    qkv: Tensor, rotation: Rotation, heads: int, kv_heads: int, head_norms: HeadNorms | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn [tokens, (heads + 2 * kv_heads) * dim] into strided q, k and v of [tokens, their heads, dim].

    This uses up `qkv`: it is rotated in place, unless the head norms' backward pass needs it.
    """
    return _SplitAndRotate.apply(qkv, rotation, heads, kv_heads, head_norms)


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, rotation: Rotation, heads: int, kv_heads: int, norms: HeadNorms | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        qkv = qkv.detach().contiguous().unflatten(1, (heads + 2 * kv_heads, -1))
        query_key, value = qkv[:, : heads + kv_heads], qkv[:, heads + kv_heads :]
        rotated = query_key if norms is None else query_key.new_empty(query_key.shape)
        rotate(query_key, rotated, rotation, heads, norms)
        ctx.rotation, ctx.norms = rotation, norms
        ctx.save_for_backward(None if norms is None else query_key)
        return rotated[:, :heads], rotated[:, heads:], value

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        (query_key,) = ctx.saved_tensors
        packed, norm_gradient = unrotate_and_pack(query, key, value, ctx.rotation, query_key, ctx.norms)
        if norm_gradient is not None:
            ctx.norms.query.add_gradient(norm_gradient[0])
            ctx.norms.key.add_gradient(norm_gradient[1])
        return packed.flatten(1), None, None, None, None


def _turned(x: Tensor, rotation: Rotation, direction: int) -> Tensor:
    x = widened(x)
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    parts = [cos.shape[-1], cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]]
    turned = x * F.pad(torch.cat([cos, cos], -1), (0, parts[2]), value=1)
    (first, second, _), (turned_first, turned_second, _) = x.split(parts, -1), turned.split(parts, -1)
    turned_first.addcmul_(second, sin, value=-direction)
    turned_second.addcmul_(first, sin, value=direction)
    return turned


def _normed(x: Tensor, gain: Tensor, norms: HeadNorms) -> Tensor:
    vectors = x.flatten(1) if norms.across else x
    return standardised(vectors, norms.eps, ranks=norms.across or ALONE)[0].mul_(gain).view_as(x)


def _norm_gradients(x: Tensor, gradient: Tensor, gain: Tensor, norms: HeadNorms) -> tuple[Tensor, Tensor]:
    vectors = (x.flatten(1), gradient.flatten(1)) if norms.across else (x, gradient)
    x_gradient, gain_gradient = norm_gradients(*vectors, gain, norms.eps, ranks=norms.across or ALONE)
    return x_gradient.view_as(x), gain_gradient


@has_kernel
def rotate(query_key: Tensor, rotated: Tensor, rotation: Rotation, heads: int, norms: HeadNorms | None) -> None:
    if norms is not None:
        query, key = query_key[:, :heads], query_key[:, heads:]
        query_key = torch.cat([_normed(query, norms.query.data, norms), _normed(key, norms.key.data, norms)], 1)
    rotated.copy_(_turned(query_key, rotation, 1))


@has_kernel
def unrotate_and_pack(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, query_key: Tensor | None, norms: HeadNorms | None
) -> tuple[Tensor, Sequence[Tensor] | None]:
    """From the gradients of q, k and v, that of qkv and those of the two head norms."""
    query, key = _turned(query, rotation, -1), _turned(key, rotation, -1)
    norm_gradient = None
    if norms is not None and query_key is not None:
        heads = query.shape[1]
        query, query_norm = _norm_gradients(query_key[:, :heads], query, norms.query.data, norms)
        key, key_norm = _norm_gradients(query_key[:, heads:], key, norms.key.data, norms)
        norm_gradient = query_norm, key_norm
    return torch.cat([query.to(value.dtype), key.to(value.dtype), value], 1), norm_gradient
