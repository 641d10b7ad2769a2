"""Causal attention with rotary positions."""

from torch import Tensor

from broadloom import ops
from broadloom.attention import LocalStride
from broadloom.model.batch import Batch, Heads
from broadloom.model.layers.base import Layer, Scope
from broadloom.model.layers.linear import Matmul
from broadloom.model.layers.norm import gain_of
from broadloom.ops.float8 import ScaleGuess
from broadloom.spec import layers as specs


class Attention(Layer):
    def __init__(self, spec: specs.Attention, scope: Scope) -> None:
        self.qkv, self.output = Matmul(spec.qkv, scope), Matmul(spec.output, scope)
        self.rope, self.splits, self.norms = spec.rope, scope.splits, None
        if spec.head_norms:
            query, key = spec.head_norms
            self.norms = ops.HeadNorms(gain_of(query, scope), gain_of(key, scope), query.eps)
        self.counts = self.splits.projected_heads(spec.heads, spec.kv_heads)
        first = self.splits.first_kv_head(spec.heads, spec.kv_heads)
        self.heads = Heads(
            scope.unit.index - 1, pattern_of(spec), spec.window, first, spec.kv_heads, spec.head_dim, spec.scale
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = map(self.splits.split_heads, self.qkv.rotated_heads(x, batch, self.rope, self.counts, self.norms))
        mixed = self.splits.join_heads(batch.attend(self.heads, q, k, v))
        return self.output(mixed.flatten(1), batch)

    @property
    def float8_input(self) -> ScaleGuess | None:
        return self.qkv.float8_input


def pattern_of(spec: specs.Attention) -> LocalStride | None:
    return LocalStride.from_config(spec.sparse) if spec.sparse else None
