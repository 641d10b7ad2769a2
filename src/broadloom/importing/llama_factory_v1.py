"""The config of LLaMA-Factory's v1 trainer, which has keys and a list of data sets of its own."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from broadloom.config.document import read_yaml
from broadloom.errors import BroadloomError, ConfigError
from broadloom.importing.llama_factory import freeze_layers, quantise
from broadloom.importing.training_arguments import OWN_TEMPLATE, hub_split, note_packing, translate_arguments
from broadloom.importing.translation import Translation, source
from broadloom.importing.weights import translate_lora, translate_targets

_IRRELEVANT = """
    kernel_config dist_config init_config batching_workers enable_activation_checkpointing full_determinism
    sample_backend max_new_tokens peft_config.cast_trainable_params_to_fp32 quant_config.name
"""


def translate(t: Translation) -> None:
    t.take("model_class", Literal["llm"])
    t.put("objective", "sft")
    t.put("model.pretrained", t.require("model"))
    _weights(t)
    t.put("data.train", _sources(t, "train_dataset"))
    t.carry("data.sequence_length", "cutoff_len", int, 2048)
    t.put("data.too_long", "truncate")
    if not t.take("batching_strategy", str, "").startswith("dynamic"):
        note_packing(t, "packing")
    if t.take("template"):
        t.note("template", OWN_TEMPLATE)
    t.assume({"learning_rate": 1e-4, "weight_decay": 0.01, "lr_scheduler_type": "constant", "num_train_epochs": 3})
    data_ranks = t.data_ranks(context=t.take("dist_config.cp_size", int, 1))
    translate_arguments(t, t.take("micro_batch_size", PositiveInt, 1), data_ranks)
    t.carry("training.batch_size", "global_batch_size", int)
    t.drop(_IRRELEVANT)
    t.drop("*", when=(False,))


def _weights(t: Translation) -> None:
    method = t.take("peft_config.name", Literal["lora", "freeze"])
    if method == "freeze":
        freeze_layers(t, "peft_config.name", "peft_config.")
    elif method == "lora":
        quantise(t, "quant_config.quantization_bit")
        t.assume({"peft_config.lora_alpha": 16, "peft_config.lora_dropout": 0.05})
        translate_targets(t, "peft_config.target_modules", "peft_config.modules_to_save")
        translate_lora(t, *(f"peft_config.{key}" for key in ("r", "lora_alpha", "lora_dropout", "use_rslora")))


def _sources(t: Translation, key: str) -> list[dict[str, Any]]:
    name = t.require(key)
    if not name.endswith(".yaml"):
        return [source(name if Path(name).exists() else f"hf:{name}")]
    if not Path(name).is_file():
        raise ConfigError(key, f"there is no {name}. Run this where you ran LLaMA-Factory.")
    entries = read_yaml(Path(name)).value
    if not isinstance(entries, dict) or not all(isinstance(each, dict) and "path" in each for each in entries.values()):
        raise BroadloomError(f"{name} should give each data set a name, and under it a path.")
    return [_source(t, f"{name}: {own}", entry) for own, entry in entries.items()]


def _source(t: Translation, where: str, entry: dict[str, Any]) -> dict[str, Any]:
    if (converter := entry.get("converter")) not in ("alpaca", "sharegpt", None):
        raise BroadloomError(f"{where}: only the converters alpaca and sharegpt can be imported, not {converter}.")
    if "size" in entry:
        t.note(f"{where}.size", "The first records are taken, and no random ones.")
    if "weight" in entry:
        t.note(f"{where}.weight", "Each record is read once in an epoch. See a source's `weight`.")
    keys = {"format": converter} | ({"limit": entry["size"]} if "size" in entry else {})
    if entry.get("source", "hf_hub") == "hf_hub":
        return source(f"hf:{entry['path']}", **hub_split(str(entry.get("split", "train"))) | keys)
    return source(str(entry["path"]), **keys)
