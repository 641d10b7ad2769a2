"""Gemma 4: its full-attention layers have wider heads, turn only their fastest pairs, and may use keys as values.

The small sizes hand keys and per-layer inputs from layer to layer, and one size has experts. Those aren't native.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeInt

from broadloom.errors import ConfigError, UnsupportedError
from broadloom.spec.families.alternating import TwoRopes
from broadloom.spec.families.base import Size
from broadloom.spec.families.gemma import Gemma
from broadloom.spec.layers import Attention, Block, Norm
from broadloom.spec.parameters import Parameter
from broadloom.spec.rope import rope_from

_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_NOT_NATIVE = {
    "hidden_size_per_layer_input": "inputs for each layer",
    "num_kv_shared_layers": "keys and values that layers share",
    "enable_moe_block": "experts beside a dense feed-forward part",
}


class Gemma4(Gemma, TwoRopes):
    class_name = "Gemma4ForCausalLM"
    sliding_theta = 1e4
    partial_rope = True

    vocab_size: Size = 262144
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["vision"] | None = None  # text stays causal
    hidden_size_per_layer_input: NonNegativeInt = 256
    num_kv_shared_layers: NonNegativeInt = 0
    enable_moe_block: bool = False
    # These matter only with one of the three above, or are read as the two global keys.
    vocab_size_per_layer_input: Any = Field(None, exclude=True)
    use_double_wide_mlp: Any = Field(None, exclude=True)
    num_experts: Any = Field(None, exclude=True)
    top_k_experts: Any = Field(None, exclude=True)
    moe_intermediate_size: Any = Field(None, exclude=True)
    per_layer_config: Any = Field(None, exclude=True)

    def block(self, layer: int) -> Block:
        return replace(super().block(layer), scalar=Parameter("layer_scalar", (1,), "buffer", scale=1.0, frozen=True))

    def norm(self, name: str) -> Norm:
        return replace(super().norm(name), one_plus=False)

    def slides(self, layer: int) -> bool:
        return layer % 6 != 5 and layer < self.num_hidden_layers - 1

    def attention(self, layer: int) -> Attention:
        attention = replace(super().attention(layer), scale=1.0, normed_values=True)
        if attention.window:
            return replace(attention, head_norms=self.head_norms(self.head_size))
        size, shared = self.global_head_dim, self.attention_k_eq_v
        if self.num_attention_heads % (kv_heads := (shared and self.num_global_key_value_heads) or self.kv_heads):
            raise ConfigError("num_global_key_value_heads", f"is {kv_heads}, but must divide num_attention_heads.")
        rope, norms = rope_from(self.rope_parameters, size, self.max_position_embeddings), self.head_norms(size)
        return replace(attention, head_dim=size, kv_heads=kv_heads, rope=rope, head_norms=norms, keys_as_values=shared)

    def spelt_rope(self) -> dict[str, Any]:
        return {"rope_parameters": super().spelt_rope()["rope_parameters"]}  # it has no older spelling

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Any:
        for key, feature in _NOT_NATIVE.items():
            if config.get(key, cls.model_fields[key].default):
                raise UnsupportedError(key, f"native layers have no {feature}.")
        if isinstance(types := config.get("layer_types"), list) and types[-1:] == ["sliding_attention"]:
            raise UnsupportedError("layer_types", "ends with a window, which transformers takes away.")
        return super().read(_spelt_out(config))

    @classmethod
    def overridden(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in _spelt_out(base).items() if "global" in key and key not in overrides}
        changes = super().overridden(_spelt_out(base), overrides) | own
        if "layer_types" in changes:
            changes["layer_types"][-1:] = ["full_attention"]
        return changes | {"per_layer_config": overrides.get("per_layer_config")}


class Gemma4Unified(Gemma4):
    """The 12B size is a type of its own, with the same text layers."""

    class_name = "Gemma4UnifiedForCausalLM"

    max_position_embeddings: Size = 262144
    sliding_window: Size | None = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: NonNegativeInt = 0


def _spelt_out(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers saves the two global keys as an entry of `per_layer_config` for each full-attention layer."""
    config = {**config, "rope_parameters": config.get("rope_parameters") or _ROPES}
    if (layers := config.pop("per_layer_config", None)) is None:
        return config
    types = config.get("layer_types")
    full = [str(n) for n, kind in enumerate(types if isinstance(types, list) else ()) if kind == "full_attention"]
    own: Any = next(iter(layers.values()), {}) if isinstance(layers, dict) else None
    usual = isinstance(own, dict) and set(own) <= {"head_dim", "num_key_value_heads"}
    if not usual or (layers and {str(n).lstrip("0") or "0": x for n, x in layers.items()} != dict.fromkeys(full, own)):
        raise UnsupportedError("per_layer_config", "native layers only give all full-attention layers other heads.")
    size = own.get("head_dim", config.get("head_dim", 256))
    return config | {"global_head_dim": size, "num_global_key_value_heads": own.get("num_key_value_heads")}
