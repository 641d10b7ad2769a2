"""What a run reads: its tokenizer, its models and its data. All ranks must find the same."""

import json
import zlib
from datetime import date
from typing import Any

from broadloom.checkpoint.reading import Checkpoint
from broadloom.checkpoint.resuming import tokenizer_of, with_saved_description
from broadloom.checkpoint.weights import weights_fingerprint
from broadloom.comm.agreement import on_first_rank, unhurried
from broadloom.comm.connect import Connection
from broadloom.config.checks import keys_that_need_validation
from broadloom.config.hub import checkpoint_folders
from broadloom.config.schema import Config
from broadloom.data import Continuation, PreparedData, prepare_data, show_progress
from broadloom.errors import ConfigError
from broadloom.model.modules.weights import fingerprint
from broadloom.model.opening import open_architecture, open_teacher
from broadloom.spec.huggingface import config_json
from broadloom.training.launch.preflight import require_same, require_same_start
from broadloom.training.objectives import OBJECTIVES
from broadloom.training.parts import NO_PARTS, Parts
from broadloom.training.samples import PromptSampler
from broadloom.training.startup.setup import plan_job


class Inputs:
    """Every rank makes the same calls. Nothing is written but the caches."""

    def __init__(self, config: Config, connection: Connection, parts: Parts = NO_PARTS) -> None:
        """The part that is quick: the tokenizer, and the job."""
        self._host, self._parts = connection.host, parts
        require_same_start(self._host, config)
        self._config = with_saved_description(config)
        self.tokenizer = tokenizer_of(self._config)
        architecture = open_architecture(self._config.model, self.tokenizer.vocab_size, parts.model)
        self.job = plan_job(config, architecture, connection, open_teacher(config, architecture))
        OBJECTIVES[config.objective].check(self.job, self.tokenizer)
        self.sampler = PromptSampler(config, config.samples, self.tokenizer, architecture) if config.samples else None
        # What the config can't say of the run, by the keyword that gave it.
        self.fingerprints = {"objective=": parts.objective.name} if parts.objective else {}
        if parts.model is not None:
            self.fingerprints["model="] = fingerprint(parts.model)
            sizes = {"vocab_size": architecture.vocab_size}
            self._config = self._config.changed("model", pretrained=None, architecture=sizes)

    def prepare(self, start: Checkpoint | None = None) -> PreparedData:
        """The part that may take hours: tokenising the data, and downloading the weights."""
        continuation = self._continuation(start)
        with unhurried(self._host):
            with show_progress() as progress:
                data = prepare_data(
                    self._config,
                    self.tokenizer,
                    progress,
                    train_data=self._parts.train_data,
                    validation_data=self._parts.validation_data,
                    continuation=continuation,
                )
            contents = self._contents(data) if self._host.size > 1 else {}
        require_same(self._host, contents)
        if data.largest_token >= (size := self.job.architecture.vocab_size):
            problem = f"has token {data.largest_token}, but the model has only {size} tokens"
            raise ConfigError("data", f"{problem}. Tokenise it for this model, or raise model.architecture.vocab_size.")
        for key in keys_that_need_validation(self._config) if not data.validation else ():
            raise ConfigError(key, "needs a validation loss. Give data.validation or data.validation_share.")
        return data

    def _continuation(self, start: Checkpoint | None) -> Continuation:
        today = date.fromisoformat(on_first_rank(self._host, lambda: date.today().isoformat()))
        batch_size = self._config.training.batch_size
        if start is None or start.manifest.setup.config["training"]["batch_size"] != batch_size:  # as a branch may
            return Continuation(today)
        return Continuation.after(start.manifest.step, batch_size, start.manifest.extra, today)

    def _contents(self, data: PreparedData) -> dict[str, Any]:
        config, described = self._config, json.dumps(config_json(self.job.architecture), sort_keys=True)
        contents = {
            "the model's config.json": f"{zlib.crc32(described.encode()):08x}",
            "the tokenizer": self.tokenizer.fingerprint[:8],
            "the training data": data.train.fingerprint[:8],
            "the validation data": [rows.fingerprint[:8] for rows in data.validation.values()],
        }
        resumes = checkpoint_folders(config.output) or config.checkpoint.branch_from
        if config.model.pretrained and (not resumes or self.job.objective.second_model == "reference"):
            contents["the weights of model.pretrained"] = weights_fingerprint(config.model.pretrained)
        if config.distill:
            contents["the weights of distill.teacher"] = weights_fingerprint(config.distill.teacher)
        return contents | self.fingerprints
