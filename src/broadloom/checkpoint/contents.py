"""What a checkpoint holds beside the trainer's state, and what it leaves out."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from broadloom.checkpoint.manifest import StoredParameter
from broadloom.config import Config
from broadloom.config.jsonfile import json_text
from broadloom.engine.state import Piece
from broadloom.errors import ConfigError
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import config_json
from broadloom.spec.objectives import OBJECTIVES
from broadloom.spec.parameters import Parameter
from broadloom.text import Tokenizer


def describe_model(config: Config, architecture: Architecture, tokenizer: Tokenizer, folder: Path) -> None:
    """Write config.json and the tokenizer's files."""
    rows = OBJECTIVES[config.objective].rows
    # Where the rows may be text or chats, a template of the user's own says that it was chats.
    chat = bool(config.model.chat_template) if rows == "text or answers" else rows != "text"
    settings = config_json(architecture) | tokenizer.config_ids(chat)
    # Servers refuse a context beyond max_position_embeddings, so it must allow for the rows that were trained.
    if (length := config.data.sequence_length) > architecture.max_positions:
        settings.get("text_config", settings)["max_position_embeddings"] = length
    (folder / "config.json").write_text(json_text(settings))
    tokenizer.save(folder, chat)


def borrowed_parameters(
    config: Config, architecture: Architecture, parameters: Iterable[Parameter]
) -> dict[str, StoredParameter]:
    """The weights that checkpoints leave to the base model. Buffers may move, and an adapter may bring its tables."""
    own = {"buffer", "embedding"} if config.model.adapter and "vocab_size" in config.model.architecture else {"buffer"}
    left_out = [
        p for p in parameters if p.quantized or (config.checkpoint.adapter_only and p.frozen and p.role not in own)
    ]
    modules = architecture.modules
    if left_out and config.checkpoint.enabled and modules and (modules.is_given or not config.model.pretrained):
        key = "model.quantize" if config.model.quantize else "checkpoint.adapter_only"
        raise ConfigError(key, "needs the model in files, to read it again. Save it, and give it as model.pretrained.")
    return {
        p.name: StoredParameter(shape=p.shape, frozen=True, borrowed=True, quantized=p.quantized, parts=[])
        for p in left_out
    }


def carried_piece(name: str, tensor: Tensor) -> Piece:
    """Of a tensor that only the export needs."""
    parameter = Parameter(name, tuple(tensor.shape), "buffer", frozen=True)
    return Piece(
        parameter, Box.whole(parameter), {"weight": tensor.reshape(parameter.matrix)}, primary=True, carried=True
    )
