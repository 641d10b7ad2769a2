"""A folder of entries that are each built once, by whichever process asks first, and are whole or absent."""

import fcntl
import hashlib
import json
import logging
import math
import os
import re
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from broadloom.disk import sync
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # part of every key: raise it when the files change, or the tokens that the same input gives
MANIFEST = "manifest.json"
IN_USE = "in-use.lock"
KINDS = ("tokens", "packing", "digests")
ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{8})?(\.partial)?")
ABANDONED_SECONDS = 3600  # since a draft was last written to
QUIET_WAIT_SECONDS = 2
TIMESTAMP_SLACK_SECONDS = 2  # a file system's clock is coarse, so a file this fresh may change again without a trace

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    folder: Path
    kind: str
    source: str
    tokens: int | None
    size: int  # bytes
    made: datetime


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_states(files: Sequence[Path]) -> list[tuple[str, int, int, int]]:
    states = [(str(file.absolute()), file.stat()) for file in files]
    return [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = Path(folder or os.environ.get("BROADLOOM_CACHE") or "~/.cache/broadloom").expanduser().absolute()

    def entry(self, kind: str, key: Any, build: Callable[[Path], Manifest]) -> tuple[Path, Manifest]:
        """An entry's folder and manifest. If it is missing, `build` fills a folder while other processes wait."""
        folder = self.folder / kind / digest([FORMAT_VERSION, key])
        if (manifest := _whole_manifest(folder)) is None:
            try:
                with _locked(folder):
                    manifest = _whole_manifest(folder) or _publish(folder, build)
            except OSError as error:
                raise BroadloomError(
                    f"Can't write to the cache in {self.folder}: {error}. "
                    "Make room there, or choose another folder with `data.cache` or $BROADLOOM_CACHE."
                ) from None
        return folder, manifest

    def mark_in_use(self) -> None:
        """Keeps `clear` away for as long as this object lives, since a run opens the files only as it needs them."""
        with suppress(OSError):  # nobody clears a cache that can't be written
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.folder / IN_USE, os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def entries(self) -> list[Entry]:
        """The newest first. Anything else in the folder is somebody else's, and is never listed or cleared."""
        folders = [path for kind in KINDS for path in self.folder.glob(f"{kind}/*/") if ENTRY_NAME.fullmatch(path.name)]
        entries = []
        for folder in folders:
            with suppress(FileNotFoundError):  # a draft that has just been published
                entries.append(_describe(folder))
        return sorted(entries, key=lambda entry: entry.made, reverse=True)

    def clear(self, entries: Sequence[Entry], force: bool = False) -> None:
        if not entries:
            return
        with (self.folder / IN_USE).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not force:
                    raise BroadloomError(
                        f"A run is using the cache in {self.folder}, and would stop if its entries went. "
                        "Wait for it, or give --force."
                    ) from None
            for entry in entries:
                shutil.rmtree(entry.folder)
                entry.folder.with_suffix(".lock").unlink(missing_ok=True)

    def content_digest(self, files: Sequence[Path]) -> str:
        """A hash of the files' bytes, which is remembered for as long as their sizes and times stay the same."""

        def hash_files(_: Path | None = None) -> Manifest:
            return {"digest": digest([_hash_file(file) for file in files])}

        states = file_states(files)
        if any(abs(time.time() - changed / 1e9) < TIMESTAMP_SLACK_SECONDS for *_, changed in states):
            return hash_files()["digest"]
        return self.entry("digests", states, hash_files)[1]["digest"]


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BroadloomError(f"{path} can't be read: {error.strerror}.") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The kernel holds this lock for the process, so it ends when the process does, however that happens."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        held = lock.acquire(timeout=QUIET_WAIT_SECONDS)
    except Timeout:
        logger.info("Waiting for another process that is preparing the same data.")
        held = lock.acquire()
    with held:
        yield


def _whole_manifest(folder: Path) -> Manifest | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        whole = all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return manifest if whole else None


def _publish(folder: Path, build: Callable[[Path], Manifest]) -> Manifest:
    """Where locks are local to a node, several nodes come here at once. Each has its own draft, and the first wins."""
    _remove_drafts(folder, idle_seconds=ABANDONED_SECONDS)
    draft = folder.with_suffix(f".{secrets.token_hex(4)}.partial")
    draft.mkdir()
    try:
        manifest = {"version": FORMAT_VERSION} | build(draft)
        manifest["files"] = {file.name: file.stat().st_size for file in draft.iterdir()}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for file in draft.iterdir():
            sync(file)
        if folder.exists() and _whole_manifest(folder) is None:
            logger.warning("The cache entry %s is damaged, and has been made again.", folder)
            shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)  # which fails if another's is there
    except OSError:
        if (theirs := _whole_manifest(folder)) is None:
            raise
        return theirs
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _remove_drafts(folder, idle_seconds=-math.inf)  # a node that still writes one will find this entry instead
    return manifest


def _remove_drafts(folder: Path, idle_seconds: float) -> None:
    for draft in folder.parent.glob(f"{folder.name}.*partial"):
        with suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in [draft, *draft.iterdir()]) > idle_seconds:
                shutil.rmtree(draft)


def _describe(folder: Path) -> Entry:
    manifest = _whole_manifest(folder) or {}
    size = sum(file.stat().st_size for file in folder.iterdir())
    made = datetime.fromtimestamp(folder.stat().st_mtime).replace(microsecond=0)
    kind = "unfinished" if folder.suffix else folder.parent.name
    return Entry(folder, kind, manifest.get("source", ""), manifest.get("tokens"), size, made)
