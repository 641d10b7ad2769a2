"""Gemma: a norm on both sides of each branch, gated GELU, scaled embeddings, and mostly layers with a window."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field, PositiveFloat

from broadloom.spec.families.alternating import Alternating, TwoRopes
from broadloom.spec.families.base import TANH_GELU, Size
from broadloom.spec.layers import Attention, Block, Branch, Embedding, FeedForward, Head, Norm


class Gemma(Alternating):
    activations = TANH_GELU
    activation_key = "hidden_activation"

    vocab_size: Size = 262208  # published configs leave out what is the default
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    hidden_act: str = Field("gelu_pytorch_tanh", exclude=True)  # transformers doesn't read it
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None

    def block(self, layer: int) -> Block:
        norm = self.norm
        return Block(
            Branch(norm("input_layernorm"), self.attention(layer), norm("post_attention_layernorm")),
            Branch(norm("pre_feedforward_layernorm"), self.feed_forward(layer), norm("post_feedforward_layernorm")),
        )

    def norm(self, name: str) -> Norm:
        return replace(super().norm(name), one_plus=True)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def feed_forward(self, layer: int) -> FeedForward:
        return replace(super().feed_forward(layer), activation="geglu")

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.hidden_size**0.5)

    def head(self) -> Head:
        return replace(super().head(), cap=self.final_logit_softcapping)


class _ScaledScores(Gemma):
    query_pre_attn_scalar: Size | PositiveFloat = 256

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.query_pre_attn_scalar**-0.5)


class Gemma2(_ScaledScores):
    class_name = "Gemma2ForCausalLM"

    vocab_size: Size = 256000
    max_position_embeddings: Size = 8192
    attn_logit_softcapping: PositiveFloat | None = 50.0
    final_logit_softcapping: PositiveFloat | None = 30.0

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), cap=self.attn_logit_softcapping)


class Gemma3(_ScaledScores, TwoRopes):
    class_name = "Gemma3ForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 1e6}
    sliding_theta_key, sliding_theta = "rope_local_base_freq", 1e4

    max_position_embeddings: Size = 131072
    sliding_window_pattern: Size = 6
    rope_local_base_freq: float | None = None

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), head_norms=self.head_norms(self.head_size))
