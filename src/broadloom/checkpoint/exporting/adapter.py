"""A LoRA checkpoint as an adapter that peft loads."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from broadloom.checkpoint.files import Planned, write_safetensors, write_text
from broadloom.checkpoint.reading import Checkpoint
from broadloom.checkpoint.weights import stored_in
from broadloom.config.adapters import is_low_rank
from broadloom.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from broadloom.config.jsonfile import json_text
from broadloom.model.sources.pretrained import whole
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Experts, Linear

logger = logging.getLogger(__name__)


def write_adapter(checkpoint: Checkpoint, architecture: Architecture, base: str | None, folder: Path) -> None:
    lora, weights = checkpoint.manifest.setup.lora, stored_in(checkpoint, architecture).weights
    assert lora is not None
    parameters, model = checkpoint.manifest.parameters, checkpoint.manifest.setup.config.get("model", {})
    stacks = [name for name, each in parameters.items() if is_low_rank(name) and len(each.shape) == 3]
    sources = {name: name for name in parameters if is_low_rank(name) and name not in stacks}  # peft's name, and ours
    # peft may find the same short names in a vision tower or among experts, so there they are given in full.
    short = architecture.is_native and not architecture.outer and not any(architecture.find(Experts))
    targets = sorted({name.split(".")[-3] if short else name.rsplit(".", 2)[0] for name in sources})
    embedding, head = architecture.tables[0].removesuffix(".weight"), architecture.head_name
    # Rows that were added to the vocabulary aren't in the base model, even if they stayed frozen.
    grown = model.get("special_tokens") or (model.get("adapter") and "vocab_size" in model["architecture"])
    tables = [embedding, head] if lora.train_embeddings or grown else []
    sources |= {f"{table}.weight": f"{embedding if architecture.tied else table}.weight" for table in tables}

    tensors = {name: whole(weights, own) for name, own in sources.items()}
    tensors |= dict(_as_peft_stacks(name, whole(weights, name)) for name in stacks)
    planned = [Planned(f"base_model.model.{name}", tuple(each.shape), torch.float32) for name, each in tensors.items()]
    folder.mkdir()
    write_safetensors(folder / ADAPTER_WEIGHTS, planned, tensors.values())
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
    if stacks:
        settings["target_parameters"] = sorted({name.rsplit(".", 2)[0] for name in stacks})
    if tables and architecture.tied:
        settings["ensure_weight_tying"] = True
    if tables:
        logger.warning(
            "The adapter holds the whole embedding and head, as modules_to_save. peft loads it, but vLLM refuses such "
            "an adapter, so serve the merged model beside it."
        )
    write_text(folder / ADAPTER_CONFIG, json_text(settings))


def _as_peft_stacks(name: str, stack: Tensor) -> tuple[str, Tensor]:
    """peft wraps the experts' module once for each stack, the gates innermost, and joins the experts along the rank."""
    name = name.replace(".gate_up_proj.", ".base_layer.").replace(".down_proj.", ".")
    return name, stack.flatten(0, 1) if ".lora_A." in name else stack.permute(1, 2, 0).flatten(1)
