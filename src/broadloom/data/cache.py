"""A folder of entries that are each built once, by whichever process asks first, and are whole or absent."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # part of every key: raise it when the files change, or the tokens that the same input gives
MANIFEST = "manifest.json"
QUIET_WAIT_SECONDS = 2
TIMESTAMP_SLACK_SECONDS = 2  # a file system's clock is coarse, so a file this fresh may change again without a trace

Manifest = dict[str, Any]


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
    if folder.exists():
        logger.warning("The cache entry %s is damaged, and is being made again.", folder)
        shutil.rmtree(folder)
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
    draft.mkdir()
    try:
        manifest = {"version": FORMAT_VERSION} | build(draft)
        manifest["files"] = {file.name: file.stat().st_size for file in draft.iterdir()}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        for file in draft.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest
