"""Splits the fused QKV product into heads, and applies rotary position embeddings (Su et al., arXiv 2104.09864)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from broadloom.ops.dispatch import has_kernel, widened
from broadloom.ops.standardising import norm_gradients, standardised
from broadloom.ops.weight import Gain


@dataclass(frozen=True)
class Rotation:
    """Each token's angles, fp32 [tokens, dim / 2]. Channel i turns with channel i + dim / 2, as in transformers."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class HeadNorms:
    """An RMSNorm over each query and key head, before the rotation."""

    query: Gain
    key: Gain
    eps: float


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
    first, second = x.chunk(2, -1)
    turned = x * torch.cat([cos, cos], -1)
    turned_first, turned_second = turned.chunk(2, -1)
    turned_first.addcmul_(second, sin, value=-direction)
    turned_second.addcmul_(first, sin, value=direction)
    return turned


@has_kernel
def rotate(query_key: Tensor, rotated: Tensor, rotation: Rotation, heads: int, norms: HeadNorms | None) -> None:
    if norms is not None:
        query_key, _ = standardised(query_key, norms.eps)
        query_key[:, :heads] *= norms.query.data
        query_key[:, heads:] *= norms.key.data
    rotated.copy_(_turned(query_key, rotation, 1))


@has_kernel
def unrotate_and_pack(
    query: Tensor, key: Tensor, value: Tensor, rotation: Rotation, query_key: Tensor | None, norms: HeadNorms | None
) -> tuple[Tensor, Tensor | None]:
    """From the gradients of q, k and v, that of qkv and those of the two head norms, [2, dim]."""
    query, key = _turned(query, rotation, -1), _turned(key, rotation, -1)
    norm_gradient = None
    if norms is not None and query_key is not None:
        heads = query.shape[1]
        query, query_norm = norm_gradients(query_key[:, :heads], query, norms.query.data, norms.eps)
        key, key_norm = norm_gradients(query_key[:, heads:], key, norms.key.data, norms.eps)
        norm_gradient = torch.stack([query_norm, key_norm])
    return torch.cat([query.to(value.dtype), key.to(value.dtype), value], 1), norm_gradient
