"""From a config to the architecture of its model. Native ones need no torch."""

from broadloom.config.schema import Config, ModelConfig
from broadloom.errors import BroadloomError, ConfigError
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import resolve_architecture


def open_architecture(model: ModelConfig, vocabulary: int | None = None) -> Architecture:
    """`vocabulary` is the tokenizer's size, with the added special tokens."""
    return resolve_architecture(model, vocabulary)


def open_teacher(config: Config, student: Architecture) -> Architecture | None:
    """Its vocabulary is padded as the student's is, so that each tensor rank holds the same tokens of both."""
    if config.distill is None:
        return None
    try:
        own = open_architecture(model := ModelConfig(pretrained=config.distill.teacher))
        padded = model.model_copy(update={"architecture": {"vocab_size": student.vocab_size}})
        return own if own.vocab_size == student.vocab_size else open_architecture(padded)
    except BroadloomError as error:
        raise ConfigError("distill.teacher", str(error)) from None
