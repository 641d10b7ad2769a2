"""What axolotl and LLaMA-Factory have in common: the arguments of transformers' `Trainer`, and peft's."""

import math
import re
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from broadloom.importing.translation import Translation

# These concern speed, memory, logs or publishing. The planner chooses micro-batches and recomputation by itself.
_IRRELEVANT = """
    deepspeed fsdp fsdp_* ddp_* local_rank world_size ray_* use_ray resources_per_worker placement_strategy
    accelerator_config gradient_checkpointing* activation_* torch_compile* tf32 *liger* *_kernel *_kernels
    flash_* sdp_attention xformers_attention flex_att* eager_attention *attn_impl* experts_implementation
    dataloader_* auto_find_batch_size *eval_batch_size eval_accumulation_steps low_cpu_mem_usage device_map
    torch_empty_cache_steps trust_remote_code remove_unused_columns debug
    logging_* log_* disable_tqdm report_to run_name include_*tokens* wandb_* *mlflow* *comet* *swanlab* *otel_*
    save_* eval_strategy evaluation_strategy eval_on_start do_train do_eval overwrite_* hub_* push_* *_hub_token
    hf_use_auth_token
"""
_SCHEDULES = {"cosine_with_min_lr": "cosine", "constant_with_warmup": "constant", "warmup_stable_decay": "wsd"}
_SCHEDULES |= {name: name for name in ("linear", "cosine", "constant")}
_PLAIN_ADAMW = re.compile(r"(paged_|ao_|optimi_|flash_)?adamw")  # GaLore's, for one, is another algorithm
_PATIENCE = ("early_stopping_patience", "early_stopping_steps")

NOT_QUANTISED = "The frozen weights aren't quantised. Broadloom has only `model.quantize: nf4`."
OWN_TEMPLATE = (
    "The model's own chat template is used, or Broadloom's if it has none. To change it, set model.chat_template."
)


def translate_arguments(t: Translation, micro_batch_size: int, data_ranks: int) -> None:
    """The defaults are transformers', unless others have been assumed."""
    t.carry("output", "output_dir", str)
    t.carry("seed", "seed", int, 42)
    if (steps := t.take("max_steps", int, -1)) > 0:
        t.put("training.steps", steps)
        t.drop("num_epochs num_train_epochs")
    else:
        t.carry("training.epochs", "num_epochs num_train_epochs", int | float, 3)
    t.put("training.batch_size", micro_batch_size * t.take("gradient_accumulation_steps", PositiveInt, 1) * data_ranks)
    _precision(t)
    _optimizer(t)
    _schedule(t)
    _validation_and_saving(t)
    if "tensorboard" in t.take_list("report_to") or t.take("use_tensorboard", bool):
        t.put("logging.tensorboard", True)
    t.carry("logging.wandb", "wandb_project", str, "huggingface" if "wandb" in t.take_list("report_to") else None)
    if t.take("resume_from_checkpoint", bool | str):
        t.note("resume_from_checkpoint", "Another trainer's checkpoint can't be resumed. Name it as model.pretrained.")
    t.drop(_IRRELEVANT)


def note_packing(t: Translation, key: str) -> None:
    t.note(
        f"{key} is off",
        "Broadloom always packs examples into rows, so a step may hold more of them, and an epoch fewer steps. "
        "To get as many steps as before, lower training.batch_size.",
    )


def hub_split(split: str | None) -> dict[str, Any]:
    """A source's keys for a split that may have a slice, as `train[:1000]` has."""
    first = re.fullmatch(r"(\w+)\[0?:(\d+)]", split or "")
    name = first[1] if first else split
    return {"split": None if name == "train" else name, "limit": int(first[2]) if first else None}


def note_pairs(t: Translation, key: str) -> None:
    t.note(
        key, "Both answers of a pair share one row here, each with the prompt. Double data.sequence_length to keep all."
    )


def hold_out(t: Translation, key: str) -> None:
    if (size := t.take(key, NonNegativeFloat, 0)) >= 1:
        t.note(key, "Broadloom holds out a share, not a count. This config holds out 1%: see data.validation_share.")
    t.put("data.validation_share", 0.01 if size >= 1 else size or None)


def _precision(t: Translation) -> None:
    asked = t.take("bf16", bool | str)
    halves = [key for key in ("fp16", "float16") if t.take(key, bool | str) is True]
    if asked in (True, "true", "yes") or t.take("pure_bf16 bfloat16", bool):
        t.put("training.precision", "bf16")
    elif halves:
        t.note(halves[0], "Broadloom has no float16, and computes in bf16 on a GPU.")
    elif asked is False and t.take("fp16", bool | str) is False:
        t.put("training.precision", "fp32")
    t.put("training.precision", "fp8" if t.take("fp8", bool) else None)
    t.drop("pure_bf16 bfloat16 fp8_*")


def _optimizer(t: Translation) -> None:
    name = t.take("optimizer optim", str, "adamw")
    if re.search("[48]bit|fp8", name):
        t.put("optimizer.state", "compact")
    if name == "muon" or t.take("use_muon", bool):
        t.put("optimizer.name", "muon")
    elif not _PLAIN_ADAMW.match(name):
        t.note("optimizer" if t.take("optimizer") else "optim", "AdamW is used in its place.")
    t.carry("optimizer.lr", "learning_rate", float, 5e-5)
    t.put("optimizer.betas", [t.take("adam_beta1", float, 0.9), t.take("adam_beta2", float, 0.999)])
    t.carry("optimizer.eps", "adam_epsilon adam_eps", float)
    t.carry("optimizer.weight_decay", "weight_decay", float, 0.0)
    t.carry("optimizer.clip", "max_grad_norm", float)


def _schedule(t: Translation) -> None:
    key = "lr_scheduler" if t.take("lr_scheduler") else "lr_scheduler_type"
    name = t.take(key, str, "linear")
    if name not in _SCHEDULES:
        t.note(key, "A cosine schedule is used in its place.")
    t.put("optimizer.schedule", _SCHEDULES.get(name, "cosine"))
    steps, ratio = t.take("warmup_steps", NonNegativeFloat, 0), t.take("warmup_ratio", float, 0)
    if name == "constant":  # which transformers runs without its warm-up
        return
    if steps >= 1:
        t.put("optimizer.warmup_steps", int(steps))
    else:
        t.put("optimizer.warmup_ratio", steps or ratio or None)
    share = t.take("cosine_min_lr_ratio lr_scheduler_kwargs.min_lr_rate lr_scheduler_kwargs.min_lr_ratio", float)
    t.carry("optimizer.min_lr", "lr_scheduler_kwargs.min_lr", float, share and share * t.get("optimizer.lr"))
    if name == "warmup_stable_decay":
        t.carry("optimizer.decay_steps", "lr_scheduler_kwargs.num_decay_steps", int)
        if t.take("lr_scheduler_kwargs.decay_type") != "linear":
            t.note(key, "The last stretch falls linearly here.")


def _validation_and_saving(t: Translation) -> None:
    validates = t.get("data.validation") or t.get("data.validation_share")
    every = _interval(t, "eval_steps")
    if validates and every:
        t.put("training.evaluate_every", every)
        t.carry("training.patience", " ".join(_PATIENCE), int)
        t.put("checkpoint.export", "best" if t.take("load_best_model_at_end", bool) else None)
        t.drop("metric_for_best_model", when=("loss", "eval_loss"))
    for key in (*_PATIENCE, "load_best_model_at_end") if not (validates and every) else ():
        if t.take(key, int):
            t.note(key, "This needs data to validate on, and an interval in steps as training.evaluate_every.")
    t.put("checkpoint.every", _interval(t, "save_steps"))
    t.put("checkpoint.keep", t.take("save_total_limit", int) or None)


def _interval(t: Translation, key: str) -> int | None:
    """A share of a run that is given in epochs can't be told in steps yet, and changes no weight."""
    every = t.take(key, NonNegativeFloat, 0)
    return math.ceil(every if every >= 1 else every * (t.get("training.steps") or 0)) or None
