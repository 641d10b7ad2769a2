"""OLMo 2: norms after each branch and across all heads. OLMo 3 gives three layers in four a window."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveFloat

from broadloom.spec.families.alternating import TwoRopes
from broadloom.spec.families.base import RmsFamily
from broadloom.spec.layers import Attention, Block, Branch


class Olmo2(RmsFamily):
    class_name = "Olmo2ForCausalLM"

    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 1
    attention_bias: bool = False

    def block(self, layer: int) -> Block:
        return Block(
            Branch(None, self.attention(layer), self.norm("post_attention_layernorm")),
            Branch(None, self.feed_forward(layer), self.norm("post_feedforward_layernorm")),
        )

    def attention(self, layer: int) -> Attention:
        query, key = (
            replace(self.norm(f"self_attn.{name}"), width=heads * self.head_size, heads=heads)
            for name, heads in (("q_norm", self.num_attention_heads), ("k_norm", self.kv_heads))
        )
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, output_bias=bias, head_norms=(query, key))


class Olmo3(Olmo2, TwoRopes):
    class_name = "Olmo3ForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 5e5}
    sliding_theta = 5e5

    def slides(self, layer: int) -> bool:
        return layer % 4 != 3
