"""A LoRA checkpoint as an adapter that peft loads."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from broadloom.checkpoint.files import Planned, write_safetensors, write_text
from broadloom.checkpoint.reading import Checkpoint
from broadloom.checkpoint.weights import stored_in
from broadloom.config.adapters import STACKS, is_low_rank
from broadloom.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from broadloom.config.jsonfile import json_text
from broadloom.config.schema import LoraConfig
from broadloom.model.sources.pretrained import whole
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Linear

logger = logging.getLogger(__name__)


def write_adapter(checkpoint: Checkpoint, architecture: Architecture, base: str | None, folder: Path) -> None:
    lora, weights = checkpoint.manifest.setup.lora, stored_in(checkpoint, architecture).weights
    assert lora is not None
    adapters = list(filter(is_low_rank, weights.shapes))
    linears, stacks = ([name for name in adapters if len(weights.shapes[name]) == axes] for axes in (2, 3))
    tables = _whole_tables(lora, checkpoint.manifest.setup.model, architecture)

    tensors = {name: whole(weights, name) for name in linears}
    tensors |= {f"{table}.weight": whole(weights, own) for table, own in tables.items()}
    tensors |= dict(_as_peft_stacks(name, whole(weights, name)) for name in stacks)
    planned = [Planned(f"base_model.model.{name}", tuple(each.shape), torch.float32) for name, each in tensors.items()]
    folder.mkdir()
    write_safetensors(folder / ADAPTER_WEIGHTS, planned, tensors.values())
    write_text(folder / ADAPTER_CONFIG, json_text(_settings(lora, architecture, base, linears, stacks, list(tables))))
    if tables:
        logger.warning(
            "The adapter holds the whole embedding and head, as modules_to_save. peft loads it, but vLLM refuses such "
            "an adapter, so serve the merged model beside it."
        )


def _whole_tables(lora: LoraConfig, model: dict[str, Any], architecture: Architecture) -> dict[str, str]:
    """If the adapter must hold the embedding and the head: each of those modules, with the name of its weight."""
    # Rows that were added to the vocabulary aren't in the base model, even if they stayed frozen.
    grown = model.get("special_tokens") or (model.get("adapter") and "vocab_size" in model["architecture"])
    if not (lora.train_embeddings or grown):
        return {}
    embedding, head = architecture.tables
    return {embedding.removesuffix(".weight"): embedding, architecture.head_name: head}


def _settings(
    lora: LoraConfig,
    architecture: Architecture,
    base: str | None,
    linears: list[str],
    stacks: list[str],
    tables: list[str],
) -> dict[str, Any]:
    # peft may find the same short names in a vision tower or among experts, so there they are given in full.
    short = architecture.is_native and not architecture.outer and not architecture.has_experts
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "use_rslora": lora.rslora,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "target_modules": sorted({name.split(".")[-3] if short else name.rsplit(".", 2)[0] for name in linears}),
        "layers_to_transform": lora.layers if short else None,
        "fan_in_fan_out": any(linear.transposed for linear in architecture.find(Linear)),
        "modules_to_save": [table.rpartition(".")[2] for table in tables] or None,
    }
    if stacks:
        settings["target_parameters"] = sorted({name.rsplit(".", 2)[0] for name in stacks})
    if tables and architecture.tied:
        settings["ensure_weight_tying"] = True
    return settings


def _as_peft_stacks(name: str, stack: Tensor) -> tuple[str, Tensor]:
    """peft joins the experts along the rank."""
    for own, wrapped in STACKS.items():
        name = name.replace(f".experts.{own}.lora_", wrapped)
    return name, stack.flatten(0, 1) if ".lora_A." in name else stack.permute(1, 2, 0).flatten(1)
