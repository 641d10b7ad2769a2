"""Qwen3.5: three layers of Gated DeltaNet to one of gated attention, with norms that scale by 1 + w."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from broadloom.errors import ConfigError
from broadloom.spec.families.base import RmsFamily, Size, kept_layer_types
from broadloom.spec.layers import Attention, Block, Branch, DeltaNet, Norm
from broadloom.spec.rope import rope_json

# These deal a head's pairs out to an image's axes. For text, all axes have the same position.
_IMAGE_KEYS = ("mrope_section", "mrope_interleaved")


class Qwen35(RmsFamily):
    class_name = "Qwen3_5ForCausalLM"
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.25}
    own_rope_keys = _IMAGE_KEYS
    partial_rope = True

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    full_attention_interval: Size = 4
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None

    def block(self, layer: int) -> Block:
        block = super().block(layer)
        return block if self.attends(layer) else replace(block, mixer=Branch(block.mixer.norm, self.delta_net()))

    def attends(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer : layer + 1] == ["full_attention"]

    def norm(self, name: str) -> Norm:
        return replace(super().norm(name), one_plus=True)

    def attention(self, layer: int) -> Attention:
        bias, norms = self.attention_bias, self.head_norms(self.head_size)
        return replace(super().attention(layer), qkv_bias=bias, output_bias=bias, head_norms=norms, gated=True)

    def delta_net(self) -> DeltaNet:
        heads, key_heads = self.linear_num_value_heads, self.linear_num_key_heads
        if heads % key_heads:
            raise ConfigError("linear_num_key_heads", f"is {key_heads}, but must divide the {heads} value heads.")
        sizes = heads, key_heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        return DeltaNet(self.hidden_size, *sizes, self.initializer_range, self.rms_norm_eps)

    def spelt_layer_types(self) -> list[Any]:
        return ["full_attention" if self.attends(n) else "linear_attention" for n in range(self.num_hidden_layers)]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"layer_types": self.spelt_layer_types()}

    def spelt_rope(self) -> dict[str, Any]:
        rope, own = self.rope_of(self.rope_parameters), self.rope_parameters.model_dump(include=set(_IMAGE_KEYS))
        own = {key: value for key, value in own.items() if value is not None}
        return rope_json(rope, **own) | {"partial_rotary_factor": rope.share}

    @classmethod
    def overridden(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return super().overridden(base, overrides) | kept_layer_types(base, overrides)
