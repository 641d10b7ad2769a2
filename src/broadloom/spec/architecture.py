"""A model's shape and mathematics, whatever its family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from broadloom.config.schema import SparseAttentionConfig


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    low_frequency_factor: float = 1.0  # llama3
    high_frequency_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # YaRN
    beta_slow: float = 1.0  # YaRN
    truncate: bool = True  # YaRN
    attention_factor: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class Names:
    """What a family's files call each layer. A block's names follow `block`."""

    embedding: str = "model.embed_tokens"
    block: str = "model.layers.{}"
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    output: str = "self_attn.o_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    feed_forward_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    final_norm: str = "model.norm"
    head: str = "lm_head"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int = 2048
    tied: bool = False
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Literal["swiglu", "gelu_tanh"] = "swiglu"
    qkv_bias: bool = False
    output_bias: bool = False
    feed_forward_bias: bool = False
    qk_norm: bool = False
    rope: Rope = Rope()
    window: int | None = None  # a query reads this many tokens, its own included
    windowed_layers: tuple[int, ...] = ()
    sparse: SparseAttentionConfig | None = None
    init_std: float = 0.02
    padding_token: int | None = None  # its embedding row gets no gradient, as in transformers
    names: Names = Names()
    source: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the config.json, for the export

    def window_of(self, layer: int) -> int | None:
        return self.window if layer in self.windowed_layers else None

    def is_sparse(self, layer: int) -> bool:
        return self.sparse is not None and layer not in self.sparse.dense_layers
