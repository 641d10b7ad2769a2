"""Causal attention with rotary positions."""

from dataclasses import replace

import torch
from torch import Tensor

from broadloom import ops
from broadloom.attention import LocalStride
from broadloom.model.batch import Batch, Heads
from broadloom.model.layers.base import Layer, Scope
from broadloom.model.layers.linear import Matmul
from broadloom.model.layers.norm import gain_of
from broadloom.ops.quantised.float8 import ScaleGuess
from broadloom.spec import layers as specs


class Attention(Layer):
    def __init__(self, spec: specs.Attention, scope: Scope) -> None:
        self.spec, self.splits, self.norms = spec, scope.splits, None
        self.qkv, self.output = Matmul(spec.qkv, scope), Matmul(spec.output, scope)
        if spec.head_norms:
            (query, key), across = spec.head_norms, self.splits.tensor if spec.across_heads else None
            self.norms = ops.HeadNorms(gain_of(query, scope), gain_of(key, scope), query.eps, across)
        self.sinks = scope["self_attn.sinks"] if spec.sinks else None
        self.counts = self.splits.projected_heads(spec.heads, spec.kv_heads)
        layer, first = scope.unit.index - 1, self.splits.first_kv_head(spec.heads, spec.kv_heads)
        self.heads = Heads(
            layer, pattern_of(spec), spec.window, first, spec.kv_heads, spec.head_dim, spec.scale, spec.cap
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, gate = self._project(x, batch)
        q, k, v = map(self.splits.split_heads, (self._scale_queries(q, batch), k, self._norm_values(v)))
        mixed = self.splits.join_heads(batch.attend(self._heads_with_sinks(x), q, k, v))
        return self.output((mixed if gate is None else mixed * gate).flatten(1), batch)

    @property
    def float8_input(self) -> ScaleGuess | None:
        return self.qkv.float8_input

    def _project(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Queries and keys, normed and rotated, values, and the gates if there are any."""
        spec, (heads, kv_heads) = self.spec, self.counts
        if spec.rope and not (spec.gated or spec.keys_as_values):
            q, k, v = self.qkv.rotated_heads(x, batch, spec.rope, self.counts, self.norms)
            return q, k, v, None
        packed, gate = self._as_qkv(self.qkv(x, batch).unflatten(1, (-1, spec.head_dim)))
        if spec.rope:
            q, k, v = ops.split_and_rotate(packed.flatten(1), batch.rotation(spec.rope), heads, kv_heads, self.norms)
        else:
            q, k, v = packed.split([heads, kv_heads, kv_heads], 1)
        return q, k, v, gate

    def _as_qkv(self, packed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The matmul's heads as queries, then keys, then values. Qwen3.5 adds gates, and Gemma 4 lacks values."""
        (heads, kv_heads), gate = self.counts, None
        if self.spec.gated:
            pairs, rest = packed.split([2 * heads, 2 * kv_heads], 1)
            q, gate = pairs.unflatten(1, (heads, 2)).unbind(2)
            packed, gate = torch.cat([q, rest], 1), gate.sigmoid()
        if self.spec.keys_as_values:
            packed = torch.cat([packed, packed[:, heads:]], 1)
        return packed, gate

    def _scale_queries(self, q: Tensor, batch: Batch) -> Tensor:
        """Ministral 3's grow with the position."""
        if not (self.spec.query_growth and self.spec.rope):
            return q
        passed = batch.positions // self.spec.rope.original_positions
        return q * (1 + self.spec.query_growth * passed.log1p()).to(q.dtype)[:, None, None]

    def _norm_values(self, v: Tensor) -> Tensor:
        """As Gemma 4 does."""
        return torch.rms_norm(v, v.shape[2:], eps=self.norms.eps) if self.spec.normed_values and self.norms else v

    def _heads_with_sinks(self, x: Tensor) -> Heads:
        """gpt-oss has them. They are trained, so each pass takes them anew."""
        return replace(self.heads, sinks=self.splits.own_heads(self.sinks.tensor(x))) if self.sinks else self.heads


def pattern_of(spec: specs.Attention) -> LocalStride | None:
    return LocalStride.from_config(spec.sparse) if spec.sparse else None
