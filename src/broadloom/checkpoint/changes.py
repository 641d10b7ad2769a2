"""What differs between a checkpoint and the run that is about to go on from it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from broadloom.checkpoint.manifest import RunSettings
from broadloom.checkpoint.reading import Checkpoint
from broadloom.config import Config
from broadloom.spec.architecture import Architecture
from broadloom.spec.families.keys import BOOKKEEPING_KEYS
from broadloom.spec.huggingface import architecture_from, config_json, read_config
from broadloom.spec.parameters import Parameter

# With any of these changed, the steps so far and the steps to come would belong to different runs.
_FIXED_KEYS = (
    "objective",
    "seed",
    "training.batch_size",
    "data.sequence_length",
    "model.lora",
    "model.quantize",
    "optimizer.name",
)
_MEANING_KEYS = ("model.lora.alpha", "model.lora.rslora", "optimizer.name")  # what the stored state stands for
_FREE_KEYS = ("model.lora.dropout",)
# Keys of config.json that don't reach the mathematics of a trained model, or that repeat another key.
_IDLE_ARCHITECTURE = ("max_position_embeddings", "initializer_range", "architectures", "rope_theta", "rope_scaling")
_FINGERPRINTED = {
    "data.train": "the training rows aren't the same: the files, their weights or how they are tokenised changed",
    "model.tokenizer": "the vocabulary changed",
    "model.pretrained": "these are other weights",
    "model=": "this is another model, or it has other weights than the run began with",
    "objective=": "this is another loss function",
    "distill.teacher": "this is another teacher, or its weights have changed",
}


@dataclass(frozen=True)
class Changes:
    settings: dict[str, str]  # by config key: the old and the new value
    architecture: dict[str, str]
    contents: dict[str, str]  # by the config key that points at what changed
    parameters: list[str]

    def against_resuming(self) -> list[str]:
        fixed = {k: v for k, v in self.settings.items() if k.startswith(_FIXED_KEYS) and k not in _FREE_KEYS}
        contents = {
            key: f"{cause} ({self.settings[key]})" if key in self.settings else cause
            for key, cause in self.contents.items()
        }
        return _lines(self.architecture | fixed | contents) or self.parameters

    def against_branching(self) -> list[str]:
        """A branch may change the data and the mathematics, as long as the stored state still means the same."""
        meanings = {key: change for key, change in self.settings.items() if key in _MEANING_KEYS}
        tokenizer = {key: cause for key, cause in self.contents.items() if key == "model.tokenizer"}
        return _lines(meanings | tokenizer) + self.parameters

    def summary(self, without: tuple[str, ...] = ()) -> str:
        return "; ".join(_lines({key: change for key, change in self.settings.items() if key not in without}))


def compare(
    checkpoint: Checkpoint, setup: RunSettings, architecture: Architecture, parameters: tuple[Parameter, ...]
) -> Changes:
    old = checkpoint.manifest.setup
    settings = dict(_differences(_settings(old), _settings(setup), ""))
    shape = dict(_differences(*_mathematics(checkpoint, architecture), "model.architecture."))
    contents = {key: cause for key, cause in _FINGERPRINTED.items() if not _same_content(old, setup, key)}
    differences = _parameter_differences(checkpoint, parameters)
    other_base = "model.pretrained" in contents if old.base else "seed" in settings
    if checkpoint.manifest.borrows and other_base:
        differences.append("model.pretrained: the checkpoint leaves its frozen weights to another model")
    return Changes(settings, shape, contents, differences)


def _same_content(old: RunSettings, new: RunSettings, key: str) -> bool:
    before, after = old.fingerprints.get(key), new.fingerprints.get(key)
    return after.startswith(before) if before and after else before == after  # older fingerprints are shorter


def _settings(setup: RunSettings) -> dict[str, Any]:
    config = setup.config
    with suppress(ValidationError):  # keys that came with a later release count as having had their default
        config = Config.model_validate(config).model_dump(mode="json")
    return {key: value for key, value in config.items() if key != "output"}


def _mathematics(checkpoint: Checkpoint, architecture: Architecture) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint's config.json and this run's, as the layers that are about to run read them."""
    saved = read_config(checkpoint.folder)
    if architecture.is_native:
        models = architecture_from(saved, checkpoint.folder / "config.json"), architecture
        configs = [config_json(replace(model, source={}, outer=None)) for model in models]
    else:
        configs = [architecture.modules.spelt_out(config) for config in (saved, architecture.settings)]
    idle = {*_IDLE_ARCHITECTURE, *BOOKKEEPING_KEYS}
    old, new = ({key: value for key, value in config.items() if key not in idle} for config in configs)
    return old, new


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield prefix + key, f"{_shown(before)} -> {_shown(after)}"


def _shown(value: Any) -> str:
    def without_blanks(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: inner for key, inner in item.items() if inner not in (None, {}, [])}
        return [without_blanks(inner) for inner in item] if isinstance(item, list) else item

    text = value if isinstance(value, str) else json.dumps(without_blanks(value), ensure_ascii=False)
    return text if len(text) <= 300 else f"{text[:297]}..."


def _parameter_differences(checkpoint: Checkpoint, parameters: tuple[Parameter, ...]) -> list[str]:
    def described(shape: tuple[int, ...], frozen: bool, quantized: bool) -> str:
        return f"{list(shape)} {'in NF4' if quantized else 'frozen' if frozen else 'trained'}"

    old = {
        name: described(stored.shape, stored.frozen, stored.quantized)
        for name, stored in checkpoint.manifest.parameters.items()
        if not stored.carried
    }
    new = {p.name: described(p.shape, p.is_constant, p.quantized) for p in parameters}
    lines = _lines(dict(_differences(old, new, "")))
    return lines if len(lines) <= 4 else [*lines[:3], f"and {len(lines) - 3} more weights"]


def _lines(changes: Mapping[str, str]) -> list[str]:
    return [f"{key}: {change}" for key, change in changes.items()]
