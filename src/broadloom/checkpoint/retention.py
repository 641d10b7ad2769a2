"""The folders under `checkpoints/`: their names, and which of them stay."""

import logging
import shutil
from pathlib import Path

from broadloom.checkpoint.files import unused_name
from broadloom.checkpoint.manifest import DamageError, Manifest, RunSettings, read_manifest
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
        kept = unused_name(folder.with_name(f"damaged-{folder.name}"))
        folder.rename(kept)
        logger.warning("The damaged checkpoint is kept as %s. Delete it when you no longer need it.", kept)

    def warn_of_little_room(self, size: int) -> None:
        """`size` is a checkpoint's. Pruning follows a whole save, so there is one more than `keep` for a while."""
        count, free = max(1, self.keep + 1 - len(checkpoint_folders(self._run))), shutil.disk_usage(self._run).free
        if count * size > free:
            logger.warning(
                f"The run needs room for {count} more checkpoint(s) of {size / 1e9:.3g} GB, and the disk of "
                f"{self._run} has {free / 1e9:.3g} GB free. Make room before it saves, or lower checkpoint.keep."
            )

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

    def best(self, like: Manifest) -> Path | None:
        """The checkpoint with the lowest loss on the validation sets that `like` has."""
        step = self._best_steps(self._sound()).get(validation_sets(like.setup))
        return None if step is None else self.folder(step)

    def _sound(self) -> dict[int, Path]:
        return {step: folder for step, folder in checkpoint_folders(self._run).items() if self._is_sound(folder)}

    def _best_steps(self, folders: dict[int, Path]) -> dict[str, int]:
        known = {step: self._known[folder] for step, folder in folders.items()}
        scored = [(m.validation_loss, step) for step, m in known.items() if m.validation_loss is not None]
        return {validation_sets(known[step].setup): step for _, step in sorted(scored, reverse=True)}

    def _surplus(self) -> list[tuple[int, Path]]:
        folders = self._sound()
        spared = {step for step, folder in folders.items() if self.is_milestone(step) or self._known[folder].milestone}
        if self._settings.keep_best:
            spared.update(self._best_steps(folders).values())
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


def validation_sets(setup: RunSettings) -> str:
    """Losses on different rows can't be compared, so each has its own best. Older runs recorded only their paths."""
    data, limit = setup.config.get("data", {}), setup.config.get("training", {}).get("evaluate_rows")
    rows = setup.fingerprints.get("data.validation") or [data.get("validation"), data.get("validation_share")]
    return repr([rows, limit])
