"""Qwen's mixtures: Qwen3-MoE, and the hybrids Qwen3.5-MoE and Qwen3-Next, which add a shared expert."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt

from broadloom.spec.families.base import Size
from broadloom.spec.families.mixture import Mixture
from broadloom.spec.families.qwen3_5 import Qwen35
from broadloom.spec.layers import Attention, DeltaNet, Experts, Router


class _Spaced(Mixture):
    """Experts in all blocks or in some."""

    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[NonNegativeInt] | None = None

    def has_experts(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0

    def router(self) -> Router:
        return replace(super().router(), normalised=self.norm_topk_prob)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"mlp_only_layers": self.mlp_only_layers or []}


class Qwen3Moe(_Spaced):
    class_name = "Qwen3MoeForCausalLM"

    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    moe_intermediate_size: Size = 768

    def attention(self, layer: int) -> Attention:
        bias, norms = self.attention_bias, self.head_norms(self.head_size)
        return replace(super().attention(layer), qkv_bias=bias, output_bias=bias, head_norms=norms)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"sliding_window": self.window(0)}


class Qwen35Moe(Mixture, Qwen35):
    class_name = "Qwen3_5MoeForCausalLM"
    count_keys = ("num_experts",)
    default_count = 256

    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def experts(self) -> Experts:
        shared = self.shared_expert("mlp.shared_expert", self.shared_expert_intermediate_size)
        return replace(super().experts(), shared=shared, shared_gate="mlp.shared_expert_gate.weight")


class Qwen3Next(Qwen35Moe, _Spaced):
    class_name = "Qwen3NextForCausalLM"
    default_count = 512

    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True

    def delta_net(self) -> DeltaNet:
        return replace(super().delta_net(), by_key_head=True)
