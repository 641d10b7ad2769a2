"""A LoRA checkpoint as an adapter that peft loads."""

import logging
from pathlib import Path

import torch

from broadloom.checkpoint.files import Planned, write_safetensors, write_text
from broadloom.checkpoint.reading import Checkpoint
from broadloom.checkpoint.weights import stored_in
from broadloom.config.adapters import is_low_rank
from broadloom.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from broadloom.config.jsonfile import json_text
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Linear

logger = logging.getLogger(__name__)


def write_adapter(checkpoint: Checkpoint, architecture: Architecture, base: str | None, folder: Path) -> None:
    lora, weights = checkpoint.manifest.setup.lora, stored_in(checkpoint, architecture).weights
    assert lora is not None
    parameters, model = checkpoint.manifest.parameters, checkpoint.manifest.setup.config.get("model", {})
    sources = {name: name for name in parameters if is_low_rank(name)}  # peft's name for each, and ours
    # A vision tower may have layers of the same short names, so where there may be one, they are given in full.
    short = architecture.is_native and not architecture.outer
    targets = sorted({name.split(".")[-3] if short else name.rsplit(".", 2)[0] for name in sources})
    embedding, head = architecture.tables[0].removesuffix(".weight"), architecture.head_name
    # Rows that were added to the vocabulary aren't in the base model, even if they stayed frozen.
    grown = model.get("special_tokens") or (model.get("adapter") and "vocab_size" in model["architecture"])
    tables = [embedding, head] if lora.train_embeddings or grown else []
    sources |= {f"{table}.weight": f"{embedding if architecture.tied else table}.weight" for table in tables}

    planned = [
        Planned(f"base_model.model.{name}", parameters[own].shape, torch.float32) for name, own in sources.items()
    ]
    boxes = ((name, Box(*map(range, parameters[name].shape))) for name in sources.values())
    folder.mkdir()
    values = (weights.read(name, box) for name, box in boxes)
    write_safetensors(folder / ADAPTER_WEIGHTS, planned, values)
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
        "target_modules": targets,
        "layers_to_transform": lora.layers if short else None,
        "fan_in_fan_out": any(linear.transposed for linear in architecture.find(Linear)),
        "modules_to_save": [table.rpartition(".")[2] for table in tables] or None,
    }
    if tables and architecture.tied:
        settings["ensure_weight_tying"] = True
    if tables:
        logger.warning(
            "The adapter holds the whole embedding and head, as modules_to_save. peft loads it, but vLLM refuses such "
            "an adapter, so serve the merged model beside it."
        )
    write_text(folder / ADAPTER_CONFIG, json_text(settings))
