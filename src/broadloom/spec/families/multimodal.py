"""Folders in which a native text model sits beside a vision tower. Its keys are then under `text_config`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from broadloom.errors import ConfigError, UnsupportedError
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Embedding, Head
from broadloom.spec.parameters import Parameter

_TEXT = "model.language_model."
_LLAVA_PREFIXES = ((_TEXT, "language_model.model."), ("lm_head.", "language_model.lm_head."))
# The whole model's value of these is the text model's too.
_SHARED_KEYS = ("tie_word_embeddings", "quantization_config")


class Multimodal(NamedTuple):
    class_name: str
    text_type: str  # unless `text_config` names another
    file_prefixes: tuple[tuple[str, str], ...] = ()


MULTIMODAL = {
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", "gemma3_text", _LLAVA_PREFIXES),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Multimodal("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", "mistral", _LLAVA_PREFIXES),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}


def split_text(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The text model's config, and the rest if there is any."""
    if not isinstance(name := config.get("model_type"), str) or name not in MULTIMODAL:
        return dict(config), None
    outer = dict(config)
    if not isinstance(text := outer.pop("text_config", None), dict):
        raise ConfigError("text_config", f"should be a mapping of the text model's settings, not {text!r:.80}.")
    shared = {key: outer[key] for key in _SHARED_KEYS if outer.get(key) is not None}
    return {"model_type": MULTIMODAL[name].text_type} | text | shared, outer


def text_overrides(overrides: Mapping[str, Any], outer: Mapping[str, Any]) -> dict[str, Any]:
    """They may be given under `text_config` or beside it."""
    text = dict(overrides)
    if not isinstance(nested := text.pop("text_config", {}), dict):
        raise ConfigError("text_config", f"should be a mapping, not {nested!r:.80}.")
    for key in overrides.keys() & outer.keys() - {*_SHARED_KEYS, "pad_token_id", "initializer_range"}:
        if text.pop(key) != outer[key]:
            raise UnsupportedError(key, "isn't a setting of the text model, and native layers change no other.")
    return text | nested


def inside(text: Architecture, outer: Mapping[str, Any]) -> Architecture:
    """The text model under the names that it has in the whole one."""

    def renamed(name: str) -> str:
        return _TEXT + name.removeprefix("model.") if name.startswith("model.") else name

    def table(parameter: Parameter) -> Parameter:
        return replace(parameter, name=renamed(parameter.name))

    embedding, head, kind = text.embedding, text.head, MULTIMODAL[outer["model_type"]]
    assert isinstance(embedding, Embedding) and isinstance(head, Head)
    return replace(
        text,
        model_type=outer["model_type"],
        embedding=replace(embedding, table=table(embedding.table)),
        head=replace(head, table=table(head.table), norm=replace(head.norm, name=renamed(head.norm.name))),
        block_names=tuple(map(renamed, text.block_names)),
        file_prefixes=kind.file_prefixes,
        outer={**outer, "architectures": [kind.class_name], "tie_word_embeddings": text.tied},
    )
