"""A run folder, from its lock to its export."""

import json
import logging
import math
import secrets
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

from broadloom.checkpoint import resuming
from broadloom.checkpoint.changes import compare
from broadloom.checkpoint.contents import borrowed_parameters, carried_piece, describe_model
from broadloom.checkpoint.exporting import write_export
from broadloom.checkpoint.exporting.folder import is_exported, move_added_files
from broadloom.checkpoint.folder import claim, keep_old_metrics, retire_export, retired_exports, write_config
from broadloom.checkpoint.manifest import RunSettings
from broadloom.checkpoint.reading import Checkpoint, Search, require_checkpoint, search_run
from broadloom.checkpoint.retention import Retention, validation_sets
from broadloom.checkpoint.saving import Destination, Saver
from broadloom.checkpoint.weights import weights_fingerprint
from broadloom.comm.agreement import exchange, on_first_rank, wait_for_first_rank
from broadloom.comm.group import ALONE, Group
from broadloom.config import Config
from broadloom.config.hub import EXPORT, is_hub_name
from broadloom.config.schema import Precision
from broadloom.engine.state import Piece
from broadloom.errors import ConfigError
from broadloom.plan.job import Model
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import refuse_dropout
from broadloom.spec.units import parameters_of
from broadloom.text import Tokenizer

logger = logging.getLogger(__name__)


@dataclass
class _Best:
    """The lowest validation loss so far."""

    sets: str
    loss: float | None = None
    validations_since: int = 0


class Run:
    """Every rank makes the same calls: `begin`, `attach`, `before_update` and `save` as it trains, and `finish`."""

    def __init__(self, config: Config, architecture: Architecture, tokenizer: Tokenizer, host: Group = ALONE) -> None:
        refuse_dropout(architecture.source)
        self.folder = config.output
        self.step = 0  # of the checkpoint that it began from, and then of the last save
        self.extra: dict[str, Any] = {}  # what the trainer saved with that checkpoint
        self.origin: Path | None = None  # that checkpoint
        self.finished = False
        self.unproven = False  # the last save waits for `settle`
        self._config, self._architecture, self._tokenizer, self._host = config, architecture, tokenizer, host
        self._pretrained = None if architecture.is_given else config.model.pretrained  # else it names the tokenizer
        self._parameters = parameters_of(Model.of(architecture, config).units)
        self._borrowed = borrowed_parameters(config, architecture, self._parameters)
        self._retention = Retention(self.folder, config.checkpoint)
        self._resources = ExitStack()
        self._search: Search | None = None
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

    def find_start(self) -> Checkpoint | None:
        """The checkpoint that the run will go on from: its own latest whole one, or else its branch point."""
        if self._search is None:
            branch = self._config.checkpoint.branch_from
            own, _ = self._search = search_run(self.folder, self._host, moments=True)
            if own is None and (self.folder / EXPORT).exists():
                problem = f"{self.folder} has a finished model but no checkpoint to go on from."
                raise ConfigError("output", f"{problem} {resuming.NEW_RUN}")
            self._start = own or (require_checkpoint(branch, self._host, moments=True) if branch else None)
        return self._start

    def begin(
        self,
        data: str,
        steps: int,
        precision: Precision,
        validation: str = "",
        parts: Mapping[str, str] = {},
        read_anew: bool = False,
    ) -> None:
        """Find where the run stands, from the fingerprints of its rows and parts. Checks come before any write.

        `read_anew` says that an older release began the run, and may have made other rows of the same data.
        """
        config, start = self._config, self.find_start()
        assert self._search is not None
        (own, damaged), self._search = self._search, None
        fingerprints = wait_for_first_rank(self._host, lambda: self._fingerprints(branching=own is None))
        self._setup = RunSettings(
            config=config.model_dump(mode="json"),
            steps=steps,
            precision=precision,
            fingerprints={"data.train": data, "data.validation": validation, **fingerprints, **parts},
            lora=config.model.lora,
            native=self._architecture.is_native,
            base=_whole_path(config.model.pretrained),
        )
        self._best = _Best(validation_sets(self._setup))
        if start:
            self.step, self.extra, self.origin = start.manifest.step, start.manifest.extra, start.folder
            self._go_on_from(start, own is None, read_anew)
        self._attempt = on_first_rank(self._host, lambda: self._prepare_folder(damaged, afresh=own is None))

    @property
    def needs_initial_weights(self) -> bool:
        """Between `begin` and `attach`: whether there is no checkpoint, or one that leaves weights out."""
        return self._start is None or self._start.manifest.borrows

    def require_initial_weights(self) -> None:
        """Before a resumed run reads model.pretrained again, for DPO's reference or for weights left out."""
        name, known = self._pretrained, self._setup.fingerprints.get("model.pretrained", "")
        if name and not wait_for_first_rank(self._host, lambda: weights_fingerprint(name)).startswith(known):
            problem = f"{name} is this run's reference or base, and its weights have changed since the run began."
            raise ConfigError("model.pretrained", f"{problem} Give the weights that it began with. {resuming.NEW_RUN}")

    def attach(
        self,
        pieces: Sequence[Piece],
        targets: Iterable[Piece] | None = None,
        carried: Callable[[], dict[str, Tensor]] = dict,
    ) -> None:
        """Fill `targets`, or else the pieces, from the checkpoint if there is one. Get ready to save the pieces.

        `carried` gives what a new run's model doesn't use but its export must have. The first rank keeps it.
        """
        start, self._start = self._start, None
        if start:
            start.restore(pieces if targets is None else targets)
        if self._config.checkpoint.enabled:
            pieces = [piece for piece in pieces if piece.parameter.name not in self._borrowed]
            if self._host.rank == 0:
                tensors = {name: read() for name, read in start.carried().items()} if start else carried()
                pieces = [*pieces, *starmap(carried_piece, tensors.items())]
            describe = partial(describe_model, self._config, self._architecture, self._tokenizer)
            destination = Destination(self._retention, self._attempt, self._setup, describe, self._borrowed)
            self._saver = Saver(pieces, destination, self._second_group())
            size = sum(tensor.nbytes for piece in pieces if piece.primary for tensor in piece.tensors.values())
            size = sum(exchange(self._host, size))
            on_first_rank(self._host, lambda: self._retention.warn_of_little_room(size))

    def note_validation(self, loss: float) -> bool:
        """Returns whether this loss is the lowest yet."""
        best = self._best
        if math.isfinite(loss) and (best.loss is None or loss < best.loss):
            best.loss, best.validations_since = loss, 0
        else:
            best.validations_since += 1
        return best.validations_since == 0

    @property
    def out_of_patience(self) -> bool:
        return self._best.validations_since >= (self._config.training.patience or math.inf)

    def is_due(self, step: int, improved: bool = False) -> bool:
        settings = self._config.checkpoint
        regular = step % settings.every == 0 or self._retention.is_milestone(step)
        return settings.enabled and (regular or (improved and settings.keep_best))

    def save(
        self,
        step: int,
        extra: Mapping[str, Any] | None = None,
        validation_loss: float | None = None,
        proven: bool = True,
    ) -> None:
        """Start to save the state as the current stream will leave it. If it isn't `proven`, `settle` must follow."""
        if self._saver and step > self.step:
            loss = validation_loss if validation_loss is not None and math.isfinite(validation_loss) else None
            self._saver.save(step, json.loads(json.dumps({**(extra or {}), "best": asdict(self._best)})), loss)
            self.step, self.unproven = step, True
            if proven:
                self.settle(sound=True)

    def settle(self, sound: bool) -> None:
        """Say whether the last save's state gives a finite gradient. If not, it never becomes a checkpoint."""
        if self._saver and self.unproven:
            self.unproven = False
            self._saver.settle("sound" if sound else "ruined")

    def before_update(self) -> None:
        """Call this before anything writes to the pieces."""
        if self._saver:
            self._saver.before_update()

    def finish(self) -> None:
        """Wait for the last save, and export it or the best as `model/` unless that has been done."""
        if self._saver:
            self._saver.wait()
        if self._config.checkpoint.enabled:
            wait_for_first_rank(self._host, self._export)

    def _export(self) -> None:
        checkpoint = Checkpoint(self._retention.folder(self.step))
        export, best = self.folder / EXPORT, self._config.checkpoint.export == "best"
        if best and (chosen := self._retention.best(like=checkpoint.manifest)):
            checkpoint = require_checkpoint(chosen)  # it may be old, so its checksums are checked
            logger.info(f"Step {checkpoint.manifest.step} has the lowest validation loss.")
        elif best:
            logger.warning("No checkpoint has a finite validation loss, so the last one is exported.")
        adapter_only = self._config.checkpoint.adapter_only
        if not is_exported(checkpoint, export):
            is_new = not export.exists()
            write_export(checkpoint, export, best=best, architecture=self._architecture, adapter_only=adapter_only)
            for earlier in retired_exports(self.folder) if is_new else ():
                move_added_files(earlier, export)

    def _fingerprints(self, branching: bool) -> dict[str, str]:
        config, start = self._config, self._start
        old = start.manifest.setup.fingerprints if start else {}
        # The weights depend only on what each id means. The rest of the tokenizer shows in the data's fingerprint.
        vocabulary = self._tokenizer.decode(range(self._tokenizer.vocab_size))
        found = {"model.tokenizer": f"{zlib.crc32(vocabulary.encode()):08x}"}
        if start and (origin := start.manifest.fingerprint if branching else old.get(resuming.BRANCH)):
            found[resuming.BRANCH] = origin
        if start and start.manifest.setup.model.get("pretrained") == self._pretrained:
            # Only the first steps needed these weights. They may be gone, or be a run that has trained on since.
            found |= {key: value for key, value in old.items() if key == "model.pretrained"}
        elif self._pretrained:
            found["model.pretrained"] = weights_fingerprint(self._pretrained)
        if config.distill:
            found["distill.teacher"] = weights_fingerprint(config.distill.teacher)
        return found

    def _go_on_from(self, start: Checkpoint, branching: bool, read_anew: bool) -> None:
        config, steps = self._config, self._setup.steps
        changes = compare(start, self._setup, self._architecture, self._parameters)
        if branching:
            resuming.check_branching(config, start, changes, steps)
        else:
            resuming.check_resuming(config, start, changes, read_anew)
            if self.extra.get("best", {}).get("sets") == self._best.sets:
                self._best = _Best(**self.extra["best"])
        self.finished = self.step >= steps or self.out_of_patience
        if self.finished:
            resuming.report_finished(config, start, changes, steps)
        else:
            logger.info(f"{'Branching' if branching else 'Resuming'} from step {self.step}, {start.folder}.")
            resuming.report_changes(config, start, changes, steps)

    def _prepare_folder(self, damaged: list[Path], afresh: bool) -> str:
        for folder in damaged:
            self._retention.set_aside(folder)
        self._retention.remove_partial()
        if afresh:
            keep_old_metrics(self.folder)
        if not self.finished:
            write_config(self.folder, self._config)
        if not self.finished and self._config.checkpoint.enabled:
            retire_export(self.folder)
        return secrets.token_hex(4)

    def _second_group(self) -> Group:
        if self._host.handle is None or self._host.size == 1:
            return ALONE
        timeout = timedelta(minutes=self._config.parallel.timeout_minutes)
        return Group.of(dist.new_group(dist.get_process_group_ranks(self._host.handle), timeout, "gloo"))


def _whole_path(name: str | None) -> str | None:
    return name if not name or is_hub_name(name) else str(Path(name).absolute())
