"""A checkpoint as a Hugging Face folder. It streams, so one CPU with little memory exports a model of any size."""

import logging
from dataclasses import replace
from pathlib import Path
from shlex import quote
from typing import Literal

from broadloom.checkpoint.exporting.adapter import write_adapter
from broadloom.checkpoint.exporting.card import UPLOAD, write_card
from broadloom.checkpoint.exporting.folder import check_target, read_record, replace_export
from broadloom.checkpoint.exporting.model import copy_tokenizer, write_merged, write_model
from broadloom.checkpoint.reading import Checkpoint, is_checkpoint, require_checkpoint
from broadloom.checkpoint.weights import stored_in
from broadloom.config.hub import ADAPTER, EXPORT, holds_model, is_adapter_folder, is_run_folder, model_folder
from broadloom.config.schema import ModelConfig
from broadloom.model.opening import open_architecture
from broadloom.model.precision import DTYPES
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import read_config

logger = logging.getLogger(__name__)

_BASE = "base"  # what the adapter is for, where no other folder has that in a form that peft loads

Dtype = Literal["fp32", "bf16"]


def export(source: str | Path, folder: str | Path, dtype: Dtype | None = None) -> None:
    """Export a checkpoint, a run's newest whole one, or an adapter merged into its base.

    By default in fp32 after an fp32 run, else in bf16.
    """
    place, target = Path(source).expanduser(), Path(folder).expanduser()
    check_target(target)
    if holds_model(str(place)) and is_adapter_folder(adapter := model_folder(place)):
        replace_export(target, lambda partial: write_merged(adapter, partial, DTYPES[dtype or "bf16"]), {})
        logger.info(f"Merged {adapter} into its base model, in {target}.")
    else:
        write_export(require_checkpoint(place), target, dtype)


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
    kind = DTYPES[dtype or manifest.setup.precision]

    def write(partial: Path) -> None:
        if not adapter_only:
            write_model(stored_in(checkpoint, model), checkpoint, model, partial, kind)
            write_card(partial, manifest)
        if manifest.setup.lora:
            base = _loadable_base(checkpoint)
            lacks_base = not base and manifest.setup.model.get("pretrained")
            if lacks_base and adapter_only:
                base = manifest.setup.base
                logger.warning(f"peft can't load the adapter's base, {base}, until it is exported.")
            elif lacks_base:
                write_model(replace(stored_in(checkpoint, model), lora=None), checkpoint, model, partial / _BASE, kind)
                base = str(folder.absolute() / _BASE)
            write_adapter(checkpoint, model, base, partial / ADAPTER)
            copy_tokenizer(checkpoint.folder, manifest.files, partial / ADAPTER, read_config(checkpoint.folder))

    replace_export(folder, write, {"step": manifest.step, "fingerprint": manifest.fingerprint, "best": best})
    logger.info(f"Exported step {manifest.step} to {folder}. To share it: {UPLOAD} {quote(str(folder))}")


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
    is_same = read_record(export).get("fingerprint") == setup.fingerprints.get("model.pretrained")
    return str(export.absolute()) if is_same and (export / "config.json").is_file() else None
