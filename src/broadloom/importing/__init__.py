"""Configs of Fast-LLM, axolotl and LLaMA-Factory, translated into Broadloom's."""

import logging
from pathlib import Path

from broadloom.config import load_config
from broadloom.config.document import read_yaml, write_yaml
from broadloom.config.keys import other_trainer
from broadloom.errors import BroadloomError, ConfigError
from broadloom.importing import axolotl, fast_llm, llama_factory, llama_factory_v1
from broadloom.importing.translation import Translation
from broadloom.spec.huggingface import dropouts

logger = logging.getLogger(__name__)

_TRAINERS = {
    "Fast-LLM": fast_llm.translate,
    "axolotl": axolotl.translate,
    "LLaMA-Factory": llama_factory.translate,
    "LLaMA-Factory v1": llama_factory_v1.translate,
}


def import_config(path: Path, ranks: int = 1) -> str:
    """The YAML of the same run on `ranks` GPUs. What it couldn't carry over is in its comments, and is warned of."""
    document = read_yaml(path, repeats=True)
    trainer = other_trainer(document.value)
    if trainer is None:
        raise BroadloomError(
            f"{path} isn't a training config of Fast-LLM, axolotl or LLaMA-Factory. "
            "Those have training.train_iters, base_model or model_name_or_path."
        )
    translation = Translation(document.value, path, ranks)
    try:
        _TRAINERS[trainer](translation)
        _turn_dropout_off(translation)
    except ConfigError as error:
        line = document.lines.get(tuple(error.key.split(".")))
        raise BroadloomError(f"{path}:{line}: {error}" if line else f"{path}: {error}") from None
    config, notes = translation.finish()
    try:
        load_config(config)
    except BroadloomError as error:
        raise BroadloomError(f"{path} gives a config that can't run:\n{error}") from None
    for note in notes:
        logger.warning(note)
    header = [f"Imported from {trainer}, for {ranks} rank{'s' * (ranks > 1)}."]
    header += ["These settings could not be carried over as they are:", *(f"- {note}" for note in notes)] * bool(notes)
    return "".join(f"# {line}\n" for line in header) + write_yaml(config)


def _turn_dropout_off(t: Translation) -> None:
    for key in dropouts(t.native.source) if t.native else ():
        t.put(f"model.architecture.{key}", 0)
        t.note(f"config.json: {key}", "Native layers have no dropout. `model.implementation: transformers` has it.")
