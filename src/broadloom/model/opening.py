"""From a config to the architecture of its model. Native ones need no torch."""

from broadloom.config.schema import Config, ModelConfig
from broadloom.errors import BroadloomError, ConfigError
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import resolve_architecture


def open_architecture(model: ModelConfig, vocabulary: int | None = None) -> Architecture:
    """`vocabulary` is the tokenizer's size, with the added special tokens."""
    return resolve_architecture(model, vocabulary)


def open_teacher(config: Config) -> Architecture | None:
    if config.distill is None:
        return None
    try:
        return open_architecture(ModelConfig(pretrained=config.distill.teacher))
    except BroadloomError as error:
        raise ConfigError("distill.teacher", str(error)) from None
