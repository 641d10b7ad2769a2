"""Answers the prompts of the config at each validation, into `samples.jsonl`."""

import logging

import torch

from broadloom.config.schema import Config, SamplesConfig
from broadloom.engine.engine import Engine
from broadloom.errors import BroadloomError, ConfigError, summary
from broadloom.generation.generator import Generator
from broadloom.generation.prompts import encode_prompts
from broadloom.generation.whole import whole_model
from broadloom.report.history import SAMPLES_FILE, Answer, Answers
from broadloom.spec.architecture import Architecture
from broadloom.text import Conversation, Tokenizer
from broadloom.training.logs.journal import record_answers

logger = logging.getLogger(__name__)

BATCH_SIZE = 64


class PromptSampler:
    def __init__(
        self, config: Config, settings: SamplesConfig, tokenizer: Tokenizer, architecture: Architecture
    ) -> None:
        """Refuses a prompt that the model can't take."""
        self._config, self._settings, self._tokenizer = config, settings, tokenizer
        self._prompts = [_request(prompt, settings.chat) for prompt in settings.prompts]
        try:
            encode_prompts(self._prompts, tokenizer, architecture)
        except BroadloomError as error:
            raise ConfigError("samples.prompts", str(error)) from None

    def answer(self, engine: Engine, step: int) -> None:
        """Every rank calls this together. Training is the same with it or without, and goes on if it fails."""
        is_first = engine.world.everyone.rank == 0
        try:
            model = whole_model(engine)
            if is_first:
                self._write(step, Generator(model, self._tokenizer))
        except (BroadloomError, torch.OutOfMemoryError) as error:
            logger.warning(f"No samples at step {step}: {summary(error)}")

    def _write(self, step: int, generator: Generator) -> None:
        sampling = self._settings.model_dump(exclude={"prompts", "chat"})
        results = generator.generate(self._prompts, BATCH_SIZE, seed=self._config.seed, **sampling)
        pairs = zip(self._settings.prompts, results, strict=True)
        answers = Answers(step, [Answer(prompt, result.text, result.finish) for prompt, result in pairs])
        record_answers(self._config.output, SAMPLES_FILE, answers)


def _request(prompt: str | list[dict[str, str]], chat: bool) -> str | Conversation:
    if isinstance(prompt, str):
        return Conversation.asking(prompt) if chat else prompt
    return Conversation(prompt)
