"""A checkpoint as a Hugging Face folder. It streams, so one CPU with little memory exports a model of any size."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Any, Literal

import torch
from torch import Tensor

from broadloom.checkpoint.exporting.adapter import write_adapter
from broadloom.checkpoint.exporting.card import CARD, UPLOAD, is_untouched, write_card
from broadloom.checkpoint.files import Planned, publish, write_safetensors, write_text
from broadloom.checkpoint.reading import Checkpoint, is_checkpoint, require_checkpoint
from broadloom.checkpoint.weights import MergedWeights, StoredModel, open_stored, stored_in
from broadloom.config.hub import (
    ADAPTER,
    EXPORT,
    RECORD,
    SENTENCEPIECE,
    WEIGHTS,
    WEIGHTS_INDEX,
    holds_model,
    is_adapter_folder,
    is_inside,
    is_run_folder,
    model_folder,
)
from broadloom.config.jsonfile import json_text, read_json
from broadloom.config.schema import ModelConfig
from broadloom.disk import sync
from broadloom.errors import BroadloomError
from broadloom.model.opening import open_architecture
from broadloom.model.sources.layouts import as_in_files
from broadloom.model.sources.tensorfile import STORED_TYPES
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import read_config
from broadloom.text.auto_class import pin_auto_class

logger = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9
_ELEMENTS_AT_ONCE = 1 << 24
_BASE = "base"  # what the adapter is for, where no other folder has that in a form that peft loads
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", SENTENCEPIECE),
    *("chat_template.jinja", "generation_config.json"),
)
_PARTIAL = ".export.partial"

Dtype = Literal["fp32", "bf16"]


def export(source: str | Path, folder: str | Path, dtype: Dtype | None = None) -> None:
    """Export a checkpoint, a run's newest whole one, or an adapter merged into its base.

    By default in fp32 after an fp32 run, else in bf16.
    """
    place, target = Path(source).expanduser(), Path(folder).expanduser()
    _check_target(target)
    if holds_model(str(place)) and is_adapter_folder(adapter := model_folder(place)):
        _replace(target, lambda partial: _write_merged(adapter, partial, dtype))
        logger.info(f"Merged {adapter} into its base model, in {target}.")
    else:
        write_export(require_checkpoint(place), target, dtype)


def is_exported(checkpoint: Checkpoint, folder: Path) -> bool:
    record, manifest = _record(folder), checkpoint.manifest
    current = (record.get("step"), record.get("fingerprint")) == (manifest.step, manifest.fingerprint)
    return current and all((folder / name).is_file() for name in _own_files(folder))


def write_export(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: Dtype | None = None,
    best: bool = False,
    architecture: Architecture | None = None,
    adapter_only: bool = False,
) -> None:
    """`best` records that this step was chosen over the run's later ones."""
    manifest, model = checkpoint.manifest, architecture or _architecture(checkpoint)
    kind = torch.float32 if (dtype or manifest.setup.precision) == "fp32" else torch.bfloat16

    def write(partial: Path) -> dict[str, Any]:
        if not adapter_only:
            _write_model(stored_in(checkpoint, model), checkpoint, model, partial, kind)
            write_card(partial, manifest)
        if manifest.setup.lora:
            base = _loadable_base(checkpoint)
            lacks_base = not base and manifest.setup.model.get("pretrained")
            if lacks_base and adapter_only:
                base = manifest.setup.base
                logger.warning(f"peft can't load the adapter's base, {base}, until it is exported.")
            elif lacks_base:
                _write_model(replace(stored_in(checkpoint, model), lora=None), checkpoint, model, partial / _BASE, kind)
                base = str(folder.absolute() / _BASE)
            write_adapter(checkpoint, model, base, partial / ADAPTER)
            _copy_tokenizer(checkpoint.folder, manifest.files, partial / ADAPTER, read_config(checkpoint.folder))
        return {"step": manifest.step, "fingerprint": manifest.fingerprint, "best": best}

    _replace(folder, write)
    logger.info(f"Exported step {manifest.step} to {folder}. To share it: {UPLOAD} {quote(str(folder))}")


def _replace(folder: Path, write: Callable[[Path], dict[str, Any]]) -> None:
    """`write` fills a folder, and gives what the record should say of it."""
    _check_target(folder)
    exists = folder.exists()
    partial = folder / _PARTIAL if exists else folder.with_name(f".{folder.name}{_PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        record = write(partial)
        names = sorted(str(path.relative_to(partial)) for path in partial.rglob("*") if path.is_file())
        write_text(partial / RECORD, json_text({"format_version": 1, **record, "files": names}))
        for path in partial.rglob("*"):
            sync(path)
        if exists:
            _swap_files(partial, folder, names)
        else:
            publish(partial, folder)
    except OSError as error:
        raise BroadloomError(
            f"Can't export to {folder}: {error.strerror}. The checkpoint is safe: mend that, and run the command again."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def move_added_files(earlier: Path, folder: Path) -> None:
    """Take what the user added to an earlier export, such as their own card or a `.git`, over into a new one."""
    ours = {Path(name).parts[0] for name in (RECORD, _PARTIAL, *_own_files(earlier))}
    for path in earlier.iterdir():
        if path.name not in ours and (path.name == CARD or not (folder / path.name).exists()):
            shutil.move(path, folder / path.name)


def _check_target(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise BroadloomError(f"{folder} is a file. Give a folder for the export.")
    if folder.exists() and not _record(folder) and any(path.name != _PARTIAL for path in folder.iterdir()):
        raise BroadloomError(f"{folder} holds files, and isn't an earlier export. Give a new or an empty folder.")


def _architecture(checkpoint: Checkpoint) -> Architecture:
    folder, native = str(checkpoint.folder), checkpoint.manifest.setup.native
    return open_architecture(ModelConfig(pretrained=folder, implementation="native" if native else "transformers"))


def _loadable_base(checkpoint: Checkpoint) -> str | None:
    """The run's starting model as peft can load it. For another run, that is its export of the same step."""
    setup = checkpoint.manifest.setup
    base = setup.base or setup.model.get("pretrained")
    if not base or not (is_run_folder(path := Path(base)) or is_checkpoint(path) or is_adapter_folder(path)):
        return base
    export = (path if is_run_folder(path) else path.parent.parent) / EXPORT
    is_same = _record(export).get("fingerprint") == setup.fingerprints.get("model.pretrained")
    return str(export.absolute()) if is_same and (export / "config.json").is_file() else None


def _write_model(
    model: StoredModel, checkpoint: Checkpoint, architecture: Architecture, folder: Path, dtype: torch.dtype
) -> None:
    folder.mkdir(exist_ok=True)
    config, stored = read_config(checkpoint.folder), checkpoint.manifest.parameters
    carried = [Planned(name, each.shape, STORED_TYPES[each.carried]) for name, each in stored.items() if each.carried]
    _write_weights(folder, *_contents(model, carried, architecture, dtype))
    _copy_tokenizer(checkpoint.folder, checkpoint.manifest.files, folder, config)
    _write_config(folder, config, dtype)


def _write_merged(adapter: Path, folder: Path, dtype: Dtype | None) -> dict[str, Any]:
    architecture = open_architecture(ModelConfig(pretrained=str(adapter)))
    kind = torch.float32 if dtype == "fp32" else torch.bfloat16
    model, config = open_stored(adapter, architecture), read_config(adapter)
    unused = {name: read() for name, read in model.weights.others(()).items()}
    carried = [Planned(name, tuple(tensor.shape), tensor.dtype) for name, tensor in unused.items()]
    _write_weights(folder, *_contents(model, carried, architecture, kind))
    for source in (model.weights.folder, adapter):  # the adapter's own files win
        _copy_tokenizer(source, [name for name in _TOKENIZER_FILES if (source / name).is_file()], folder, config)
    _write_config(folder, config, kind)
    return {}


def _copy_tokenizer(source: Path, names: Iterable[str], folder: Path, config: dict[str, Any]) -> None:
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


def _swap_files(partial: Path, folder: Path, names: list[str]) -> None:
    """Replace only our own files, since the folder may be a mount or a git clone.

    config.json goes first and comes back last, so that a mixture of two exports can never be loaded.
    """
    for name in ("config.json", *_own_files(folder)):
        (folder / name).unlink(missing_ok=True)
    for name in (RECORD, *sorted(names, key=lambda name: name == "config.json")):
        (folder / name).parent.mkdir(exist_ok=True)
        if name != CARD or not (folder / name).exists():
            (partial / name).replace(folder / name)
    sync(folder)


def _record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD) if (folder / RECORD).exists() else {}


def _own_files(folder: Path) -> list[str]:
    names = _record(folder).get("files")
    relative = [name for name in names if isinstance(name, str) and is_inside(name)] if isinstance(names, list) else []
    relative = [name for name in relative if name != CARD or is_untouched(folder / name)]
    return [name for name in relative if (folder / name).parent.resolve().is_relative_to(folder.resolve())]
