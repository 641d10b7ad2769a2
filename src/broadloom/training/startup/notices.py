"""What a run says before its first step: what it trains, how, and what deserves a second look."""

import logging

import torch

from broadloom import ops
from broadloom.attention import attention_backend
from broadloom.model.layers.attention import pattern_of
from broadloom.model.precision import DTYPES
from broadloom.model.weights import WeightSource
from broadloom.plan.job import Job
from broadloom.plan.layout.buffers import Box
from broadloom.spec.layers import Attention
from broadloom.spec.units import parameters_of
from broadloom.text import Tokenizer
from broadloom.training.devices import device_name

logger = logging.getLogger(__name__)

_FAINT, _ALIKE = 0.02, 0.999  # a share of the typical norm, and a cosine with the next token's row
_BACKENDS = {"cudnn": "cuDNN", "triton": "Triton", "torch": "plain torch"}


def announce(job: Job, device: torch.device, steps: int, rows_per_epoch: int) -> None:
    config, parameters = job.config, parameters_of(job.units)
    total, trained = sum(p.size for p in parameters), sum(p.size for p in parameters if not p.frozen)
    rows, length = config.training.batch_size, config.data.sequence_length
    share = "" if trained == total else f", {trained:,} trained"
    logger.info(f"Model: {job.architecture.model_type}, {total:,} parameters{share}, in {job.precision}.")
    shape = f"prompts x {job.objective.samples} samples" if job.objective.samples else f"x {length} tokens"
    logger.info(f"Data: {steps:,} steps of {rows} {shape}, {steps * rows / rows_per_epoch:.3g} epochs.")
    logger.info(f"Layout: {_layout(job, device)}.")
    logger.info(f"Path: {_path(job, device)}.")
    _warn(job, steps)
    if device.type == "cpu" and job.precision == "bf16":
        logger.warning("Many CPUs are far slower in bf16 than in fp32. If steps drag, set training.precision=fp32.")


def _layout(job: Job, device: torch.device) -> str:
    grid, training = job.grid, job.config.training
    parts = [f"{grid.ranks} x {device_name(device)}"]
    parts += [f"{axis} {size}" for axis, size in vars(grid).items() if size > 1 and axis != "shards"]
    if grid.shards > 1:
        parts.append(f"ZeRO-{job.config.parallel.zero} over {grid.shards}")
    for key in ("micro_batch_size", "recompute_layers"):
        parts.append(f"{key} {getattr(job, key)}" + " (picked)" * (getattr(training, key) is None))
    if job.keep_gathered and grid.shards > 1:
        parts.append(f"keep_gathered {job.keep_gathered}" + " (picked)" * (training.keep_gathered is None))
    for key in ("recompute_activations", "offload_inputs", "slice_feed_forward", "cuda_graph"):
        if getattr(job, key):
            parts.append(key + " (picked)" * (getattr(training, key) is None))
    return ", ".join(parts)


def _path(job: Job, device: torch.device) -> str:
    if not job.architecture.is_native:
        return job.architecture.modules.describe(device)
    shape = job.micro_batch_size, job.config.data.sequence_length
    one = torch.empty((), dtype=DTYPES[job.precision], device=device)

    def backends(bounds: torch.Tensor | None) -> str:
        names = {
            attention_backend(
                one.expand(*shape, a.heads, a.head_dim), pattern_of(a), cu_seqlens=bounds, window=a.window, cap=a.cap
            )
            for a in job.architecture.find(Attention)
        }
        return " and ".join(sorted(_BACKENDS[name] for name in names))

    whole, packed = backends(None), backends(one.new_zeros(2, dtype=torch.int32))
    attention = packed if whole == packed or job.cuda_graph else f"{whole} for whole rows, {packed} for packed ones"
    kernels = "Triton kernels" if ops.uses_kernels(device) else "plain torch ops"
    return f"native layers on {kernels}; attention by {attention}"


def _warn(job: Job, steps: int) -> None:
    config, a = job.config, job.architecture
    patterns = ((pattern_of(attention), attention.kv_heads) for attention in a.find(Attention))
    for heads in {kv_heads for pattern, kv_heads in patterns if pattern and not pattern.covers_past(kv_heads)}:
        logger.warning(
            f"In the sparse layers, the {heads} KV heads together leave part of the past unread. "
            f"Use a stride of at most {heads} with the default head_step, or set dense_heads to 1."
        )
    if config.data.sequence_length > a.max_positions:
        logger.warning(
            f"Rows have {config.data.sequence_length} tokens, but the model declares {a.max_positions} positions. "
            "Raise model.architecture.max_position_embeddings, so that the export says what it was trained for."
        )
    if config.optimizer.warmup_steps > steps:
        logger.warning(f"The run ends after {steps} steps, before its warm-up of {config.optimizer.warmup_steps} does.")


def warn_of_frozen_tokens(job: Job, tokenizer: Tokenizer, weights: WeightSource, has_chats: bool) -> None:
    """Of a token that the run needs, that the model has never learnt, and that LoRA can't teach it."""
    model = job.config.model
    if not model.lora or model.lora.train_embeddings:
        return
    remedy = "LoRA leaves the embedding frozen, so it can't be learnt. Set model.lora.train_embeddings."
    if model.special_tokens:
        logger.warning(f"{model.special_tokens[0]} may be a new token. {remedy}")
    elif has_chats and (end := tokenizer.stops(chat=True)[0]) not in tokenizer.stop_tokens:
        logger.warning(f"Turns end with {tokenizer.decode([end])}, which this model doesn't stop at. {remedy}")
    # The built-in templates ask a model to write nothing new.
    elif has_chats and tokenizer.has_chat_template and (untrained := _untrained(job, weights, tokenizer.chat_tokens())):
        logger.warning(f"Chats need {tokenizer.decode(untrained[:1])}, which this model has never learnt. {remedy}")


def _untrained(job: Job, weights: WeightSource, tokens: list[int]) -> list[int]:
    """Pretraining leaves the rows of tokens that it never meets near zero, or pushes them all the same way."""
    found: set[int] = set()
    for table in (one for one in parameters_of(job.units) if one.name in job.architecture.tables):
        size, columns = table.shape[0], range(table.shape[1])
        typical = weights.read(table, Box(range(min(size, 1024)), columns)).float().norm(dim=1).median()
        for token in tokens:
            first = max(token - 1, 0)
            rows = weights.read(table, Box(range(first, min(token + 2, size)), columns)).float()
            alike = torch.cosine_similarity(rows, rows[token - first : token - first + 1]) > _ALIKE
            if rows[token - first].norm() < _FAINT * typical or alike.sum() > 1:
                found.add(token)
    return [token for token in tokens if token in found]
