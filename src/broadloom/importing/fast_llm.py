"""Fast-LLM's config. Its keys have moved between versions, so most settings are looked for under several names."""

import re
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from broadloom.errors import ConfigError
from broadloom.importing.fast_llm_model import MODEL, translate_model
from broadloom.importing.translation import Translation, source
from broadloom.importing.weights import translate_lora

_IRRELEVANT = """
    type model.type run profiling schedule model.multi_stage model.distributed optimizer.gradient_scaler
    training.logs training.num_workers training.prefetch_factor training.timeout training.wandb training.export
    training.checkpoint training.shutdown training.test_iters training.validation
    training.evaluations training.evaluators
    batch.*micro_batches batch.micro_sequence_length data.sampling.gpu data.gpu data.multiprocessing_context
    data.data_sample_warn_time_ms data.tokenizer data.*seed pretrained.load_config
    *.use_flash_attention *.implementation *.cross_entropy_* *.*recompute_level *.triton *.triton_rotary *.use_triton
    *.sequence_first *.debug_* *.parallel_embeddings *.vocab_parallel
"""


def translate(t: Translation) -> None:
    t.carry("output", "run.experiment_dir", str)
    t.carry("seed", "model.distributed.seed", int, 1234)
    t.put("training.steps", t.require("training.train_iters", PositiveInt))
    rows = _rows(t)
    translate_model(t)
    _batch(t, rows)
    _data(t)
    _losses(t)
    _lora(t)
    _optimizer(t)
    key = "model.distributed.compute_dtype model.distributed.training_dtype"
    precision = t.take(key, str, "fp32").replace("float", "fp").replace("bfp", "bf")
    if precision == "fp16":
        t.note(key.split()[0], "Broadloom has no float16, and computes in bf16.")
    t.put("training.precision", precision.replace("fp16", "bf16"))
    t.carry("parallel.zero", "model.multi_stage.zero_stage", int)
    t.carry("checkpoint.every", "training.checkpoint.interval", int)
    t.carry("checkpoint.keep", "training.checkpoint.keep", int)
    t.carry("checkpoint.milestone_every", "training.export.interval training.checkpoint.keep_every", int)
    t.carry("logging.wandb", "training.wandb.project_name" if t.take("training.wandb.entity_name") else "", str)
    t.drop(_IRRELEVANT)
    t.drop("*dropout *z_loss *_coefficient", when=(0,))
    t.drop("*lr_scale optimizer.*_scale optimizer.learning_rate.decay_power *.causal *.truncate_documents", when=(1,))


def _rows(t: Translation) -> int:
    """Those of a micro-batch."""
    if t.sections("batch"):
        t.carry("data.sequence_length", "batch.sequence_length", PositiveInt, 2048)
        return t.take("batch.micro_batch_size", PositiveInt, 1)
    # A micro-batch is one run of tokens, in which no document is longer than the limit.
    tokens = t.take("data.micro_batch_size", PositiveInt, 2048)
    longest = t.take("data.maximum_document_length", PositiveInt, tokens)
    t.put("data.sequence_length", length := tokens if tokens % longest else longest)
    if longest < length:
        t.note("data.maximum_document_length", "Documents are cut only where a row ends.")
    return tokens // length


def _batch(t: Translation, rows: int) -> None:
    split = {name: t.take(f"model.distributed.{name}_parallel", int, 1) for name in ("tensor", "pipeline")}
    rows *= t.data_ranks(**split, context=t.take("model.distributed.sequence_data_parallel", int, 1))
    for order in ("depth", "breadth"):
        rows *= t.take(f"schedule.{order}_first_micro_batches batch.{order}_first_micro_batches", PositiveInt, 1)
    t.carry("training.batch_size", "batch.batch_size", int, rows)
    if t.take("schedule.docs_per_step", int):
        t.note("schedule.docs_per_step", "A step has a fixed number of rows here, which is training.batch_size.")


def _optimizer(t: Translation) -> None:
    rate = "optimizer.learning_rate"
    t.carry("optimizer.lr", f"{rate}.base", float, 1e-4)
    t.put("optimizer.betas", [t.take("optimizer.beta_1", float, 0.9), t.take("optimizer.beta_2", float, 0.999)])
    t.carry("optimizer.eps", "optimizer.epsilon", float)
    t.carry("optimizer.weight_decay", "optimizer.weight_decay", float, 0.01)
    t.carry("optimizer.clip", "optimizer.gradient_norm_clipping", float)
    style = t.take(f"{rate}.decay_style", Literal["constant", "linear", "power", "cosine"], "constant")
    t.put("optimizer.schedule", "linear" if style == "power" else style)
    t.put("optimizer.warmup_steps", t.take(f"{rate}.warmup_iterations", int) or None)
    floor, end = t.take(f"{rate}.minimum", float), t.take(f"{rate}.decay_iterations", int)
    if style != "constant":
        t.put("optimizer.min_lr", floor)
        if end not in (None, t.get("training.steps")):
            t.note(f"{rate}.decay_iterations", "The decay ends with the run here, at training.steps.")


def _data(t: Translation) -> None:
    sets = {key.rpartition(".")[2]: _sources(t, key) for key in t.sections("data.datasets")}
    training = sets.pop("training", None) or sets.pop("Training", None) or _early_sources(t)
    if not training:
        raise ConfigError("data.datasets.training", "is missing, so there is nothing to train on.")
    t.put("data.train", training)
    validation = [
        {"name": name if len(s) == 1 else f"{name}-{i}"} | each for name, s in sets.items() for i, each in enumerate(s)
    ]
    t.put("data.validation", [{k: v for k, v in each.items() if k not in ("weight", "fim")} for each in validation])
    groups = ("training.evaluators", "training.evaluations", "training.validation")
    validates = validation or t.get("data.validation_share")
    for key in (*groups, *(key for group in groups for key in t.sections(group))) if validates else ():
        t.carry("training.evaluate_every", f"{key}.interval", int)
        steps = t.take(f"{key}.iterations {key}.evaluator.iterations", int)
        t.put("training.evaluate_rows", steps * t.get("training.batch_size") if steps else None)
    if t.take("batch.use_loss_masking_spans data.use_loss_masking_spans data.sampling.use_loss_masking_spans", bool):
        t.put("objective", "sft")


def _sources(t: Translation, key: str) -> list[dict[str, Any]]:
    kind = t.take(f"{key}.type", str, "file")
    if kind == "fim":
        return _with_fim(t, key, _sources(t, f"{key}.dataset"))
    if kind == "random":
        return [source("random")]
    if kind in ("file", "memmap"):
        return [source(t.require(f"{key}.path"))]
    if kind not in ("blended", "concatenated"):
        raise ConfigError(f"{key}.type", "can't be imported. Move this data set to a file, and give that `type: file`.")
    parts = [_sources(t, inner) for inner in t.sections(f"{key}.datasets")]
    weights = t.take_list(f"{key}.weights", float)
    t.drop(f"{key}.name")
    if any(len(part) != 1 for part in parts) or len(weights) != (len(parts) if kind == "blended" else 0):
        raise ConfigError(f"{key}.datasets", "should be plain data sets, and a blend needs a weight for each.")
    return [part[0] | ({"weight": weights[number]} if weights else {}) for number, part in enumerate(parts)]


def _early_sources(t: Translation) -> list[dict[str, Any]]:
    """Before data sets had names, a config had one path, or a weight before each of several."""
    kind, words = t.take("data.format", Literal["list", "random"], "list"), t.take_list("data.path")
    if kind == "random":
        t.drop("data.split")
        return [source("random")]
    if len(words) > 1 and not (len(words) % 2 == 0 and all(re.fullmatch(r"\d*\.?\d+", w) for w in words[::2])):
        raise ConfigError("data.path", "should be one path, or a weight before each of several.")
    pairs = zip(words[::2], words[1::2], strict=False)
    sources = [source(path, weight=float(weight)) for weight, path in pairs] or list(map(source, words))
    trained, *others = t.take_list("data.split", NonNegativeFloat) or (969, 30, 1)
    t.put("data.validation_share", others[0] / (trained + others[0]) if others and others[0] else None)
    return _with_fim(t, "data.fim", sources)


def _with_fim(t: Translation, key: str, sources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not (rate := t.take(f"{key}.rate", float)):
        t.drop(key)
        return sources
    markers = [t.take(f"{key}.{part}_token", str, f"<fim_{part}>") for part in ("prefix", "suffix", "middle")]
    fim = {"rate": rate, "suffix_first": t.take(f"{key}.spm_rate", float, 0.5), "tokens": markers}
    t.carry("model.tokenizer", f"{key}.tokenizer.path", str)
    t.drop(f"{key}.pad_token {key}.truncate_or_pad")
    return [each | {"fim": fim} for each in sources]


def _losses(t: Translation) -> None:
    """The head has any number of losses, each under a name of the user's."""
    losses = {t.require(f"{key}.type"): key for key in t.sections(f"{MODEL}.head.losses")}
    weights = {kind: t.take(f"{key}.weight", NonNegativeFloat, 1.0) for kind, key in losses.items()}
    main = [kind for kind in ("dpo", "distillation", "label") if weights.get(kind)]
    for kind in weights.keys() - {"dpo", "distillation", "label", "z_loss"}:
        advice = " Write this run by hand, with `objective: grpo`." * (kind in ("grpo", "gspo"))
        raise ConfigError(f"{losses[kind]}.type", f"this loss can't be imported.{advice}")
    z_loss = t.take(f"{MODEL}.head.logit_z_loss {MODEL}.logit_z_loss", float, weights.get("z_loss"))
    if main[:1] == ["dpo"]:
        t.put("objective", "dpo")
        t.carry("dpo.beta", f"{losses['dpo']}.beta", float, 1.0)
        t.note(
            f"{losses['dpo']}.reference_model", "The reference is the model as the run starts, and the only loss DPO's."
        )
        t.drop("reference_models *.use_preference*spans")
    elif main[:1] == ["distillation"]:
        teacher = "reference_models." + t.take(f"{losses['distillation']}.reference_model", str, "teacher")
        t.put("objective", "distill")
        t.put("distill.teacher", t.require(f"{teacher}.pretrained.path"))
        t.carry("distill.temperature", f"{losses['distillation']}.temperature", float)
        t.put("distill.label_weight", weights.get("label", 0) / sum(weights[kind] for kind in main) or None)
        t.drop(teacher)
    if z_loss and t.get("objective") in ("dpo", "distill"):
        t.note(f"{MODEL}: z_loss", "This objective has no z-loss here.")
    else:
        t.put("training.z_loss", z_loss or None)
    t.drop(f"{MODEL}.head.losses.*.loss_type", when=("cross_entropy", "forward_kl"))


def _lora(t: Translation) -> None:
    for key in (f"{MODEL}.peft", f"{MODEL}.transformer.peft"):
        if t.take(f"{key}.type", Literal["none", "lora"]) == "lora":
            t.put("model.lora.targets", ["q_proj", "v_proj"])
            translate_lora(t, f"{key}.rank", f"{key}.alpha", f"{key}.dropout", "")
            t.drop(f"{key}.freeze_others", when=(True,))
