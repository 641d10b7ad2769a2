"""The folders under `checkpoints/`: their names, and which of them stay."""

import logging
import shutil
from itertools import count
from pathlib import Path
from typing import NamedTuple

from broadloom.checkpoint.manifest import DamageError
from broadloom.checkpoint.reading import Checkpoint
from broadloom.config.hub import CHECKPOINTS, checkpoint_folders
from broadloom.config.schema import CheckpointConfig
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)


class _Merits(NamedTuple):
    milestone: bool
    validation_loss: float | None
    scored_on: str  # losses on different validation sets can't be compared


class Retention:
    def __init__(self, run: Path, settings: CheckpointConfig) -> None:
        self._run, self._settings = run, settings
        self.keep = settings.keep
        self._merits: dict[Path, _Merits] = {}

    def folder(self, step: int) -> Path:
        return self._run / CHECKPOINTS / f"step-{step:06d}"

    def partial_folder(self, step: int, attempt: str) -> Path:
        return self._run / CHECKPOINTS / f".partial-{step:06d}-{attempt}"

    def is_milestone(self, step: int) -> bool:
        return self._settings.milestone_every is not None and step % self._settings.milestone_every == 0

    def remove_partial(self) -> None:
        """Remove what a killed run left of a save, or of a checkpoint that it was pruning."""
        for folder in (self._run / CHECKPOINTS).glob(".partial-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def set_aside(self, folder: Path) -> None:
        """Free a damaged checkpoint's name. It stays until the user deletes it."""
        names = (f"damaged-{folder.name}" + (f"-{number}" if number > 1 else "") for number in count(1))
        kept = next(path for path in map(folder.with_name, names) if not path.exists())
        folder.rename(kept)
        logger.warning("The damaged checkpoint is kept as %s. Delete it when you no longer need it.", kept)

    def prune(self) -> None:
        """Only after a whole save. A failure here costs disk space, so it doesn't stop the run."""
        try:
            for step, folder in self._surplus():
                doomed = self.partial_folder(step, "pruned")
                folder.rename(doomed)  # so that a kill never leaves half a checkpoint under a real name
                shutil.rmtree(doomed)
        except (OSError, BroadloomError) as error:
            logger.warning("Old checkpoints couldn't be pruned: %s", error)

    def _surplus(self) -> list[tuple[int, Path]]:
        folders = {step: folder for step, folder in checkpoint_folders(self._run).items() if self._is_sound(folder)}
        merits = {step: self._merits[folder] for step, folder in folders.items()}
        spared = {step for step in folders if self.is_milestone(step) or merits[step].milestone}
        if self._settings.keep_best:
            scored = [(m.validation_loss, step) for step, m in merits.items() if m.validation_loss is not None]
            spared |= set({merits[step].scored_on: step for _, step in sorted(scored, reverse=True)}.values())
        return [(step, folder) for step, folder in list(folders.items())[self.keep :] if step not in spared]

    def _is_sound(self, folder: Path) -> bool:
        """A quick look, so that a checkpoint that is plainly damaged neither counts as kept nor is deleted."""
        if folder in self._merits and self._merits[folder].milestone:
            return True  # it stays in any case, and a long run has hundreds
        try:
            checkpoint = Checkpoint(folder)
            checkpoint.verify_sizes(checkpoint.manifest.files)
        except DamageError as error:
            logger.warning("A checkpoint is damaged: %s", error)
            self.set_aside(folder)
            return False
        manifest = checkpoint.manifest
        data = manifest.setup.config.get("data", {})
        scored_on = repr([data.get("validation"), data.get("validation_share")])
        self._merits[folder] = _Merits(manifest.milestone, manifest.validation_loss, scored_on)
        return True
