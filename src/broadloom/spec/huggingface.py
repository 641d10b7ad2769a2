"""Between a Hugging Face config.json and an `Architecture`.

Inside this file a `ConfigError` names a key of config.json. The public functions add where that key came from.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from broadloom.config.hub import model_folder
from broadloom.config.jsonfile import read_json
from broadloom.config.schema import ModelConfig, SparseAttentionConfig
from broadloom.errors import BroadloomError, ConfigError, suggestion
from broadloom.spec import families
from broadloom.spec.architecture import Architecture
from broadloom.spec.families import FAMILIES, Family, Settings
from broadloom.spec.rope import ROPE_KEYS, RopeSettings, gather_rope, override_rope, rope_from, rope_json

logger = logging.getLogger(__name__)

# No other program knows this model type, so none can run an S2 model with dense attention by mistake.
SPARSE_TYPE = "broadloom_sparse"
SPARSE_VERSION = 1

_Model = TypeVar("_Model", bound=BaseModel)


def resolve_architecture(model: ModelConfig, vocabulary: int | None) -> Architecture:
    """The model that a config asks for. `vocabulary` is the tokenizer's size, with the added special tokens."""
    path = model_folder(model.pretrained) / "config.json" if model.pretrained else None
    base = read_config(path.parent) if path else {"model_type": "llama", "vocab_size": vocabulary}
    with _located(path, {}):
        base, sparse = split_sparse(base)
        gather_rope(base)
    with _located(path, model.architecture):
        architecture = _architecture(_overridden(base, model.architecture))
    refuse_dropout(model.architecture)
    if "sparse_attention" in model.architecture:
        sparse = None
    architecture = replace(architecture, sparse=model.sparse_attention or sparse)
    _check_sparse(architecture)
    return _fitted(architecture, model, vocabulary or 0)


def architecture_from(config: Mapping[str, Any], origin: str | Path = "config.json") -> Architecture:
    with _located(origin, {}):
        dense, sparse = split_sparse(config)
        return replace(_architecture(dense), sparse=sparse)


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise BroadloomError(f"{folder} holds an adapter, not a whole model. Merge it into its base model first.")
    if not path.exists():
        raise BroadloomError(f"{folder} has no config.json, so it is neither a Hugging Face model nor a run folder.")
    config = read_json(path)
    if config.pop("auto_map", None):
        logger.warning("%s names code of its own in auto_map. That code is never run: model_type decides.", path)
    return config


def config_json(architecture: Architecture) -> dict[str, Any]:
    """The config.json of an export. Stray keys of the model's own config are handed on."""
    a, family = architecture, FAMILIES[architecture.model_type]
    stale = {*ROPE_KEYS, "auto_map", "transformers_version", "_name_or_path", "sparse_attention"}
    config = {key: value for key, value in a.source.items() if key not in stale}
    config |= {key: getattr(a, name) for name, key in {**families.COMMON_FIELDS, **family.fields}.items()}
    config |= rope_json(a.rope) | _window_json(a, family)
    config |= {"hidden_act": families.ACTIVATIONS[a.activation][0], "pad_token_id": a.padding_token}
    if a.sparse is None:
        return config | {"model_type": a.model_type, "architectures": [family.class_name]}
    pattern = {"format_version": SPARSE_VERSION, "model_type": a.model_type} | a.sparse.model_dump(mode="json")
    return config | {
        "model_type": SPARSE_TYPE,
        "architectures": ["BroadloomSparseForCausalLM"],
        "sparse_attention": pattern,
    }


def split_sparse(config: Mapping[str, Any]) -> tuple[dict[str, Any], SparseAttentionConfig | None]:
    """An export's config as that of its dense family, and its S2 pattern if it has one."""
    dense = dict(config)
    pattern = dense.pop("sparse_attention", None)
    if pattern is None and dense.get("model_type") != SPARSE_TYPE:
        return dense, None
    if not isinstance(pattern, dict) or pattern.get("format_version") != SPARSE_VERSION:
        raise ConfigError("sparse_attention", f"isn't in format version {SPARSE_VERSION}. Try a newer Broadloom.")
    dense["model_type"] = pattern.get("model_type")
    dense["architectures"] = [_family(dense).class_name]
    settings = {key: value for key, value in pattern.items() if key not in ("format_version", "model_type")}
    return dense, _typed(SparseAttentionConfig, settings, "sparse_attention.")


def refuse_dropout(config: Mapping[str, Any]) -> None:
    """Dropout plays no part in scoring or sampling, so only training refuses a model that asks for it."""
    if keys := [key for key in families.DROPOUTS if config.get(key)]:
        remedy = ", ".join(f"{key}: 0" for key in keys)
        raise ConfigError(
            f"model.architecture.{keys[0]}",
            f"this model has a dropout of {config[keys[0]]}, which isn't supported. "
            f"To train without it, add {{{remedy}}} to model.architecture.",
        )


@contextmanager
def _located(file: str | Path | None, overrides: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        # RoPE's settings are checked as `rope_parameters`, however the user spelt them.
        key, _, inner = error.key.partition(".")
        spellings = [inner, *ROPE_KEYS] if key == "rope_parameters" else [key]
        given = next((name for name in spellings if name in overrides), None)
        if given is None and file is not None:
            raise BroadloomError(f"{file}: {error}") from None
        key = f"{given}.{inner}" if given and inner and inner != given else given or error.key
        raise ConfigError(f"model.architecture.{key}", error.problem) from None


def _overridden(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in {**base, **overrides}.items() if key not in ROPE_KEYS}
    family = _family(config)
    known = {"model_type", *family.keys, *ROPE_KEYS}
    for key, value in overrides.items():
        if key == "sparse_attention" and value is not None:
            raise ConfigError(key, "give the pattern as model.sparse_attention. Here, only `null` turns one off.")
        if key not in {*known, *families.BOOKKEEPING_KEYS, *families.NEUTRAL_VALUES, "sparse_attention", *base}:
            raise ConfigError(key, f"isn't a setting of a {config['model_type']} model.{suggestion(key, known)}")
    # transformers derives layer_types from the other window keys, and saves the result.
    if "layer_types" not in overrides and {*families.WINDOW_KEYS["by_layer"], "num_hidden_layers"} & set(overrides):
        config.pop("layer_types", None)
    if overrides.get("sliding_window") and family.windows == "by_layer" and not config.get("use_sliding_window"):
        logger.warning("model.architecture.sliding_window has no effect without `use_sliding_window: true`.")
    return config | {"rope_parameters": override_rope(base, overrides)}


def _architecture(config: Mapping[str, Any]) -> Architecture:
    family = _family(config)
    for key, neutral in families.NEUTRAL_VALUES.items():
        if key not in family.keys and config.get(key) not in (None, *neutral):
            remedy = " Use the model's unquantised weights." if key == "quantization_config" else ""
            raise ConfigError(key, f"{config[key]!r:.80} isn't supported in a {config['model_type']} model.{remedy}")
    settings = _typed(Settings, {**family.defaults, **{key: config[key] for key in family.keys & set(config)}})
    fields = {name: getattr(settings, key) for name, key in {**families.COMMON_FIELDS, **family.fields}.items()}
    rope = _typed(RopeSettings, gather_rope(config), "rope_parameters.")
    window, windowed_layers = _window(settings, family)
    padding, size = settings.pad_token_id, settings.vocab_size
    architecture = Architecture(
        model_type=config["model_type"],
        **{**fields, **_heads(settings), **family.fixed},
        rope=rope_from(rope, settings.max_position_embeddings),
        window=window,
        windowed_layers=windowed_layers,
        padding_token=padding % size if padding is not None and -size <= padding < size else None,
        source=dict(config),
    )
    if settings.hidden_act not in (activations := families.ACTIVATIONS[architecture.activation]):
        raise ConfigError("hidden_act", f"{settings.hidden_act!r} isn't supported. This family uses {activations[0]}.")
    if config.get("layer_types") not in (None, _layer_types(architecture)):
        raise ConfigError("layer_types", f"a {architecture.model_type} model with these settings can't follow it.")
    return architecture


def _family(config: Mapping[str, Any]) -> Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        problem = "is missing" if name is None else f"{name!r:.80} isn't supported"
        raise ConfigError("model_type", f"{problem}. The supported families are {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def _typed(model: type[_Model], values: Mapping[str, Any], prefix: str = "") -> _Model:
    try:
        return model.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = f"{prefix}{error['loc'][0]}"
        if error["type"] == "missing":
            raise ConfigError(key, "is missing. Every model needs it.") from None
        raise ConfigError(key, f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}.") from None


def _heads(settings: Settings) -> dict[str, int]:
    heads, hidden = settings.num_attention_heads, settings.hidden_size
    kv_heads, head_dim = settings.num_key_value_heads or heads, settings.head_dim or hidden // heads
    if heads % kv_heads:
        raise ConfigError("num_key_value_heads", f"is {kv_heads}, but must divide num_attention_heads ({heads}).")
    if settings.head_dim is None and hidden % heads:
        raise ConfigError("num_attention_heads", f"is {heads}, but must divide hidden_size ({hidden}).")
    if head_dim % 2:
        key = "head_dim" if settings.head_dim else "num_attention_heads"
        raise ConfigError(key, f"gives heads of size {head_dim}, but RoPE needs an even size.")
    return {"kv_heads": kv_heads, "head_dim": head_dim}


def _window(settings: Settings, family: Family) -> tuple[int | None, tuple[int, ...]]:
    layers = tuple(range(settings.num_hidden_layers))
    if family.windows == "by_layer" and not settings.use_sliding_window:
        layers = ()
    elif settings.layer_types is not None:
        layers = tuple(layer for layer, kind in enumerate(settings.layer_types) if kind == "sliding_attention")
    elif family.windows == "by_layer":
        layers = layers[settings.max_window_layers :]
    return (settings.sliding_window, layers) if settings.sliding_window and layers else (None, ())


def _window_json(architecture: Architecture, family: Family) -> dict[str, Any]:
    values = {
        "sliding_window": architecture.window,
        "use_sliding_window": architecture.window is not None,
        "max_window_layers": min(architecture.windowed_layers, default=architecture.layers),
        "layer_types": _layer_types(architecture),
    }
    return {key: values[key] for key in families.WINDOW_KEYS[family.windows]}


def _layer_types(architecture: Architecture) -> list[str]:
    windows = map(architecture.window_of, range(architecture.layers))
    return ["sliding_attention" if window else "full_attention" for window in windows]


def _check_sparse(architecture: Architecture) -> None:
    sparse, layers = architecture.sparse, architecture.layers
    if sparse and max(sparse.dense_layers, default=0) >= layers:
        problem = f"there is no layer {max(sparse.dense_layers)}. Use 0 to {layers - 1}."
        raise ConfigError("model.sparse_attention.dense_layers", problem)
    if sparse and sparse.dense_heads > architecture.kv_heads:
        raise ConfigError("model.sparse_attention.dense_heads", f"the model has {architecture.kv_heads} KV heads.")


def _fitted(architecture: Architecture, model: ModelConfig, vocabulary: int) -> Architecture:
    """Grow the embedding for added special tokens. A tokenizer that is too large without them is the wrong one."""
    rows = architecture.vocab_size
    if rows >= vocabulary:
        return architecture
    if "vocab_size" in model.architecture:
        problem = f"is {rows:,}, but the tokenizer has {vocabulary:,} tokens. Raise it, or leave it out."
        raise ConfigError("model.architecture.vocab_size", problem)
    if rows + len(model.special_tokens) < vocabulary:
        raise ConfigError(
            "model.tokenizer",
            f"has {vocabulary:,} tokens, but the embedding of {model.pretrained} has {rows:,} rows. Use the model's "
            "own tokenizer, or set model.architecture.vocab_size to grow the embedding.",
        )
    return replace(architecture, vocab_size=vocabulary)
