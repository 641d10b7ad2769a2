"""Claiming a run folder: it must be ours or new, and no other run may be in it."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from broadloom.checkpoint.files import unused_name, write_text
from broadloom.config import Config, dump_config
from broadloom.config.hub import CHECKPOINTS, EXPORT, MANIFEST, RECORD, checkpoint_folders
from broadloom.config.jsonfile import read_json
from broadloom.errors import BroadloomError, ConfigError

logger = logging.getLogger(__name__)

LOCK_PATIENCE_SECONDS = 2.0  # a run that was just killed takes a moment to let go
_HEADER = "# The resolved config of this Broadloom run.\n"
_METRICS = "metrics.jsonl"
_NAMES_IN_USE = ("config.yaml", "config.json", _METRICS, CHECKPOINTS, EXPORT)

# A process never conflicts with its own POSIX locks, so it has to remember them.
_locked: set[Path] = set()


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder for one run. If nothing was written into it, it is left as it was found."""
    _check_ours(folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with _lock(folder.resolve() / ".lock"):
            yield
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()


def write_config(folder: Path, config: Config) -> None:
    write_text(folder / "config.yaml", _HEADER + dump_config(config))


def keep_old_metrics(folder: Path) -> None:
    """For a run that has no checkpoint, and so is about to start its metrics afresh."""
    metrics = folder / _METRICS
    if metrics.is_file() and metrics.stat().st_size:
        kept = metrics.rename(unused_name(folder / "metrics-earlier.jsonl"))
        logger.warning(f"{folder} has no checkpoint, so the run starts over. Its earlier metrics are kept as {kept}.")


def retire_export(folder: Path) -> None:
    """Scripts take `model/` to mean that a run is finished, so it makes way while the run goes on."""
    if (folder / EXPORT / RECORD).is_file():
        step = read_json(folder / EXPORT / RECORD).get("step")
        kept = unused_name(folder / f"{EXPORT}-step-{step if isinstance(step, int) else 0:06d}")
        try:
            (folder / EXPORT).rename(kept)
            logger.info(f"The earlier export is kept as {kept}.")
        except OSError as error:  # it may be a mount
            logger.warning(f"{folder / EXPORT} can't be renamed ({error.strerror}). It is stale until the run ends.")


def retired_exports(folder: Path) -> list[Path]:
    return [record.parent for record in sorted(folder.glob(f"{EXPORT}-step-*/{RECORD}"))]


def _check_ours(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError("output", f"{folder} is a file. Give a folder.")
    config = folder / "config.yaml"
    has_header = config.is_file() and config.read_bytes().startswith(_HEADER.encode())
    if has_header or any((checkpoint / MANIFEST).is_file() for checkpoint in checkpoint_folders(folder).values()):
        return
    for name in _NAMES_IN_USE:
        if (folder / name).exists():
            raise ConfigError("output", f"{folder} isn't a Broadloom run, and has its own {name}. Give another folder.")


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """A POSIX lock ends with its process, works over NFS, and isn't inherited by forked workers."""
    if path in _locked:
        raise BroadloomError(f"This process is training into {path.parent} already. Give another output folder.")
    deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
    while (descriptor := _try_lock(path)) is None:
        if time.monotonic() > deadline:
            holder = "another run"
            with suppress(OSError):
                holder += path.read_text(errors="replace")[:100]
            raise BroadloomError(f"{path.parent} is locked by {holder}. Stop that run, or give another output folder.")
        time.sleep(0.05)
    _locked.add(path)
    try:
        with suppress(OSError):  # only a hint for the message above, which a full disk can do without
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f" (process {os.getpid()} on {socket.gethostname()})".encode())
        yield
    finally:
        _locked.remove(path)
        path.unlink(missing_ok=True)
        os.close(descriptor)


def _try_lock(path: Path) -> int | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # else its holder removed it as we opened it
            return descriptor
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT):
            logger.warning("%s can't be locked (%s), so nothing keeps a second run out.", path.parent, error.strerror)
            return descriptor
    os.close(descriptor)
    return None
