"""Rules that span keys, so that no setting is accepted and then ignored."""

import math
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from broadloom.config.schema import Config, GrpoConfig, RewardConfig
from broadloom.errors import ConfigError, suggestion

# Each with the key that it reads.
_BUILT_IN_REWARDS = {"number": "field", "exact": "field", "pattern": "pattern", "length": "tokens"}


def contradictions(config: Config) -> Iterator[ConfigError]:
    """Settings under which the run would not be the one that the user asked for."""
    for section in (_model_contradictions, _run_contradictions, _objective_contradictions, _source_contradictions):
        yield from section(config)


def keys_that_need_validation(config: Config) -> list[str]:
    return [key for key in ("training.patience", "checkpoint.export") if _is_changed(config, key)]


def _model_contradictions(config: Config) -> Iterator[ConfigError]:
    model, training = config.model, config.training
    for key in ("targets", "layers"):
        if model.lora and getattr(model.lora, key) == ():
            yield ConfigError(f"model.lora.{key}", "is empty, so nothing gets an adapter. Leave it out for all.")
    if model.quantize and not (model.lora or model.freeze):
        yield ConfigError("model.quantize", "only applies to frozen weights. Add model.lora, or remove this key.")
    if model.quantize and training.precision == "fp8":
        yield ConfigError("model.quantize", "can't be combined with training.precision fp8. Use bf16.")
    if config.checkpoint.adapter_only and not (model.lora and model.pretrained):
        yield ConfigError("checkpoint.adapter_only", "needs model.lora and model.pretrained. Remove this key.")


def _run_contradictions(config: Config) -> Iterator[ConfigError]:
    training, optimizer = config.training, config.optimizer
    if training.steps is None and training.epochs is None:
        yield ConfigError("training", "give the length of the run, as training.steps or training.epochs.")
    if training.steps is not None and training.epochs is not None:
        yield ConfigError("training.epochs", "training.steps is given too. Remove one, or set it to null.")
    if training.offload_inputs and training.recompute_layers == 0:
        yield ConfigError(
            "training.offload_inputs", "only applies to recomputed blocks. Set training.recompute_layers."
        )
    if optimizer.min_lr > optimizer.lr:
        yield ConfigError("optimizer.min_lr", f"the floor is above optimizer.lr, which is {optimizer.lr}.")
    if optimizer.warmup_steps and optimizer.warmup_ratio:
        yield ConfigError("optimizer.warmup_ratio", "optimizer.warmup_steps is given too. Remove one, or set it to 0.")
    for key in keys_that_need_validation(config) if training.evaluate_every is None else ():
        yield ConfigError(key, "compares validations, but there is only one, at the end. Give training.evaluate_every.")
    if config.checkpoint.export == "best" and not config.checkpoint.keep_best:
        yield ConfigError("checkpoint.export", "best needs that step's checkpoint. Leave checkpoint.keep_best on.")
    if optimizer.decay_steps is not None and optimizer.schedule != "wsd":
        yield ConfigError("optimizer.decay_steps", "only applies with `schedule: wsd`. Set that, or remove this key.")


def _objective_contradictions(config: Config) -> Iterator[ConfigError]:
    if config.objective == "distill" and config.distill is None:
        yield ConfigError("objective", "distill needs a teacher. Give distill.teacher.")
    if config.objective != "distill" and config.distill is not None:
        yield ConfigError("distill", "only applies with `objective: distill`. Set that, or remove this section.")
    if config.objective != "dpo" and _is_changed(config, "dpo.beta"):
        yield ConfigError("dpo.beta", "only applies with `objective: dpo`. Set that, or remove this key.")
    if config.training.z_loss and config.objective not in ("pretrain", "sft"):
        yield ConfigError("training.z_loss", f"only applies to pretrain and sft, not {config.objective}. Remove it.")
    for key in ("tensor", "pipeline", "expert"):
        if config.samples and getattr(config.parallel, key) > 1:
            problem = f"needs the whole model on a rank, but parallel.{key} splits it."
            yield ConfigError("samples", f"{problem} Remove one, or run `broadloom generate` on a checkpoint.")
    if config.objective == "grpo":
        yield from _grpo_contradictions(config)
    elif config.grpo != GrpoConfig():
        yield ConfigError("grpo", "only applies with `objective: grpo`. Set that, or remove this section.")


def _grpo_contradictions(config: Config) -> Iterator[ConfigError]:
    for key in ("tensor", "pipeline", "expert"):
        if getattr(config.parallel, key) > 1:
            problem = "splits the model, and grpo needs it whole on a rank to sample from."
            yield ConfigError(f"parallel.{key}", f"{problem} Remove it, and save memory with parallel.zero.")
    if config.model.lora and config.model.lora.dropout:
        yield ConfigError("model.lora.dropout", "would make grpo train other probabilities than it sampled. Remove it.")
    if config.grpo.beta and config.model.quantize and (not config.model.lora or config.model.lora.train_embeddings):
        yield ConfigError("grpo.beta", "with model.quantize needs a run that trains only adapters. Remove one of them.")
    if config.data.too_long == "truncate":
        yield ConfigError("data.too_long", "`truncate` is for sft and distill, since grpo answers a prompt whole.")
    if config.grpo.max_new_tokens >= (length := config.data.sequence_length):
        problem = f"leaves no room for a prompt in a row of {length} tokens."
        yield ConfigError("grpo.max_new_tokens", f"{problem} Lower it, or raise data.sequence_length.")
    for index, reward in enumerate(config.grpo.rewards):
        yield from _reward_contradictions(reward, f"grpo.rewards.{index}")


def _reward_contradictions(reward: RewardConfig, place: str) -> Iterator[ConfigError]:
    name, wanted = reward.function, _BUILT_IN_REWARDS.get(reward.function)
    if not wanted and not re.fullmatch(r".+:\w+", name):
        choices = f"Give `file.py:function`, or one of {', '.join(_BUILT_IN_REWARDS)}."
        yield ConfigError(place, f"there is no reward `{name}`.{suggestion(name, _BUILT_IN_REWARDS)} {choices}")
    if wanted and getattr(reward, wanted) is None:
        yield ConfigError(place, f"needs `{wanted}`, as in `{{function: {name}, {wanted}: ...}}`.")
    for key in ("field", "pattern", "tokens"):
        if key != wanted and getattr(reward, key) != RewardConfig.model_fields[key].default:
            yield ConfigError(f"{place}.{key}", f"means nothing to the reward {name}. Remove it.")
    try:
        re.compile(reward.pattern or "")
    except re.error as error:
        yield ConfigError(f"{place}.pattern", f"isn't a regular expression: {error}.")


def _source_contradictions(config: Config) -> Iterator[ConfigError]:
    validation = config.data.validation
    for index, source in enumerate(validation):
        if source.weight is not None:
            yield ConfigError(f"data.validation.{index}.weight", "validation sets aren't mixed. Remove the weight.")
        if source.name is not None and source.name in (earlier.name for earlier in validation[:index]):
            yield ConfigError(f"data.validation.{index}.name", f"another set is called {source.name}. Rename one.")


def idle_settings(config: Config) -> Iterator[ConfigError]:
    """Settings that do no harm, but have nothing to act on."""
    parallel = config.parallel
    rules = [
        (config.optimizer.schedule == "constant", "with a constant schedule", ["optimizer.min_lr"]),
        (not _is_changed(config, "optimizer.name"), "with AdamW, which has optimizer.betas", ["optimizer.momentum"]),
        (
            parallel.pipeline == 1,
            "without parallel.pipeline",
            ["parallel.defer_weight_gradients", "parallel.stages_per_rank", "parallel.schedule"],
        ),
        (config.grpo.updates == 1, "with one update a step", ["grpo.clip_low", "grpo.clip_high", "grpo.ratio"]),
        (parallel.pipeline > 1 and parallel.schedule == "1f1b", "with the 1f1b schedule", ["parallel.breadth"]),
        (
            min(config.logging.profile_steps, default=0) > (config.training.steps or math.inf),
            "past the run's last step",
            ["logging.profile_steps"],
        ),
        (
            not config.checkpoint.enabled,
            "while checkpoint.enabled is false",
            [f"checkpoint.{key}" for key in ("every", "keep", "milestone_every", "keep_best", "export")],
        ),
    ]
    for idle, when, keys in rules:
        yield from (ConfigError(key, f"has no effect {when}.") for key in keys if idle and _is_changed(config, key))


def _is_changed(config: Config, key: str) -> bool:
    # Compared with the default, because a run folder's resolved config spells out every key.
    *sections, name = key.split(".")
    section: Any = reduce(getattr, sections, config)
    return bool(getattr(section, name) != type(section).model_fields[name].default)
