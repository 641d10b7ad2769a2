"""Llama, and Mistral, which adds a window to it."""

from dataclasses import replace

from broadloom.spec.families.base import RmsFamily, Size
from broadloom.spec.layers import Attention, FeedForward


class Llama(RmsFamily):
    class_name = "LlamaForCausalLM"

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def feed_forward(self, layer: int) -> FeedForward:
        return replace(super().feed_forward(layer), bias=self.mlp_bias)


class Mistral(RmsFamily):
    class_name = "MistralForCausalLM"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    def window(self, layer: int) -> int | None:
        return self.sliding_window
