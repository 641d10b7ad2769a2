"""The model families, and the keys of their config.json. A new family is one more entry in `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from broadloom.spec.architecture import Names

Size = Annotated[int, Field(gt=0, lt=2**31)]
Layers = Annotated[int, Field(gt=0, le=10_000)]


class Settings(BaseModel):
    """The type of every key that some family reads."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    initializer_range: NonNegativeFloat = 0.02
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    norm_epsilon: PositiveFloat = 1e-5
    attention_bias: bool = False
    mlp_bias: bool = False
    use_bias: bool = True
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    max_window_layers: NonNegativeInt = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    attention_dropout: NonNegativeFloat | None = None
    residual_dropout: NonNegativeFloat | None = None
    embedding_dropout: NonNegativeFloat | None = None


# Fields of `Architecture`, and the key that sets each in every family.
COMMON_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_positions": "max_position_embeddings",
    "init_std": "initializer_range",
    "tied": "tie_word_embeddings",
}
DROPOUTS = ("attention_dropout", "residual_dropout", "embedding_dropout")
ACTIVATIONS = {"swiglu": ("silu", "swish"), "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")}
WINDOW_KEYS = {
    "never": (),
    "every_layer": ("sliding_window",),
    "by_layer": ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}


@dataclass(frozen=True)
class Family:
    class_name: str  # in transformers
    fields: Mapping[str, str]  # fields of `Architecture`, and the key that sets each
    fixed: Mapping[str, Any] = field(default_factory=dict)  # fields that the family always has
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where transformers' differ from those of `Settings`
    windows: Literal["never", "every_layer", "by_layer"] = "never"
    dropouts: tuple[str, ...] = ("attention_dropout",)

    @property
    def keys(self) -> set[str]:
        shared = {*COMMON_FIELDS.values(), "hidden_act", "pad_token_id"}
        return {*shared, *self.fields.values(), *WINDOW_KEYS[self.windows], *self.dropouts}


_RMS = {"norm_eps": "rms_norm_eps"}
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _RMS | _ATTENTION_BIAS | {"feed_forward_bias": "mlp_bias"}),
    "mistral": Family(
        "MistralForCausalLM",
        _RMS,
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        windows="every_layer",
    ),
    "qwen2": Family("Qwen2ForCausalLM", _RMS, fixed={"qkv_bias": True}, defaults=_QWEN, windows="by_layer"),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        _RMS | _ATTENTION_BIAS,
        fixed={"qk_norm": True},
        defaults=_QWEN | {"head_dim": 128},
        windows="by_layer",
    ),
    "starcoder2": Family(
        "Starcoder2ForCausalLM",
        {"norm_eps": "norm_epsilon"} | dict.fromkeys(("qkv_bias", "output_bias", "feed_forward_bias"), "use_bias"),
        fixed={"norm": "layer", "activation": "gelu_tanh", "names": Names(up="mlp.c_fc", down="mlp.c_proj")},
        defaults={
            "num_key_value_heads": 2,
            "hidden_act": "gelu_pytorch_tanh",
            "max_position_embeddings": 4096,
            "initializer_range": 0.018042,
            "tie_word_embeddings": True,
        },
        windows="every_layer",
        dropouts=DROPOUTS,
    ),
}

# Keys that change the mathematics in related models, with the values that leave it alone. A family that doesn't read
# such a key refuses any other value.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "mlp_type": ("default",),
    "no_rope_layers": (),
    "num_experts": (0, 1),
    "num_local_experts": (0, 1),
    "parallel_attn": (False,),
    "quantization_config": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
}

# transformers writes these into every config, so they turn up when a user pastes one. None reaches the mathematics.
BOOKKEEPING_KEYS = (
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "chunk_size_feed_forward",
    "dtype",
    "eos_token_id",
    "id2label",
    "is_llama_config",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "torch_dtype",
    "transformers_version",
    "use_cache",
)
