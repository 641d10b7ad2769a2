"""Between a Hugging Face config.json and an `Architecture`.

Inside this file a `ConfigError` names a key of config.json. The public functions add where that key came from.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from broadloom.config.adapters import read_adapter
from broadloom.config.hub import is_adapter_folder, model_folder
from broadloom.config.jsonfile import read_json
from broadloom.config.schema import ModelConfig, SparseAttentionConfig
from broadloom.errors import BroadloomError, ConfigError, NotNativeError, UnsupportedError, suggestion
from broadloom.spec.architecture import Architecture
from broadloom.spec.families import FAMILIES, Family
from broadloom.spec.families.base import typed
from broadloom.spec.families.keys import BOOKKEEPING_KEYS, NEUTRAL_VALUES
from broadloom.spec.families.multimodal import MULTIMODAL, inside, split_text, text_overrides
from broadloom.spec.layers import Attention
from broadloom.spec.quantization import is_nf4
from broadloom.spec.rope import ROPE_KEYS

logger = logging.getLogger(__name__)

# No other program knows this model type, so none can run an S2 model with dense attention by mistake.
SPARSE_TYPE = "broadloom_sparse"
SPARSE_VERSION = 1

_DROPOUTS = ("attention_dropout", "residual_dropout", "embedding_dropout", "resid_pdrop", "embd_pdrop")
_WINDOW_SWITCHES = {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}
# transformers derives layer_types from these, and saves the result.
_LAYER_KEYS = {"num_hidden_layers", "sliding_window", "full_attention_interval", *_WINDOW_SWITCHES}


def resolve_architecture(model: ModelConfig, vocabulary: int | None) -> Architecture:
    """The native model that a config asks for. `vocabulary` is the tokenizer's size, with the added special tokens."""
    path, base = base_config(model, vocabulary)
    with located(path, {}):
        base, sparse = split_sparse(base)
        base, outer = split_text(base)
    if outer:
        with located(path, model.architecture):
            model = model.model_copy(update={"architecture": text_overrides(model.architecture, outer)})
    sparse = model.sparse_attention or (None if "sparse_attention" in model.architecture else sparse)
    with located(path, model.architecture):
        config = _overridden(base, model.architecture)
        architecture = _architecture(config, sparse)
    refuse_dropout(model.architecture)
    _check_sparse(architecture)
    if model.architecture.get("sliding_window"):
        _warn_of_idle_window(architecture)
    if (rows := grown_vocabulary(architecture.vocab_size, model, vocabulary)) > architecture.vocab_size:
        grown = {"vocab_size": rows, "pad_token_id": architecture.settings["pad_token_id"]}
        architecture = _architecture(config | grown, sparse)
    return inside(architecture, outer) if outer else architecture


def architecture_from(config: Mapping[str, Any], origin: str | Path = "config.json") -> Architecture:
    with located(origin, {}):
        dense, sparse = split_sparse(config)
        text, outer = split_text(dense)
        architecture = _architecture(text, sparse)
    return inside(architecture, outer) if outer else architecture


def base_config(model: ModelConfig, vocabulary: int | None) -> tuple[Path | None, dict[str, Any]]:
    """The config.json that `model.architecture` is laid over, and its place."""
    if not model.pretrained and not model.architecture:
        raise ConfigError("model", "give model.pretrained, or model.architecture to start from scratch.")
    if not model.pretrained:
        return None, {"model_type": "llama", "vocab_size": vocabulary}
    folder = model_folder(model.pretrained)
    return folder / "config.json", read_config(folder)


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.exists() and is_adapter_folder(folder):
        adapter = read_adapter(folder)
        base = read_config(model_folder(adapter.require_base()))
        base.pop("quantization_config", None)  # with the adapter merged in, its weights are no longer NF4's
        return base | {"vocab_size": adapter.vocab_size} if adapter.vocab_size and "vocab_size" in base else base
    if not path.exists():
        raise BroadloomError(f"{folder} has no config.json, so it is neither a Hugging Face model nor a run folder.")
    config = read_json(path)
    if config.pop("auto_map", None):
        logger.warning("%s names code of its own in auto_map. That code is never run: model_type decides.", path)
    if config.get("model_type") == "mistral" and "full_attention" in (types := str(config.get("layer_types"))):
        config["model_type"] = "ministral" if "sliding_attention" in types else "mistral"  # as transformers reads it
    return config


def config_json(architecture: Architecture) -> dict[str, Any]:
    """The config.json of an export. Stray keys of the model's own config are handed on."""
    stale = {*ROPE_KEYS, "auto_map", "transformers_version", "_name_or_path", "sparse_attention", "per_layer_config"}
    stale.add("quantization_config")  # the export has the weights as they were unpacked
    config = {key: value for key, value in architecture.source.items() if key not in stale}
    config.update(architecture.settings)
    if architecture.outer:
        config.pop("architectures")
        config = {key: value for key, value in architecture.outer.items() if key not in stale} | {"text_config": config}
    if architecture.sparse is None:
        return config
    pattern = {"format_version": SPARSE_VERSION, "model_type": architecture.model_type}
    return config | {
        "model_type": SPARSE_TYPE,
        "architectures": ["BroadloomSparseForCausalLM"],
        "sparse_attention": pattern | architecture.sparse.model_dump(mode="json"),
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
    dense["architectures"] = [(MULTIMODAL.get(str(dense["model_type"])) or _family(dense)).class_name]
    settings = {key: value for key, value in pattern.items() if key not in ("format_version", "model_type")}
    return dense, typed(SparseAttentionConfig, settings, "sparse_attention.")


def dropouts(config: Mapping[str, Any]) -> list[str]:
    return [key for key in _DROPOUTS if config.get(key)]


def refuse_dropout(config: Mapping[str, Any]) -> None:
    """Dropout plays no part in scoring or sampling, so only training refuses a native model that asks for it."""
    if keys := dropouts(config):
        remedy = ", ".join(f"{key}: 0" for key in keys)
        raise ConfigError(
            f"model.architecture.{keys[0]}",
            f"this model has a dropout of {config[keys[0]]}, which isn't supported. "
            f"To train without it, add {{{remedy}}} to model.architecture.",
        )


def grown_vocabulary(rows: int, model: ModelConfig, vocabulary: int | None) -> int:
    """The embedding grows for added special tokens. A tokenizer that is too large without them is the wrong one."""
    if vocabulary is None or rows >= vocabulary:
        return rows
    if "vocab_size" in model.architecture:
        problem = f"is {rows:,}, but the tokenizer has {vocabulary:,} tokens. Raise it, or leave it out."
        raise ConfigError("model.architecture.vocab_size", problem)
    if rows + len(model.special_tokens) < vocabulary:
        raise ConfigError(
            "model.tokenizer",
            f"has {vocabulary:,} tokens, but the embedding of {model.pretrained} has {rows:,} rows. Use the model's "
            "own tokenizer, or set model.architecture.vocab_size to grow the embedding.",
        )
    return vocabulary


def embedding_rows(model: ModelConfig, vocabulary: int) -> int:
    """The size of any model's vocabulary, with no look at its layers."""
    configs = (model.architecture, base_config(model, vocabulary)[1])
    sizes = (
        part.get("vocab_size") for own in configs for part in (own.get("text_config"), own) if isinstance(part, dict)
    )
    return grown_vocabulary(next((size for size in sizes if isinstance(size, int)), vocabulary), model, vocabulary)


def laid_over(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keys over a model's own."""
    config = {**base, **overrides}
    if "layer_types" not in overrides and _LAYER_KEYS & set(overrides):
        config.pop("layer_types", None)
    return config


@contextmanager
def located(file: str | Path | None, overrides: Mapping[str, Any]) -> Iterator[None]:
    """Says of a key whether it came from the file or from `model.architecture`."""
    try:
        yield
    except ConfigError as error:
        # RoPE's settings are checked as `rope_parameters`, however the user spelt them.
        key, _, inner = error.key.partition(".")
        spellings = [inner, *ROPE_KEYS] if key == "rope_parameters" else [key]
        given = next((name for name in spellings if name in overrides), None)
        if given is None and file is not None:
            placed = BroadloomError(f"{file}: {error}")
        else:
            key = f"{given}.{inner}" if given and inner and inner != given else given or error.key
            placed = ConfigError(f"model.architecture.{key}", error.problem)
        if isinstance(error, UnsupportedError):
            placed = NotNativeError(str(placed))
            placed.reason = str(error)
        raise placed from None


def _overridden(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in laid_over(base, overrides).items() if key not in ROPE_KEYS}
    family = _family(config)
    known = {*family.model_fields, *ROPE_KEYS}
    for key, value in overrides.items():
        if key == "sparse_attention" and value is not None:
            raise ConfigError(key, "give the pattern as model.sparse_attention. Here, only `null` turns one off.")
        if key not in {*known, *BOOKKEEPING_KEYS, *NEUTRAL_VALUES, "sparse_attention", *base}:
            raise ConfigError(key, f"isn't a setting of a {config['model_type']} model.{suggestion(key, known)}")
    return config | family.overridden(base, overrides)


def _architecture(config: Mapping[str, Any], sparse: SparseAttentionConfig | None) -> Architecture:
    kind = _family(config)
    for key, neutral in NEUTRAL_VALUES.items():
        if key not in kind.model_fields and config.get(key) not in (None, *neutral) and not is_nf4(config[key]):
            if key == "quantization_config":
                raise ConfigError(key, "only NF4 is read. Use the model's unquantised weights, or NF4 ones.")
            raise ConfigError(key, f"{config[key]!r:.80} isn't supported in a {config['model_type']} model.")
    family = kind.read(config)
    if config.get("layer_types") not in (None, family.spelt_layer_types()):
        raise ConfigError("layer_types", f"a {family.model_type} model with these settings can't follow it.")
    return family.architecture(config, sparse)


def _family(config: Mapping[str, Any]) -> type[Family]:
    name = config.get("model_type")
    if not isinstance(name, str):
        raise ConfigError("model_type", "is missing." if name is None else f"should be text, not {name!r:.80}.")
    if name not in FAMILIES:
        raise UnsupportedError("model_type", f"{name!r:.80} has no native layers.")
    return FAMILIES[name]


def _check_sparse(architecture: Architecture) -> None:
    sparse, layers = architecture.sparse, architecture.layers
    if sparse and max(sparse.dense_layers, default=0) >= layers:
        problem = f"there is no layer {max(sparse.dense_layers)}. Use 0 to {layers - 1}."
        raise ConfigError("model.sparse_attention.dense_layers", problem)
    for attention in architecture.find(Attention):
        if sparse and sparse.dense_heads > attention.kv_heads:
            raise ConfigError("model.sparse_attention.dense_heads", f"the model has {attention.kv_heads} KV heads.")


def _warn_of_idle_window(architecture: Architecture) -> None:
    if not any(attention.window for attention in architecture.find(Attention)):
        switches = sorted({*_WINDOW_SWITCHES, "layer_types"} & architecture.settings.keys())
        logger.warning(
            f"model.architecture.sliding_window: has no effect, since no layer has a window. See {', '.join(switches)}."
        )
