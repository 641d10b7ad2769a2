"""The folders under `checkpoints/`: their names, and which of them stay."""

import logging
import shutil
from itertools import count
from pathlib import Path

from broadloom.checkpoint.manifest import DamageError, Manifest, read_manifest
from broadloom.checkpoint.reading import verify_sizes
from broadloom.config.hub import CHECKPOINTS, MANIFEST, checkpoint_folders
from broadloom.config.schema import CheckpointConfig
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)


class Retention:
    def __init__(self, run: Path, settings: CheckpointConfig) -> None:
        self._run, self._settings = run, settings
        self.keep = settings.keep
        self._known: dict[Path, Manifest] = {}

    def folder(self, step: int) -> Path:
        return self._run / CHECKPOINTS / f"step-{step:06d}"

    def partial_folder(self, step: int, attempt: str) -> Path:
        return self._run / CHECKPOINTS / f".partial-{step:06d}-{attempt}"

    def is_milestone(self, step: int) -> bool:
        return self._settings.milestone_every is not None and step % self._settings.milestone_every == 0

    def remember(self, folder: Path, manifest: Manifest) -> None:
        """Reading a large job's manifest holds the interpreter for long, and with it every rank's training."""
        self._known[folder] = manifest.model_copy(update={"parameters": {}})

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
                del self._known[folder]
                shutil.rmtree(doomed)
        except (OSError, BroadloomError) as error:
            logger.warning("Old checkpoints couldn't be pruned: %s", error)

    def _surplus(self) -> list[tuple[int, Path]]:
        folders = {step: folder for step, folder in checkpoint_folders(self._run).items() if self._is_sound(folder)}
        known = {step: self._known[folder] for step, folder in folders.items()}
        spared = {step for step in folders if self.is_milestone(step) or known[step].milestone}
        if self._settings.keep_best:
            scored = [(m.validation_loss, step) for step, m in known.items() if m.validation_loss is not None]
            best = {_validation_sets(known[step]): step for _, step in sorted(scored, reverse=True)}
            spared.update(best.values())
        return [(step, folder) for step, folder in list(folders.items())[self.keep :] if step not in spared]

    def _is_sound(self, folder: Path) -> bool:
        """A quick look, so that a checkpoint that is plainly damaged neither counts as kept nor is deleted."""
        if folder in self._known and self._known[folder].milestone:
            return True  # it stays in any case, and a long run has hundreds
        try:
            if folder not in self._known or not (folder / MANIFEST).exists():
                self.remember(folder, read_manifest(folder))
            verify_sizes(folder, self._known[folder].files)
        except DamageError as error:
            logger.warning("A checkpoint is damaged: %s", error)
            self.set_aside(folder)
            return False
        return True


def _validation_sets(manifest: Manifest) -> str:
    """Losses on different sets can't be compared, so each has its own best."""
    data = manifest.setup.config.get("data", {})
    return repr([data.get("validation"), data.get("validation_share")])
