"""The schema as a flat list of dotted keys, for suggestions and the reference."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic.fields import FieldInfo

from broadloom.config.schema import Config
from broadloom.config.values import Section

# What other trainers call the same setting, where the spelling is no guide.
_SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "max_grad_norm": "optimizer.clip",
    "lr_scheduler_type": "optimizer.schedule",
    "output_dir": "output",
    "max_steps": "training.steps",
    "num_epochs": "training.epochs",
    "num_train_epochs": "training.epochs",
    "eval_steps": "training.evaluate_every",
    "dtype": "training.precision",
    "gradient_checkpointing": "training.recompute_layers",
    "save_steps": "checkpoint.every",
    "max_length": "data.sequence_length",
    "max_seq_length": "data.sequence_length",
    "seq_len": "data.sequence_length",
    "base_model": "model.pretrained",
    "model_name_or_path": "model.pretrained",
}
_WHOLE_STEP = (
    "training.batch_size counts the rows of a whole step, on all ranks, and gradients are accumulated as needed. "
    "Set it to the batch of one device, times the accumulation steps, times the ranks."
)
_ADVICE = dict.fromkeys(("gradient_accumulation_steps", "per_device_train_batch_size"), _WHOLE_STEP)


def other_trainer(values: Any) -> str | None:
    """Whose config this is, if it is one that `broadloom import` reads."""
    if not isinstance(values, dict) or "output" in values:
        return None
    inner = {f"{key}.{name}" for key, section in values.items() if isinstance(section, dict) for name in section}
    if inner & {"training.train_iters", "model.base_model", "run.experiment_dir"}:
        return "Fast-LLM"
    if "train_dataset" in values and isinstance(values.get("model"), str):
        return "LLaMA-Factory v1"
    return "axolotl" if "base_model" in values else "LLaMA-Factory" if "model_name_or_path" in values else None


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a key holds, be it optional or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_in(field.annotation):
            yield from all_keys(inner, f"{prefix}{name}.")


def advice_for_unknown(parents: tuple[str, ...], name: str) -> str:
    """Point to the key that was probably meant, in this section or another."""
    keys = [key for key, _ in all_keys()]
    parent = ".".join(part for part in parents if not part.isdigit())
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == parent]
    if name in _ADVICE:
        return _ADVICE[name]
    if name in _SYNONYMS:
        return f"Did you mean {_SYNONYMS[name]}?"
    if name in keys and "." in name:
        return "Dotted keys are for the command line. In a file, indent each key under its section."
    if near := get_close_matches(name, siblings, n=1, cutoff=0.8):
        return f"Did you mean {near[0]}?"
    if elsewhere := [key for key in keys if key.rpartition(".")[2] == name]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    if near := get_close_matches(name, siblings, n=1, cutoff=0.5):
        return f"Did you mean {near[0]}?"
    return f"The keys here are {', '.join(siblings)}."
