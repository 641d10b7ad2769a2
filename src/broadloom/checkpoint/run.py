"""A run folder, from its lock to its export."""

import json
import logging
import math
import secrets
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from broadloom.checkpoint.agreement import on_first_rank, wait_for_first_rank
from broadloom.checkpoint.changes import compare
from broadloom.checkpoint.exporting import is_exported, write_export
from broadloom.checkpoint.folder import claim, write_config
from broadloom.checkpoint.manifest import RunSettings
from broadloom.checkpoint.reading import Checkpoint, require_checkpoint, search_run
from broadloom.checkpoint.retention import Retention
from broadloom.checkpoint.saving import Destination, Saver
from broadloom.checkpoint.weights import weights_fingerprint
from broadloom.comm.group import ALONE, Group
from broadloom.config import Config
from broadloom.config.hub import EXPORT
from broadloom.config.jsonfile import json_text
from broadloom.config.schema import Precision
from broadloom.engine.state import Piece
from broadloom.errors import BroadloomError, ConfigError
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import config_json, refuse_dropout
from broadloom.spec.objectives import OBJECTIVES
from broadloom.spec.units import declare_units, parameters_of
from broadloom.text import Tokenizer

logger = logging.getLogger(__name__)

_NEW = "For a new run, give another output folder."


class Run:
    """Every rank makes the same calls: `begin`, `attach`, `before_update` and `save` as it trains, and `finish`."""

    def __init__(self, config: Config, architecture: Architecture, tokenizer: Tokenizer, host: Group = ALONE) -> None:
        refuse_dropout(architecture.source)
        self.folder = config.output
        self.step = 0  # of the checkpoint that it began from, and then of the last save
        self.extra: dict[str, Any] = {}  # what the trainer saved with that checkpoint
        self.origin: Path | None = None  # that checkpoint
        self.finished = False
        self._config, self._architecture, self._tokenizer, self._host = config, architecture, tokenizer, host
        self._parameters = parameters_of(declare_units(architecture, config.model.lora, config.model.freeze))
        self._retention = Retention(self.folder, config.checkpoint)
        self._resources = ExitStack()
        self._start: Checkpoint | None = None
        self._saver: Saver | None = None

    def __enter__(self) -> Self:
        on_first_rank(self._host, lambda: self._resources.enter_context(claim(self.folder)))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            if self._saver and kind is None:
                self._saver.wait()
                if handle := self._saver.group.handle:
                    dist.destroy_process_group(handle)
            elif self._saver and kind is not KeyboardInterrupt:
                self._saver.salvage()
        self._saver = None

    def begin(self, data: str, steps: int, precision: Precision) -> None:
        """Find where the run stands. `data` is the rows' fingerprint. Nothing is written until all checks pass."""
        config, branch = self._config, self._config.checkpoint.branch_from
        own, damaged = search_run(self.folder, self._host, moments=True)
        if own is None and (self.folder / EXPORT).exists():
            raise ConfigError("output", f"{self.folder} has a finished model but no checkpoint to go on from. {_NEW}")
        start = self._start = own or (require_checkpoint(branch, self._host, moments=True) if branch else None)
        self._setup = RunSettings(
            config=config.model_dump(mode="json"),
            steps=steps,
            precision=precision,
            fingerprints=on_first_rank(self._host, lambda: self._fingerprints(data)),
            lora=config.model.lora,
        )
        if start:
            self.step, self.extra, self.origin = start.manifest.step, start.manifest.extra, start.folder
            self.finished = self.step >= steps
            (self._check_resuming if own else self._check_branching)(start)
        self._attempt = on_first_rank(self._host, lambda: self._prepare_folder(damaged))

    def attach(self, pieces: Sequence[Piece]) -> None:
        """Fill this rank's state from the checkpoint, if there is one, and get ready to save it."""
        if self._start:
            self._start.restore(pieces)
            self._start = None
        if self._config.checkpoint.enabled:
            destination = Destination(self._retention, self._attempt, self._setup, self._describe_model)
            self._saver = Saver(pieces, destination, self._second_group())

    def is_due(self, step: int) -> bool:
        settings = self._config.checkpoint
        return settings.enabled and (step % settings.every == 0 or self._retention.is_milestone(step))

    def save(self, step: int, extra: Mapping[str, Any] | None = None, validation_loss: float | None = None) -> None:
        """Start to save the state as the current stream will leave it."""
        if self._saver and step > self.step:
            loss = validation_loss if validation_loss is not None and math.isfinite(validation_loss) else None
            self._saver.save(step, json.loads(json.dumps(dict(extra or {}))), loss)
            self.step = step

    def before_update(self) -> None:
        """Call this before anything writes to the pieces."""
        if self._saver:
            self._saver.before_update()

    def finish(self) -> None:
        """Wait for the last save, and export it as `model/` unless that has been done."""
        if self._saver:
            self._saver.wait()
        if self._config.checkpoint.enabled:
            wait_for_first_rank(self._host, self._export)

    def _export(self) -> None:
        checkpoint = Checkpoint(self._retention.folder(self.step))
        if not is_exported(checkpoint, self.folder / EXPORT):
            write_export(checkpoint, self.folder / EXPORT)

    def _fingerprints(self, data: str) -> dict[str, str]:
        config, old = self._config, self._start.manifest.setup if self._start else None
        # The weights depend only on what each id means. The rest of the tokenizer shows in the data's fingerprint.
        vocabulary = self._tokenizer.decode(range(self._tokenizer.vocab_size))
        fingerprints = {"data.train": data, "model.tokenizer": f"{zlib.crc32(vocabulary.encode()):08x}"}
        teacher = config.distill.teacher if config.distill else None
        for section, key, name in (("model", "pretrained", config.model.pretrained), ("distill", "teacher", teacher)):
            # A model under the same name isn't looked at again: it may be a run that has trained on since.
            if name and old and (old.config.get(section) or {}).get(key) == name:
                fingerprints[f"{section}.{key}"] = old.fingerprints[f"{section}.{key}"]
            elif name:
                fingerprints[f"{section}.{key}"] = weights_fingerprint(name)
        return fingerprints

    def _check_resuming(self, start: Checkpoint) -> None:
        changes = compare(start, self._setup, self._architecture, self._parameters)
        if refused := changes.against_resuming():
            raise BroadloomError(
                f"{self.folder} holds a run with other settings, so it can't go on:{_listed(refused)}\n"
                f"Put them back. {_NEW} With checkpoint.branch_from or model.pretrained, it can start from this one."
            )
        if self._config.checkpoint.branch_from and "checkpoint.branch_from" in changes.settings:
            raise ConfigError("checkpoint.branch_from", f"{self.folder} has checkpoints of its own already. {_NEW}")
        if self.finished:
            logger.info("The run in %s is already finished, at step %d. Lengthen it to go on.", self.folder, self.step)
            return
        logger.info("Resuming from step %d, %s.", self.step, start.folder)
        self._report(start, changes.summary())

    def _check_branching(self, start: Checkpoint) -> None:
        changes = compare(start, self._setup, self._architecture, self._parameters)
        if refused := changes.against_branching():
            raise ConfigError(
                "checkpoint.branch_from",
                f"the state in {start.folder} doesn't fit this model:{_listed(refused)}\n"
                "To take only its weights, give it as model.pretrained.",
            )
        other_start = "objective" in changes.settings or "model.pretrained" in changes.contents
        if OBJECTIVES[self._config.objective].second_model == "reference" and other_start:
            raise ConfigError(
                "checkpoint.branch_from",
                "a DPO branch needs a DPO run with the same model.pretrained, since that is its reference. "
                f"To start DPO from {start.folder}, give it as model.pretrained.",
            )
        if self.finished:
            raise ConfigError(
                "checkpoint.branch_from",
                f"{start.folder} is at step {self.step}, and a branch counts on from there, but this run ends at step "
                f"{self._setup.steps}. Raise training.steps.",
            )
        logger.info("Branching from step %d, %s.", self.step, start.folder)
        self._report(start, changes.summary())

    def _report(self, start: Checkpoint, changed: str) -> None:
        if changed:
            logger.info("Changed since that checkpoint: %s.", changed)
        before, after, schedule = start.manifest.setup.steps, self._setup.steps, self._config.optimizer.schedule
        if before != after and schedule != "constant":
            effect = "stretches" if after > before else "shortens"
            logger.warning(
                f"The run now has {after} steps instead of {before}. That {effect} the {schedule} schedule, "
                "so the learning rate jumps to its place on the new curve."
            )

    def _prepare_folder(self, damaged: list[Path]) -> str:
        for folder in damaged:
            self._retention.set_aside(folder)
        self._retention.remove_partial()
        if not self.finished:
            write_config(self.folder, self._config)
        return secrets.token_hex(4)

    def _second_group(self) -> Group:
        if self._host.handle is None or self._host.size == 1:
            return ALONE
        timeout = timedelta(minutes=self._config.parallel.timeout_minutes)
        return Group.of(dist.new_group(dist.get_process_group_ranks(self._host.handle), timeout, "gloo"))

    def _describe_model(self, folder: Path) -> None:
        rows = OBJECTIVES[self._config.objective].rows
        # Where the rows may be text or chats, a template of the user's own says that it was chats.
        chat = bool(self._config.model.chat_template) if rows == "text or answers" else rows != "text"
        config = config_json(self._architecture) | self._tokenizer.config_ids(chat)
        # Servers refuse a context beyond max_position_embeddings, so it must allow for the rows that were trained.
        if (length := self._config.data.sequence_length) > self._architecture.max_positions:
            config["max_position_embeddings"] = length
        (folder / "config.json").write_text(json_text(config))
        self._tokenizer.save(folder, chat)


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
