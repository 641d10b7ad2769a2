"""axolotl's config."""

import re
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from broadloom.errors import ConfigError
from broadloom.importing.grpo import translate_grpo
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
from broadloom.importing.weights import freeze_all_but, pattern, translate_lora, translate_targets

_IRRELEVANT = """
    model_type tokenizer_type processor_type tokenizer_use_fast tokenizer_legacy is_*_derived_model base_model_config
    strict dataset_prepared_path dataset_processes dataset_num_proc skip_prepare_dataset streaming* pretrain_multipack_*
    pad_to_sequence_len eval_sample_packing sample_packing_* multipack_* group_by_length shuffle_merged_datasets
    evals_per_epoch saves_per_epoch eval_table_size eval_max_new_tokens eval_table_max_new_tokens loss_watchdog_*
    cut_cross_entropy chunked_cross_entropy* tiled_mlp* unsloth_* experimental_skip_move_to_device *causal_lm_*
    use_scattermoe use_sonicmoe llama4_linearized_experts expert_parallel_* resize_token_embeddings_to_32x
    lora_on_cpu *cpu_offload gpu_memory_limit max_memory gc_steps auto_resume_from_checkpoints
    autotune_* nf4_backend moe_dequant_* dsv4_* batch_flattening freeze_mm_modules cls_model_config lora_fan_in_fan_out
    base_model_ignore_patterns context_parallel dp_*_size heads_k_stride ring_attn_func precompute_ref_log_probs
    special_tokens.pad_token special_tokens.bos_token special_tokens.unk_token eot_tokens
"""
_SPEED_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "expert_parallel", "context_parallel", "swanlab")
_METHODS = dict.fromkeys(("dpo", "ipo", "orpo", "simpo"), "dpo") | dict.fromkeys(("grpo", "gdpo"), "grpo")
_FOREIGN_OBJECTIVES = ("reward_model", "process_reward_model", "diffusion", "diffusion_lm", "diffusion_decision")
_USUAL_ROLES = (["system"], ["user"], ["human"], ["assistant"], ["gpt"], ["tool"])
# The fields of the preference data sets that have a prompt strategy named after them.
_PREFERENCES = {
    "intel": {"instruction": "question"},
    "icr": {"instruction": "input"},
    "prompt_pairs": {"instruction": "prompt"},
    "argilla": {"chosen": "chosen_response", "rejected": "rejected_response"},
    "argilla_chat": {},
    "ultra": {},
}


def translate(t: Translation) -> None:
    _data(t)
    _model(t)
    t.require("learning_rate", float)
    context = t.take("context_parallel_size context_parallel.size sequence_parallel_degree", int, 1)
    tensor, expert = (t.take(f"{name}_parallel_size", int, 1) for name in ("tensor", "expert"))
    data_ranks = t.data_ranks(expert, tensor=tensor, context=context)
    t.assume({"num_epochs": 1, "lr_scheduler": "cosine"})
    t.assume({"load_best_model_at_end": True} if t.take("eval_steps") and t.take("early_stopping_patience") else {})
    micro_batch_size = t.take("micro_batch_size", PositiveInt, 1)
    translate_arguments(t, micro_batch_size, data_ranks)
    if rows := t.take("batch_size", int):
        t.put("training.batch_size", rows * data_ranks)
    if t.take("warmup_steps warmup_ratio", float) is None and t.take("lr_scheduler") != "constant":
        t.put("optimizer.warmup_ratio", 0.03)
        t.note("warmup_steps", "axolotl's default is 3% of the run but at most 100 steps, and here it is 3%.")
    if t.get("objective") == "grpo":
        translate_grpo(t)
    if not all(any(word in plugin for word in _SPEED_PLUGINS) for plugin in t.take_list("plugins")):
        t.note("plugins", "Broadloom trains without them.")
    t.drop(_IRRELEVANT)
    t.drop("*", when=(False,))


def _model(t: Translation) -> None:
    t.put("model.pretrained", t.require("base_model"))
    t.carry("model.tokenizer", "tokenizer_config", str)
    for key in t.sections("overrides_of_model_config") + t.sections("model_config"):
        for inner in t.sections(key) or [key]:
            t.carry(f"model.architecture.{inner.partition('.')[2]}", inner, Any)
    t.put("model.special_tokens", t.take_list("tokens") + t.take_list("special_tokens.additional_special_tokens"))
    if t.take("special_tokens.eos_token"):
        t.note("special_tokens.eos_token", "The tokenizer keeps its end token, and turns end as the template has them.")
    t.carry("model.chat_template", "chat_template_jinja", str)
    if t.take("chat_template", str, "jinja") not in ("jinja", "tokenizer_default"):
        t.note("chat_template", OWN_TEMPLATE)
    adapter = t.take("adapter")
    if adapter not in (None, "lora", "qlora"):
        raise ConfigError("adapter", "Broadloom's only adapters are lora and qlora.")
    if t.take("model_quantization_config_kwargs.dequantize", bool):
        t.drop("model_quantization_config")
    if adapter:
        _adapter(t)
        return
    t.drop("lora_* peft_*")
    if unfrozen := t.take_list(key := "unfrozen_parameters"):
        whole = [re.sub(r"(?<=\$)\[\d*:\d*]$", "", name) for name in unfrozen]
        if whole != unfrozen:
            t.note(key, "A matrix is trained whole here, and not only some of its rows.")
        patterns = [pattern(key, re.sub(r"\.(?!\+)", r"\\.", name)) for name in whole]
        freeze_all_but(t, key, lambda name: any(each.match(name) for each in patterns))


def _adapter(t: Translation) -> None:
    if t.take("load_in_8bit", bool):
        t.note("load_in_8bit", NOT_QUANTISED)
    if t.take("load_in_4bit", bool):
        t.put("model.quantize", "nf4")
        t.drop("quantize_moe_experts")
        t.drop("bnb_config_kwargs.bnb_4bit_use_double_quant bnb_config_kwargs.bnb_4bit_quant_storage")
    if earlier := t.take("lora_model_dir"):
        t.put("model.adapter", earlier)
        t.drop("lora_*")  # the adapter's own config counts
        return
    t.put("model.lora.layers", t.take_list("peft_layers_to_transform", int))
    everywhere = t.take("lora_target_linear", bool)
    translate_targets(t, "lora_target_modules", "lora_modules_to_save", "lora_target_parameters", everywhere)
    translate_lora(t, "lora_r", "lora_alpha", "lora_dropout", "peft_use_rslora")


def _objective(t: Translation) -> str | None:
    """None if the data decide between pretraining and fine-tuning."""
    method = t.take("rl")
    foreign = [key for key in _FOREIGN_OBJECTIVES if t.sections(key) or t.take(key, bool)]
    if foreign or method not in (None, *_METHODS):
        raise ConfigError(foreign[0] if foreign else "rl", "Broadloom has no such objective, so it can't be imported.")
    if (objective := _METHODS.get(method)) != method:
        t.note("rl", f"{str(objective).upper()}'s own loss is used in its place.")
    return objective


def _data(t: Translation) -> None:
    method = _objective(t)
    if name := t.take("pretraining_dataset"):
        sources = [source(f"hf:{name}", format="text")]
    elif t.sections("pretraining_dataset"):
        sources = [_source(t, key, "pretrain") for key in t.sections("pretraining_dataset")]
    else:
        sources = [_source(t, key, method) for key in t.sections("datasets")]
    if not sources:
        raise ConfigError("datasets", "is missing. It should be a list, in which each data set has a path.")
    texts = [each.get("format") == "text" for each in sources]
    if any(texts) != all(texts):
        raise ConfigError(
            "datasets", "mixes plain text with examples, and a run here has one objective. Split it in two."
        )
    t.put("objective", method or ("pretrain" if all(texts) else "sft"))
    t.put("data.train", sources)
    t.put("data.validation", [_source(t, key, method) for key in t.sections("test_datasets")])
    hold_out(t, "val_set_size")
    t.carry("data.sequence_length", "sequence_len", int, 512)
    if t.take("excess_length_strategy") == "truncate" and t.get("objective") != "pretrain":
        if method:
            t.note("excess_length_strategy", "What is too long for a row is dropped.")
        else:
            t.put("data.too_long", "truncate")
    if not t.take("sample_packing", bool) and method != "grpo":
        note_packing(t, "sample_packing")
    if method == "dpo":
        note_pairs(t, "sequence_len")
        t.carry("dpo.beta", "rl_beta dpo_beta", float)
    if all(texts):
        t.drop("train_on_inputs")


def _source(t: Translation, key: str, objective: str | None) -> dict[str, Any]:
    path, files = t.require(f"{key}.path"), t.take_list(f"{key}.data_files")
    split = t.take(f"{key}.split {key}.train_on_split")
    local = t.take(f"{key}.ds_type") or _is_local(path)
    if len(files) > (1 if local else 0):
        t.note(f"{key}.data_files", f"All of {path} is read. To read some files only, name them in data.train.")
    elif files:
        path = str(Path(path, files[0])) if Path(path).is_dir() else files[0]
    part = hub_split(split)
    if local and "[" in (part["split"] or ""):
        t.note(f"{key}.split", "A file is read whole. A source's `limit` takes only its first records.")
    if objective == "grpo":
        if t.take(f"{key}.type"):
            t.note(f"{key}.type", "The records aren't transformed. Check the prompts with `broadloom inspect`.")
        shape = {}
    elif objective == "dpo":
        shape = _preference(t, key)
    else:
        shape = _examples(t, key, t.take(f"{key}.type", str, objective or ""))
    t.drop(f"{key}.trust_remote_code")
    if local:
        return source(path, limit=part["limit"], **shape)
    return source(f"hf:{path}", subset=t.take(f"{key}.name"), **part, **shape)


def _is_local(path: str) -> bool:
    """The name of a kind of file stands for the source's `data_files`."""
    if path in ("json", "csv", "parquet", "text") or path.endswith((".json", ".jsonl", ".csv", ".parquet")):
        return True
    return Path(path).exists() or not re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", path)


def _examples(t: Translation, key: str, kind: str) -> dict[str, Any]:
    if kind in ("completion", "pretrain"):
        return {"format": "text", "fields": {"text": t.take(f"{key}.field {key}.text_column")}}
    if kind == "chat_template" or kind.startswith("sharegpt"):
        turns = _turns(t, key)
        return {"format": "chat" if kind == "chat_template" else "sharegpt", "fields": turns}
    if t.sections(f"{key}.type"):
        fields = {name: t.take(f"{key}.type.field_{name}") for name in ("instruction", "input", "output", "system")}
        t.drop(f"{key}.type")
        t.note(f"{key}.type", f"The prompt isn't built from these formats. {OWN_TEMPLATE}")
        return {"format": "alpaca", "fields": fields}
    if kind.startswith("alpaca"):
        t.note(f"{key}.type", f"Alpaca's fixed prompt isn't added. {OWN_TEMPLATE}")
        return {"format": "alpaca"}
    if kind:
        t.note(f"{key}.type", "The shape of the records is detected instead. Check it with `broadloom inspect`.")
    return {}


def _preference(t: Translation, key: str) -> dict[str, Any]:
    kind = t.take(f"{key}.type", str, "user_defined")
    template, _, strategy = kind.rpartition(".")
    fields = {name: t.take(f"{key}.field_{name} {key}.type.field_{name}") for name in ("prompt", "chosen", "rejected")}
    if template == "chat_template":
        fields |= _turns(t, key)
    elif strategy in _PREFERENCES:
        fields |= _PREFERENCES[strategy]
        t.note(f"{key}.type", OWN_TEMPLATE)
    elif not kind.startswith("user_defined"):
        t.note(f"{key}.type", "The fields of the records are detected instead. Check them with `broadloom inspect`.")
    return {"format": "preference", "fields": fields}


def _turns(t: Translation, key: str) -> dict[str, Any]:
    t.drop(f"{key}.roles.system {key}.roles.user {key}.roles.assistant {key}.roles.tool", when=_USUAL_ROLES)
    t.drop(f"{key}.roles_to_train", when=(["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]))
    t.drop(f"{key}.train_on_eos {key}.train_on_eot", when=("turn",))
    t.drop(f"{key}.chat_template", when=("tokenizer_default", t.take("chat_template")))
    inner = {n: t.take(f"{key}.message_property_mappings.{n} {key}.message_field_{n}") for n in ("role", "content")}
    inner["reasoning_content"] = t.take(f"{key}.field_thinking")
    t.drop(f"{key}.template_thinking_key")
    return {"messages": t.take(f"{key}.field_messages"), "tools": t.take(f"{key}.field_tools")} | inner
