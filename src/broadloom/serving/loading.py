"""From a MODEL argument to generated text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from broadloom.checkpoint import open_weights
from broadloom.checkpoint.weights import open_frozen
from broadloom.config.schema import ModelConfig
from broadloom.errors import BroadloomError
from broadloom.generation.generator import Generation, Generator
from broadloom.generation.sampling import Sampling
from broadloom.generation.transformers_decoder import TransformersModel
from broadloom.model.opening import open_architecture
from broadloom.model.precision import DTYPES, default_precision
from broadloom.model.standalone import Transformer
from broadloom.text import Conversation, load_tokenizer


def load_generator(model: str | Path, device: str | None = None, precision: str | None = None) -> Generator:
    """Load a hub name, a Hugging Face folder, an adapter or a run folder: by default in bf16 on a GPU, else in fp32."""
    place = choose_device(device)
    precision = precision or default_precision(place)
    if precision not in ("fp32", "bf16"):
        raise BroadloomError(f"precision must be fp32 or bf16, not {precision!r}.")
    config = ModelConfig(pretrained=str(model))
    architecture, tokenizer = open_architecture(config), load_tokenizer(config)
    if architecture.is_native:
        units, source = open_frozen(model, architecture)
        return Generator(Transformer(architecture, source, place, DTYPES[precision], units), tokenizer)
    return Generator(
        TransformersModel(architecture, open_weights(model, architecture), place, DTYPES[precision]), tokenizer
    )


def generate(
    model: str | Path,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    chat: bool = False,
    device: str | None = None,
    precision: str | None = None,
    **sampling: Any,
) -> Generation:
    """Continue a text, or answer a list of messages. With `chat`, a text is the user's message.

    `sampling` takes max_new_tokens, temperature, top_k, top_p, seed, stop, stop_tokens and ignore_end. For many
    prompts, or to stream, keep the model loaded with `load_generator`.
    """
    Sampling(**sampling)  # a mistake shows before the model loads
    request = Conversation(prompt) if not isinstance(prompt, str) else Conversation.asking(prompt) if chat else prompt
    return load_generator(model, device, precision).generate([request], **sampling)[0]


def choose_device(name: str | None) -> torch.device:
    if name not in (None, "cpu", "cuda"):
        raise BroadloomError(f"device must be cpu or cuda, not {name!r}. Choose a GPU with CUDA_VISIBLE_DEVICES.")
    if name == "cuda" and not torch.cuda.is_available():
        raise BroadloomError(f"torch {torch.__version__} finds no GPU. Use the device cpu.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
