"""The files of a whole model: its weights in shards, its tokenizer and its config.json."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from broadloom.checkpoint.files import Planned, write_safetensors, write_text
from broadloom.checkpoint.reading import Checkpoint
from broadloom.checkpoint.weights import MergedWeights, StoredModel, open_stored
from broadloom.config.hub import (
    SENTENCEPIECE,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from broadloom.config.jsonfile import json_text
from broadloom.config.schema import ModelConfig
from broadloom.model.opening import open_architecture
from broadloom.model.sources.layouts import as_in_files
from broadloom.model.sources.tensorfile import STORED_TYPES
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import read_config
from broadloom.text.auto_class import pin_auto_class

SHARD_BYTES = 5 * 10**9
_ELEMENTS_AT_ONCE = 1 << 24
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", SENTENCEPIECE),
    *("chat_template.jinja", "generation_config.json"),
)


def write_model(
    model: StoredModel, checkpoint: Checkpoint, architecture: Architecture, folder: Path, dtype: torch.dtype
) -> None:
    folder.mkdir(exist_ok=True)
    config, stored = read_config(checkpoint.folder), checkpoint.manifest.parameters
    carried = [Planned(name, each.shape, STORED_TYPES[each.carried]) for name, each in stored.items() if each.carried]
    _write_weights(folder, *_contents(model, carried, architecture, dtype))
    copy_tokenizer(checkpoint.folder, checkpoint.manifest.files, folder, config)
    _write_config(folder, config, dtype)


def write_merged(adapter: Path, folder: Path, dtype: torch.dtype) -> None:
    """An adapter's base model, with the adapter added."""
    architecture = open_architecture(ModelConfig(pretrained=str(adapter)))
    model, config = open_stored(adapter, architecture), read_config(adapter)
    unused = {name: read() for name, read in model.weights.others(()).items()}
    carried = [Planned(name, tuple(tensor.shape), tensor.dtype) for name, tensor in unused.items()]
    _write_weights(folder, *_contents(model, carried, architecture, dtype))
    for source in (model.weights.folder, adapter):  # the adapter's own files win
        copy_tokenizer(source, [name for name in _TOKENIZER_FILES if (source / name).is_file()], folder, config)
    _write_config(folder, config, dtype)


def copy_tokenizer(source: Path, names: Iterable[str], folder: Path, config: dict[str, Any]) -> None:
    for name in names:
        if name.endswith((".json", ".jinja", ".model")) and name != "config.json":
            shutil.copyfile(source / name, folder / name)
    if all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        pin_auto_class(folder, config["model_type"])


def _write_config(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> None:
    spellings = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    write_text(folder / "config.json", json_text(config | spellings))


def _contents(
    model: StoredModel, others: list[Planned], architecture: Architecture, dtype: torch.dtype
) -> tuple[list[Planned], Callable[[Planned], Iterator[Tensor]]]:
    """The tensors of the export, and a reader of each in runs of rows. Buffers and carried tensors keep their types."""
    weights, types = as_in_files(MergedWeights(model, architecture), architecture)
    carried = model.weights.others(model.weights.shapes)
    own_names = {architecture.name_in_files(name): name for name in weights.shapes}
    planned = [Planned(name, weights.shapes[own], types.get(own, dtype)) for name, own in own_names.items()] + others

    def rows(tensor: Planned) -> Iterator[Tensor]:
        if tensor.name in carried:
            yield carried[tensor.name]()
            return
        whole = Box.around(tensor.shape)
        height = max(1, _ELEMENTS_AT_ONCE // len(whole.columns))
        for start in whole.rows[::height]:
            box = Box(whole.rows[start : start + height], whole.columns)
            yield weights.read(own_names[tensor.name], box).to(tensor.dtype)

    return planned, rows


def _write_weights(folder: Path, tensors: list[Planned], rows: Callable[[Planned], Iterator[Tensor]]) -> None:
    shards = _shards(tensors)
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard, (run for tensor in shard for run in rows(tensor)))
        index |= {tensor.name: file for tensor in shard}
    if len(shards) > 1:
        metadata = {"total_size": sum(tensor.size for tensor in tensors)}
        write_text(folder / WEIGHTS_INDEX, json_text({"metadata": metadata, "weight_map": index}))


def _shards(tensors: list[Planned]) -> list[list[Planned]]:
    shards: list[list[Planned]] = []
    room = 0
    for tensor in tensors:
        if tensor.size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(tensor)
        room -= tensor.size
    return shards
