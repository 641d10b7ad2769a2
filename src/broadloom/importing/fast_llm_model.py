"""Fast-LLM's model: a pretrained one, or its description of a block as the config.json of a family."""

import math
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from broadloom.config.hub import model_folder
from broadloom.config.jsonfile import read_json
from broadloom.errors import ConfigError
from broadloom.importing.translation import Translation

MODEL = "model.base_model"
_BLOCKS = (f"{MODEL}.decoder.block", f"{MODEL}.transformer")
_ROPE_KEYS: dict[str, dict[str, tuple[str, float | None]]] = {
    "llama3": {
        "factor": ("scale_factor", 8.0),
        "low_freq_factor": ("low_frequency_factor", 1.0),
        "high_freq_factor": ("high_frequency_factor", 4.0),
        "original_max_position_embeddings": ("original_context_length", 8192),
    },
    "yarn": {
        "factor": ("scale_factor", 8.0),
        "attention_factor": ("attention_factor", None),
        "beta_fast": ("beta_fast", 32.0),
        "beta_slow": ("beta_slow", 1.0),
        "original_max_position_embeddings": ("original_context_length", 8192),
    },
}


def translate_model(t: Translation) -> None:
    path, layout = t.take("pretrained.path"), t.take("pretrained.format")
    if path is None:
        t.put("model.architecture", _architecture(t))
    elif layout in ("distributed", "fast_llm"):
        t.put("model.pretrained", path)
        t.note(
            "pretrained.format", "Convert it to a Hugging Face folder with Fast-LLM, and name that as model.pretrained."
        )
    elif t.take("pretrained.model_weights", bool, True):
        t.put("model.pretrained", path)
    else:
        t.put("model.architecture", read_json(model_folder(path) / "config.json"))
        t.put("model.tokenizer", path)
    t.drop("pretrained.model_weights", when=(True, "yes"))
    t.drop("pretrained.optimizer_state", when=(False, "no"))
    t.carry("model.tokenizer", "data.tokenizer.path", str)
    key = _in_block("mlp.auxiliary_loss_coefficient expert_auxiliary_loss_coefficient")
    if t.native and t.native.has_experts:
        t.carry("training.balance_loss", key, float, 0.01)


def _in_block(names: str) -> str:
    return " ".join(f"{block}.{name}" for block in _BLOCKS for name in names.split())


def _architecture(t: Translation) -> dict[str, Any]:
    """The config.json of the family that has this block. The defaults are Fast-LLM's."""
    if not t.sections(MODEL):
        raise ConfigError(MODEL, "is missing, and so is pretrained.path. One of them must describe the model.")
    if (
        t.take(f"{MODEL}.decoder.type", str, "fixed") != "fixed"
        or t.take(_in_block("mixer.type"), str, "attention") != "attention"
    ):
        raise ConfigError(MODEL, "only equal blocks with attention can be imported. Start from an export of the model.")
    hidden = t.take(f"{MODEL}.hidden_size {MODEL}.embeddings.hidden_size {_in_block('hidden_size')}", PositiveInt, 1024)
    heads = t.take(_in_block("mixer.heads num_attention_heads"), PositiveInt, 8)
    old = not t.sections(f"{MODEL}.decoder")
    vocabulary = " ".join(f"{MODEL}.{part}vocab_size" for part in ("embeddings.", "embeddings_layer.", ""))
    tied = ("tied_embedding_weight", "head.tied_weight", "output_layer.tied_weight", "tie_word_embeddings")
    sizes = {
        "vocab_size": t.take(vocabulary, int, 49152),
        "hidden_size": hidden,
        "intermediate_size": t.take(
            _in_block("mlp.intermediate_size ffn_hidden_size"), int, 4 * hidden if old else 4096
        ),
        "num_hidden_layers": t.take(f"{MODEL}.decoder.num_blocks {_in_block('num_layers')}", int, 12),
        "num_attention_heads": heads,
        "num_key_value_heads": t.take(_in_block("mixer.head_groups head_groups"), int, 1),
        "head_dim": t.take(_in_block("mixer.head_size kv_channels"), int, hidden // heads if old else 128),
        "max_position_embeddings": t.get("data.sequence_length"),
        "tie_word_embeddings": t.take(" ".join(f"{MODEL}.{name}" for name in tied), bool, old),
        "initializer_range": t.take(_in_block("init_method_std"), float, round(hidden**-0.5, 6)),
        "rope_parameters": _rope(t),
    }
    family = _family(t)
    return {"model_type": family.pop("model_type")} | sizes | family


def _family(t: Translation) -> dict[str, Any]:
    norm = t.take(_in_block("normalization.type"), str, "layer_norm")
    epsilon = t.take(_in_block("normalization.epsilon"), float, 1e-5)
    t.drop(f"{MODEL}.head.normalization {MODEL}.output_layer.normalization", when=(norm, epsilon))
    gated = t.take(_in_block("mlp.gated gated"), bool, False)
    activation = t.take(_in_block("mlp.activation activation_type"), str, "silu" if gated else "gelu")
    window = t.take(_in_block("mixer.window_size window_size"), int)
    biased = t.take(_in_block("mixer.add_linear_biases add_linear_biases"), Any, True)
    mlp_bias = t.take(_in_block("mlp.add_linear_biases add_linear_biases"), Any, True) in (True, "yes", "everywhere")
    *qkv, output = (
        t.take(_in_block(f"mixer.{name}_layer.bias.enabled"), bool, biased in (True, "yes", "everywhere", also))
        for name, also in (*((name, "only_attn_qkv") for name in ("query", "key", "value")), ("dense", True))
    )
    biases = {*qkv, output, mlp_bias}
    if (norm, gated, activation) == ("layer_norm", False, "gelu") and len(biases) == 1:
        return {"model_type": "starcoder2", "norm_epsilon": epsilon, "use_bias": output, "sliding_window": window}
    if (norm, gated, activation) == ("rms_norm", True, "silu"):
        keys = {"rms_norm_eps": epsilon}
        if biases == {False} and (experts := t.take(_in_block("mlp.experts num_experts"), int, 1)) > 1:
            t.take(_in_block("mlp.type"))
            chosen = t.take(_in_block("mlp.experts_per_token num_experts_per_token"), int, 1)
            keys |= {"num_local_experts": experts, "num_experts_per_tok": chosen, "sliding_window": window}
            return {"model_type": "mixtral"} | keys
        if biases == {False} and window:
            return {"model_type": "mistral", "sliding_window": window} | keys
        if not window and all(qkv) and not output and not mlp_bias:
            return {"model_type": "qwen2"} | keys
        if not window and len({*qkv, output}) == 1:
            return {"model_type": "llama", "attention_bias": output, "mlp_bias": mlp_bias} | keys
    raise ConfigError(
        MODEL,
        f"no family of models has this block, with {norm}, {'gated ' * gated}{activation} and these biases. "
        "Llama's has rms_norm and gated silu, and StarCoder2's has layer_norm and gelu.",
    )


def _rope(t: Translation) -> dict[str, Any]:
    def take(name: str, kind: Any, default: Any) -> Any:
        return t.take(_in_block(f"mixer.rotary.{name} rotary.{name}"), kind, default)

    kind = take("type", str, "default" if t.take(_in_block("use_rotary_embeddings"), bool) else "none")
    exponent = t.take(_in_block("rotary_embedding_scale"), Annotated[float, Field(gt=-100)], -math.log(1e4))
    if kind not in ("default", *_ROPE_KEYS):
        t.note(f"{MODEL}: rotary.type", "Positions are always rotary here, so the default rotation is used.")
        kind = "default"
    scaling = {ours: take(theirs, int | float, default) for ours, (theirs, default) in _ROPE_KEYS.get(kind, {}).items()}
    rope = {"rope_type": kind, "rope_theta": take("theta", float, round(math.exp(-exponent), 3))} | scaling
    return {name: value for name, value in rope.items() if value is not None}
