"""A checkpoint as a Hugging Face folder. It streams, so one CPU with little memory exports a model of any size."""

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Any, Literal

import torch
from torch import Tensor

from broadloom.checkpoint.adapter import write_adapter
from broadloom.checkpoint.card import CARD, UPLOAD, is_untouched, write_card
from broadloom.checkpoint.files import Planned, publish, write_safetensors, write_text
from broadloom.checkpoint.reading import Checkpoint, require_checkpoint
from broadloom.checkpoint.weights import MergedWeights
from broadloom.config.hub import RECORD, WEIGHTS, WEIGHTS_INDEX, is_inside
from broadloom.config.jsonfile import json_text, read_json
from broadloom.disk import sync
from broadloom.errors import BroadloomError
from broadloom.model.pretrained import PretrainedWeights
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.huggingface import architecture_from, read_config
from broadloom.spec.parameters import Parameter
from broadloom.spec.units import declare_units, parameters_of
from broadloom.text.auto_class import pin_auto_class

logger = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9
_ELEMENTS_AT_ONCE = 1 << 24
_PARTIAL = ".export.partial"

Dtype = Literal["fp32", "bf16"]


def export(source: str | Path, folder: str | Path, dtype: Dtype | None = None) -> None:
    """Export a checkpoint, or a run's newest whole one. By default in fp32 after an fp32 run, else in bf16."""
    target = Path(folder).expanduser()
    _check_target(target)
    write_export(require_checkpoint(Path(source).expanduser()), target, dtype)


def is_exported(checkpoint: Checkpoint, folder: Path) -> bool:
    record, manifest = _record(folder), checkpoint.manifest
    current = (record.get("step"), record.get("fingerprint")) == (manifest.step, manifest.fingerprint)
    return current and all((folder / name).is_file() for name in _own_files(folder))


def write_export(checkpoint: Checkpoint, folder: Path, dtype: Dtype | None = None, best: bool = False) -> None:
    """`best` records that this step was chosen over the run's later ones."""
    _check_target(folder)
    exists = folder.exists()
    partial = folder / _PARTIAL if exists else folder.with_name(f".{folder.name}{_PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        names = _write_files(checkpoint, partial, dtype, best)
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
    logger.info(f"Exported step {checkpoint.manifest.step} to {folder}. To share it: {UPLOAD} {quote(str(folder))}")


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


def _write_files(checkpoint: Checkpoint, folder: Path, dtype: Dtype | None, best: bool) -> list[str]:
    manifest, config = checkpoint.manifest, read_config(checkpoint.folder)
    architecture = architecture_from(config, checkpoint.folder / "config.json")
    kind = torch.float32 if (dtype or manifest.setup.precision) == "fp32" else torch.bfloat16
    weights = PretrainedWeights(MergedWeights(checkpoint), architecture)
    _write_weights(folder, parameters_of(declare_units(architecture)), weights, kind)
    if manifest.setup.lora:
        write_adapter(checkpoint, manifest.setup.lora, architecture, folder / "adapter")
    for name in manifest.files:
        if name.endswith((".json", ".jinja", ".model")):
            shutil.copyfile(checkpoint.folder / name, folder / name)
    pin_auto_class(folder, config["model_type"])
    spellings = dict.fromkeys(("dtype", "torch_dtype"), str(kind).removeprefix("torch."))
    write_text(folder / "config.json", json_text(config | spellings))
    write_card(folder, manifest)
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    record = {"format_version": 1, "step": manifest.step, "fingerprint": manifest.fingerprint, "files": names}
    write_text(folder / RECORD, json_text(record | {"best": best}))
    for path in folder.rglob("*"):
        sync(path)
    return names


def _write_weights(folder: Path, parameters: tuple[Parameter, ...], weights: WeightSource, dtype: torch.dtype) -> None:
    shards = _shards(parameters, dtype)
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        planned = [Planned(parameter.name, parameter.shape, dtype) for parameter in shard]
        write_safetensors(folder / file, planned, (rows.to(dtype) for p in shard for rows in _rows(p, weights)))
        index |= {parameter.name: file for parameter in shard}
    if len(shards) > 1:
        metadata = {"total_size": sum(parameter.size for parameter in parameters) * dtype.itemsize}
        write_text(folder / WEIGHTS_INDEX, json_text({"metadata": metadata, "weight_map": index}))


def _shards(parameters: tuple[Parameter, ...], dtype: torch.dtype) -> list[list[Parameter]]:
    shards: list[list[Parameter]] = []
    room = 0
    for parameter in parameters:
        if parameter.size * dtype.itemsize > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(parameter)
        room -= parameter.size * dtype.itemsize
    return shards


def _rows(parameter: Parameter, weights: WeightSource) -> Iterator[Tensor]:
    whole = Box.whole(parameter)
    height = max(1, _ELEMENTS_AT_ONCE // len(whole.columns))
    for start in whole.rows[::height]:
        yield weights.read(parameter, Box(whole.rows[start : start + height], whole.columns))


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
