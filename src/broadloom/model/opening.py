"""From a config to the architecture of its model. Native ones need no torch."""

import logging
from typing import Any

from broadloom.config.schema import Config, ModelConfig
from broadloom.errors import BroadloomError, ConfigError, NotNativeError
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import resolve_architecture

logger = logging.getLogger(__name__)


def open_architecture(model: ModelConfig, vocabulary: int | None = None, given: Any = None) -> Architecture:
    """`vocabulary` is the tokenizer's size, with the added special tokens. `given` is the user's own model."""
    reason = None
    if given is None and model.implementation != "transformers":
        try:
            return resolve_architecture(model, vocabulary)
        except NotNativeError as error:
            if model.implementation == "native":
                raise ConfigError("model.implementation", f"can't be native. {error} Remove this key.") from None
            reason = error.reason

    from broadloom.model.modules.architecture import open_given, open_modules

    architecture = open_modules(model, vocabulary) if given is None else open_given(given, model, vocabulary)
    if reason:
        logger.info(f"Taking transformers' layers, because of {reason}")
    return architecture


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
