"""LLaMA-Factory's config, and the `dataset_info.json` that describes its data."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NegativeInt, PositiveInt, ValidationError

from broadloom.config.jsonfile import first_problem, read_json
from broadloom.errors import BroadloomError, ConfigError, suggestion
from broadloom.importing.training_arguments import (
    NOT_QUANTISED,
    OWN_TEMPLATE,
    hold_out,
    hub_split,
    note_packing,
    note_pairs,
    translate_arguments,
)
from broadloom.importing.translation import Translation, source
from broadloom.importing.weights import freeze_all_but, translate_lora, translate_targets

_IRRELEVANT = """
    preprocessing_* plot_loss cache_dir tokenized_path streaming buffer_size use_fast_tokenizer use_unsloth* use_kt kt_*
    disable_gradient_checkpointing use_reentrant_gc upcast_* print_param_status compute_accuracy eval_on_each_dataset
    image_* video_* audio_* media_dir freeze_vision_tower freeze_multi_modal_projector resize_vocab
    moe_token_dispatcher_type virtual_pipeline_model_parallel_size
    sequence_parallel overlap_* *_fusion use_distributed_optimizer recompute_* moe_grouped_gemm
"""
_OBJECTIVES = {"pt": "pretrain", "sft": "sft", "dpo": "dpo"}
_MEGATRON_SPLITS = ("expert", "tensor", "pipeline")
_INFO = "dataset_info.json"
_USUAL_ROLES = {"human", "user", "gpt", "assistant", "system", "observation", "tool", "function_call"}


class _DataSet(BaseModel):
    """An entry of dataset_info.json."""

    file_name: str | None = None
    hf_hub_url: str | None = None
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: PositiveInt | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] = "alpaca"
    columns: dict[str, str | None] = {}
    tags: dict[str, str] = {}


def translate(t: Translation) -> None:
    stage = t.take("stage", str, "sft")
    if stage not in _OBJECTIVES:
        raise ConfigError(
            "stage", f"Broadloom has no such objective as {stage!r}. It imports {', '.join(_OBJECTIVES)}."
        )
    if not t.take("do_train", bool, True) or not t.take_list("dataset"):
        raise ConfigError(
            "do_train", "this config doesn't train on a data set, and only one that does can be imported."
        )
    t.put("objective", _OBJECTIVES[stage])
    _model(t)
    _data(t, stage)
    if stage == "dpo":
        note_pairs(t, "cutoff_len")
        t.carry("dpo.beta", "pref_beta dpo_beta", float)
        if t.take("pref_loss", str, "sigmoid") != "sigmoid":
            t.note("pref_loss", "DPO's own loss is used in its place.")
    expert, tensor, pipeline = (t.take(f"{name}_model_parallel_size", PositiveInt, 1) for name in _MEGATRON_SPLITS)
    data_ranks = t.data_ranks(expert, context=t.take("context_parallel_size sequence_parallel_size", int, 1))
    # Megatron needs these two to fit the weights, which ZeRO shards here. So they only count towards the batch.
    data_ranks //= tensor * pipeline if data_ranks % (tensor * pipeline) == 0 else 1
    translate_arguments(t, t.take("per_device_train_batch_size", PositiveInt, 8), data_ranks)
    t.drop(_IRRELEVANT)
    t.drop("*", when=(False,))


def _model(t: Translation) -> None:
    t.put("model.pretrained", t.require("model_name_or_path"))
    t.put("model.special_tokens", t.take_list("add_special_tokens new_special_tokens") + t.take_list("add_tokens"))
    method = t.take("finetuning_type", str, "lora")
    if method == "lora":
        _lora(t)
        return
    if method == "freeze":
        freeze_layers(t, "finetuning_type")
    elif method != "full":
        raise ConfigError(
            "finetuning_type", f"Broadloom has no such method as {method!r}. It imports lora, freeze and full."
        )
    t.drop("lora_*")


def quantise(t: Translation, key: str) -> None:
    if (bits := t.take(key, int)) == 4 and t.take("quantization_type", str, "nf4") == "nf4":
        t.put("model.quantize", "nf4")
        t.drop("quantization_method", when=("bnb", "bitsandbytes"))
        t.drop("double_quantization")
    elif bits:
        t.note(key, NOT_QUANTISED)


def freeze_layers(t: Translation, key: str, section: str = "") -> None:
    """Only the last layers are trained, or the first if their number is negative."""
    count = t.take(f"{section}freeze_trainable_layers", PositiveInt | NegativeInt, 2)
    depth = t.model.layers if t.model else 0
    layers = range(depth - count, depth) if count > 0 else range(-count)
    if count > 0 and t.take("use_llama_pro", bool):  # the new blocks are spread evenly among the old
        layers = range(depth - 1, -1, -max(1, depth // count))
    modules = ["" if name == "all" else name for name in t.take_list(f"{section}freeze_trainable_modules") or ["all"]]
    parts = [f".{layer}.{name}" for layer in layers for name in modules] + t.take_list(f"{section}freeze_extra_modules")
    freeze_all_but(t, key, lambda name: any(part in name for part in parts))


def _lora(t: Translation) -> None:
    quantise(t, "quantization_bit")
    earlier = t.take_list("adapter_name_or_path")
    if len(earlier) == 1 and not t.take("create_new_adapter", bool):
        t.put("model.adapter", earlier[0])
        t.drop("lora_* additional_target")  # the adapter's own config counts
        return
    if earlier:
        t.note("adapter_name_or_path", "Merge the adapters into the model, and name the result as model.pretrained.")
    t.assume({"lora_alpha": 2 * t.take("lora_rank", int, 8)})
    translate_targets(t, "lora_target", "additional_target")
    translate_lora(t, "lora_rank", "lora_alpha", "lora_dropout", "use_rslora")


def _data(t: Translation, stage: str) -> None:
    folder = _data_folder(t)
    sources = [_source(t, folder, name, stage) for name in t.take_list("dataset")]
    if t.take("mix_strategy", str, "concat") != "concat":
        weights = t.take_list("interleave_probs", float) or [1.0] * len(sources)
        if len(weights) != len(sources):
            raise ConfigError("interleave_probs", f"should have one number for each of the {len(sources)} data sets.")
        sources = [each | {"weight": weight} for each, weight in zip(sources, weights, strict=True)]
        t.note(
            "mix_strategy", "The weights are shares of the rows here, and an epoch is as many rows as all sets hold."
        )
    t.put("data.train", sources)
    t.put("data.validation", {name: _source(t, folder, name, stage) for name in t.take_list("eval_dataset")} or None)
    hold_out(t, "val_size")
    t.carry("data.sequence_length", "cutoff_len", int, 2048)
    packs = [t.take("packing", bool, stage == "pt"), t.take("neat_packing", bool)]
    if not any(packs):
        note_packing(t, "packing")
    if t.take("template") and stage != "pt":
        t.note("template", OWN_TEMPLATE)
    if t.take("enable_thinking", bool) is False:
        t.note("enable_thinking", "Reasoning is trained as the template renders it. See a source's `reasoning`.")
    if stage == "sft":
        t.put("data.too_long", "truncate")


def _data_folder(t: Translation) -> Path:
    """LLaMA-Factory looks from where it is started, which is usually a folder above the config."""
    name = t.take("dataset_dir", str, "data")
    places = [Path(name), *(parent / name for parent in t.path.absolute().parents), t.path.parent]
    if folder := next((place for place in places if (place / _INFO).is_file()), None):
        return folder
    raise ConfigError("dataset_dir", f"there is no {Path(name, _INFO)}. Run this where you ran LLaMA-Factory.")


def _source(t: Translation, folder: Path, name: str, stage: str) -> dict[str, Any]:
    entry = _entry(folder / _INFO, name)
    limit = min(filter(None, (t.take("max_samples", PositiveInt), entry.num_samples)), default=None)
    where = f"{_INFO}: {name}"
    if entry.num_samples:
        t.note(f"{where}.num_samples", "The first records are taken, and no random ones.")
    if media := [kind for kind in ("images", "videos", "audios") if entry.columns.get(kind)]:
        t.note(
            f"{where}.columns.{media[0]}", "Only text can be trained, so the records that refer to them are dropped."
        )
    if odd := [
        tag for tag, role in entry.tags.items() if tag not in ("role_tag", "content_tag") and role not in _USUAL_ROLES
    ]:
        t.note(f"{where}.tags.{odd[0]}", "Roles can't be renamed here. Call them user, assistant, system and tool.")
    if entry.hf_hub_url:
        if entry.folder:
            t.note(f"{where}.folder", "The whole data set is read. Download that folder, and name it in data.train.")
        part = hub_split(entry.split)
        part["limit"] = min(filter(None, (part["limit"], limit)), default=None)
        return source(f"hf:{entry.hf_hub_url}", subset=entry.subset, **part, **_shape(entry, stage))
    if not entry.file_name:
        raise BroadloomError(f"{folder / _INFO}: {name} has no file_name or hf_hub_url. Save its records in a file.")
    return source(str(folder / entry.file_name), limit=limit, **_shape(entry, stage))


def _entry(path: Path, name: str) -> _DataSet:
    entries = read_json(path)
    if name not in entries:
        raise BroadloomError(f"{path} has no data set called {name}.{suggestion(name, entries)}")
    try:
        return _DataSet.model_validate(entries[name])
    except ValidationError as error:
        raise BroadloomError(f"{path}: {name}: {first_problem(error)}.") from None


def _shape(entry: _DataSet, stage: str) -> dict[str, Any]:
    columns = entry.columns
    if stage == "pt":
        return {"format": "text", "fields": {"text": columns.get("prompt", "instruction")}}
    fields = {name: columns.get(name) for name in ("system", "tools")}
    if entry.formatting == "alpaca":
        kind = "alpaca"
        fields |= {
            "instruction": columns.get("prompt"),
            "input": columns.get("query"),
            "history": columns.get("history"),
        }
        fields |= {"output": columns.get("response")} if stage == "sft" else {}
    elif "role_tag" in entry.tags or "content_tag" in entry.tags:
        kind = "chat"
        fields |= {"messages": columns.get("messages", "conversations")}
        fields |= {"role": entry.tags.get("role_tag", "from"), "content": entry.tags.get("content_tag", "value")}
    else:
        kind = "sharegpt"
        fields |= {"conversations": columns.get("messages")}
    if stage == "dpo":
        return {"format": "preference", "fields": fields | {name: columns.get(name) for name in ("chosen", "rejected")}}
    return {"format": kind, "fields": fields}
