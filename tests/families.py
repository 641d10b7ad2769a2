"""Tiny models of transformers' families, made by shrinking each one's default config."""

import copy
import functools

FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "llama4_text", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    *("qwen3_next", "gemma2", "gemma3_text", "gemma4_text", "phi3", "ministral", "ministral3", "mixtral", "gpt_oss"),
    *("deepseek_v3", "glm4", "glm4_moe", "olmo2", "olmo3", "smollm3", "granite", "cohere2", "lfm2", "nemotron_h"),
    *("falcon", "gpt2", "gpt_neox", "qwen2_5_vl"),
)
VOCABULARY = 259

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_blocks"
# The value that each of these keys shrinks to, where the default config sets it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size n_inner d_ff dff "
    "decoder_ffn_dim encoder_ffn_dim dim_ff d_inner",
    32: "hidden_size n_embd d_model emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "out_hidden_size vision_output_dim projection_dim output_proj_dims",
    24: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size",
    16: "head_dim global_head_dim swa_head_dim v_head_dim q_lora_rank kv_lora_rank o_lora_rank mamba_head_dim "
    "mamba_d_head index_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim rotary_dim "
    "hidden_size_per_layer_input ssm_state_size state_size mamba_d_state",
    5: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads "
    "mamba_num_heads mamba_n_heads chunk_size mamba_chunk_size index_n_heads index_topk",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token moe_k moe_topk n_group "
    "n_groups num_expert_groups",
    1: "topk_group first_k_dense_replace",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
# Some default configs leave these unset, though their models need them.
_REQUIRED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_key_value_heads": 2}
_REQUIRED |= {"head_dim": 8, "is_decoder": True}
_TOKENS = {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258}

_SLIDING_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"]}
# What shrinking can't know: sizes that depend on each other, and kinds of layer that the default config lacks.
_OVERRIDES = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "intermediate_size": 48,
        "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
    },
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_text": {
        "num_hidden_layers": 2,
        "layer_types": ["chunked_attention", "full_attention"],
        "no_rope_layers": [1, 0],
        "moe_layers": [1],
    },
    "ministral": {"head_dim": 16, **_SLIDING_THEN_FULL},
    "xmod": {"default_language": "en_XX"},
    "qwen2_5_vl": {
        "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}},
        "vision_config": {"window_size": 56, "fullatt_block_indexes": [1]},
    },
}


def tiny_config(model_type):
    """The keys of a config.json. What they leave out is the family's default, or follows from them."""
    return copy.deepcopy(_tiny_config(model_type))


def tiny_model(model_type, seed=0, **changes):
    """The family's model with a language head, in float32, with seeded weights."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**tiny_config(model_type) | changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return auto_class(config).from_config(config, dtype=torch.float32)


def auto_class(config):
    import transformers

    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText


@functools.cache
def _tiny_config(model_type):
    import transformers

    config = _shrink(transformers.AutoConfig.for_model(model_type).to_dict()) | {"model_type": model_type}
    for key, value in _OVERRIDES.get(model_type, {}).items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    return config


def _shrink(default):
    tiny = _shrink_depth(default)
    for key, value in default.items():
        nested = isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config"
        if nested and (inner := _shrink(value)):
            tiny[key] = inner | {name: value[name] for name in ("model_type",) if value.get(name)}
        elif key in _TOKENS:
            tiny[key] = _TOKENS[key]
        elif key in _SIZE_OF and type(value) is int and value > 0:
            tiny[key] = min(value, _SIZE_OF[key])
        elif key in _REQUIRED and not value:
            tiny[key] = _REQUIRED[key]
        elif key.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
            tiny[key] = 255 - sum(name.endswith(("_token_id", "_token_index")) for name in tiny)
        elif any(word in key for word in ("drop", "jitter")) and type(value) is float:
            tiny[key] = 0.0
    if default.get("head_dim") and _heads_follow_from_other_sizes(default):
        tiny["head_dim"] = 8
    if "kv_lora_rank" in tiny and "num_key_value_heads" in tiny:
        tiny["num_key_value_heads"] = 4  # Latent attention has no groups of heads.
    return tiny


def _heads_follow_from_other_sizes(default):
    width = default["head_dim"] * (default.get("num_attention_heads") or 0)
    return "qk_rope_head_dim" in default or width == default.get("hidden_size")


def _shrink_depth(default):
    """Two layers, or one of each kind that the lists with an entry for each layer show."""
    keys = [key for key in _DEPTHS.split() if type(default.get(key)) is int]
    depth = default[keys[0]] if keys else len(default.get("layers_block_type") or ())
    lists = {key: value for key, value in default.items() if isinstance(value, list) and len(value) == depth > 0}
    lists = {key: value for key, value in lists.items() if "layer" in key or depth > 8}
    lists = {key: value for key, value in lists.items() if value != list(range(depth))}
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
    layers = sorted(kinds.index(kind) for kind in set(kinds))[:4]
    layers *= 2 if len(layers) == 1 else 1
    return dict.fromkeys(keys, len(layers)) | {key: [value[i] for i in layers] for key, value in lists.items()}
