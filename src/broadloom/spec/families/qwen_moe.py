"""Qwen3-MoE: Qwen3's attention, with experts in all blocks or in some."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt

from broadloom.spec.families.base import Size
from broadloom.spec.families.mixture import Mixture
from broadloom.spec.layers import Attention, Router


class Qwen3Moe(Mixture):
    class_name = "Qwen3MoeForCausalLM"

    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    def attention(self, layer: int) -> Attention:
        bias, norms = self.attention_bias, self.head_norms(self.head_size)
        return replace(super().attention(layer), qkv_bias=bias, output_bias=bias, head_norms=norms)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def has_experts(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0

    def router(self) -> Router:
        return replace(super().router(), normalised=self.norm_topk_prob)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"sliding_window": self.window(0), "mlp_only_layers": self.mlp_only_layers or []}
