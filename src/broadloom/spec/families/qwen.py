"""Qwen2, with biases on QKV, and Qwen3, with a norm over each head. Their later layers may have a window."""

from dataclasses import replace
from typing import Any

from pydantic import NonNegativeInt

from broadloom.spec.families.base import LayerTypes, RmsFamily, Size
from broadloom.spec.layers import Attention


class _Qwen(RmsFamily):
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: NonNegativeInt = 28
    layer_types: LayerTypes | None = None

    def window(self, layer: int) -> int | None:
        types = self.layer_types
        slides = layer >= self.max_window_layers if types is None else types[layer : layer + 1] == ["sliding_attention"]
        return self.sliding_window if self.use_sliding_window and slides else None

    def settings(self) -> dict[str, Any]:
        windowed = [layer for layer in range(self.num_hidden_layers) if self.window(layer)]
        return super().settings() | {
            "sliding_window": self.sliding_window if windowed else None,
            "use_sliding_window": bool(windowed),
            "max_window_layers": min(windowed, default=self.num_hidden_layers),
            "layer_types": self.spelt_layer_types(),
        }


class Qwen2(_Qwen):
    class_name = "Qwen2ForCausalLM"

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True)


class Qwen3(_Qwen):
    class_name = "Qwen3ForCausalLM"

    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self, layer: int) -> Attention:
        bias, norms = self.attention_bias, self.head_norms(self.head_size)
        return replace(super().attention(layer), qkv_bias=bias, output_bias=bias, head_norms=norms)
