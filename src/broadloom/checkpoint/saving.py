"""Writes a checkpoint on a thread of its own: each rank its files, then the first rank the manifest and the rename."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from broadloom.checkpoint.files import TYPE_NAMES, publish
from broadloom.checkpoint.manifest import Manifest, RunSettings, StoredParameter, file_name, write_manifest
from broadloom.checkpoint.retention import Retention
from broadloom.checkpoint.snapshot import Snapshot
from broadloom.comm.agreement import exchange, on_every_rank, on_first_rank
from broadloom.comm.group import Group
from broadloom.disk import Checksum, checksum, sync
from broadloom.engine.state import Piece
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

# Whether a saved state gives a finite gradient. One that an error left unknown is published, but displaces no other.
Verdict = Literal["sound", "ruined", "unknown"]


@dataclass(frozen=True)
class Destination:
    retention: Retention
    attempt: str  # names this start's unfinished folders, which ranks left over from a killed start then can't touch
    setup: RunSettings
    describe_model: Callable[[Path], None]  # writes config.json and the tokenizer's files
    borrowed: Mapping[str, StoredParameter]  # the weights that are left out


class Saver:
    """`group` is this saver's alone, because the training thread's collectives run at the same time."""

    def __init__(self, pieces: Sequence[Piece], destination: Destination, group: Group) -> None:
        self._destination, self.group = destination, group
        self._snapshot = Snapshot(pieces)
        self._parameters = _gather_parameters(pieces, group) | dict(destination.borrowed)
        self._frozen: list[tuple[Path, Checksum]] = []  # this rank's frozen files in the last two checkpoints
        self._thread: threading.Thread | None = None
        self._all_started = threading.Event()
        self._failure: Exception | None = None
        self._verdict: Future[Verdict] = Future()
        self._is_retry = False

    def save(self, step: int, extra: dict[str, Any], validation_loss: float | None) -> None:
        """One failed save is a warning, as the disk may have room again by the next. A second in a row raises.

        The files stay hidden until `settle`, or else until the next save or `wait`.
        """
        self._join()
        self._is_retry, self._failure, self._verdict = self._failure is not None, None, Future()
        self._snapshot.take()
        self._all_started.clear()
        self._thread = threading.Thread(target=self._run, args=(step, extra, validation_loss), daemon=True)
        self._thread.start()

    def settle(self, verdict: Verdict) -> None:
        self._verdict.set_result(verdict)
        if self._is_retry and verdict == "sound":
            self.wait()

    def before_update(self) -> None:
        self._snapshot.before_update()

    def wait(self) -> None:
        """Wait for the last save, and raise on every rank if it failed on any."""
        self._join()
        if failure := self._failure:
            self._failure = None
            if not isinstance(failure, BroadloomError):
                raise failure
            raise BroadloomError(
                f"{failure} Mend that, and the same command goes on from the last whole checkpoint."
            ) from failure

    def salvage(self) -> None:
        """After an error in training, let a save finish, unless it waits for a rank that never began it."""
        if self._thread and self._all_started.wait(2):
            self._join()

    def _join(self) -> None:
        if not self._verdict.done():
            self._verdict.set_result("unknown")
        if self._thread:
            self._thread.join()
            self._thread = None

    def _run(self, step: int, extra: dict[str, Any], validation_loss: float | None) -> None:
        began, retention = time.monotonic(), self._destination.retention
        partial = retention.partial_folder(step, self._destination.attempt)
        try:
            receipts = on_every_rank(self.group, lambda: self._write_files(partial))
            files = {name: Checksum(*entry) for receipt in receipts for name, entry in receipt.items()}
            if self._verdict.result() == "ruined":
                logger.warning(f"Step {step} isn't saved, because its weights give no finite gradient.")
                return self._discard(partial)
            on_first_rank(self.group, lambda: self._publish(partial, step, extra, validation_loss, files))
        except Exception as error:
            known = isinstance(error, BroadloomError)
            self._failure = BroadloomError(f"Step {step} couldn't be saved: {error}") if known else error
            logger.warning("Step %d couldn't be saved: %s The earlier checkpoints are untouched.", step, error)
            return self._discard(partial)
        if (name := file_name("frozen", self.group.rank)) in files:
            self._frozen = [*self._frozen[-1:], (retention.folder(step) / name, files[name])]
        logger.info("Saved %s in %.1f s.", retention.folder(step), time.monotonic() - began)
        if self.group.rank == 0 and self._verdict.result() == "sound":
            retention.prune()
        return None

    def _discard(self, partial: Path) -> None:
        if self.group.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)

    def _write_files(self, partial: Path) -> dict[str, Checksum]:
        snapshot = self._snapshot
        paths = {content: partial / file_name(content, self.group.rank) for content in snapshot.tensors}
        with snapshot.held(), ThreadPoolExecutor(3) as pool:
            exchange(self.group, None)
            self._all_started.set()
            partial.mkdir(parents=True, exist_ok=True)
            writes = {paths[each].name: pool.submit(snapshot.write, each, paths[each]) for each in snapshot.changing}
        files = {name: write.result() for name, write in writes.items()}
        if frozen := paths.get("frozen"):
            files[frozen.name] = self._link_frozen(frozen) or snapshot.write("frozen", frozen)
        for path in paths.values():
            sync(path)
        return files

    def _link_frozen(self, path: Path) -> Checksum | None:
        """Share the file of the checkpoint before last. If neighbours shared one, a bad byte would ruin them both."""
        alone = self._destination.retention.keep == 1
        for earlier, known in self._frozen[-1:] if alone else self._frozen[-2:-1]:
            with suppress(OSError):  # it is gone, or the file system has no hard links
                if earlier.stat().st_size == known.size:
                    os.link(earlier, path)
                    return known
        return None

    def _publish(
        self, partial: Path, step: int, extra: dict[str, Any], loss: float | None, files: dict[str, Checksum]
    ) -> None:
        destination = self._destination
        if missing := [name for name in files if not (partial / name).is_file()]:
            raise BroadloomError(f"The first rank can't see {missing[0]}. `output` must be on a disk all nodes share.")
        destination.describe_model(partial)
        for path in sorted(partial.iterdir()):
            if path.name not in files:
                sync(path)
                files[path.name] = checksum(path)
        manifest = Manifest(
            format_version=2 if destination.borrowed else 1,
            step=step,
            milestone=destination.retention.is_milestone(step),
            validation_loss=loss,
            extra=extra,
            setup=destination.setup,
            files=files,
            parameters=self._parameters,
        )
        write_manifest(partial, manifest)
        publish(partial, folder := destination.retention.folder(step))
        destination.retention.remember(folder, manifest)


def _gather_parameters(pieces: Sequence[Piece], group: Group) -> dict[str, StoredParameter]:
    def described(piece: Piece) -> tuple[str, dict[str, Any], tuple[int, ...]]:
        parameter, rows, columns = piece.parameter, piece.box.rows, piece.box.columns
        frozen = piece.is_constant
        state: dict[str, Any] = {} if frozen else {"state": [name for name in piece.tensors if name != "weight"]}
        state = {"carried": TYPE_NAMES[piece.tensors["weight"].dtype]} if piece.carried else state
        part = group.rank, rows.start, rows.stop, columns.start, columns.stop
        return parameter.name, {"shape": parameter.shape, "frozen": frozen, **state}, part

    ranks = exchange(group, [described(piece) for piece in pieces if piece.primary])
    entries: dict[str, dict[str, Any]] = {}
    for name, entry, part in (piece for rank in ranks for piece in rank if group.rank == 0):
        entries.setdefault(name, entry | {"parts": []})["parts"].append(part)
    return {name: StoredParameter(**entry) for name, entry in entries.items()}
