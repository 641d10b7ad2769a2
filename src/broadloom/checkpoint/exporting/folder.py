"""An export's folder, which may hold the user's files too. Its record lists ours, and only those are ever replaced."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from broadloom.checkpoint.exporting.card import CARD, is_untouched
from broadloom.checkpoint.files import publish, write_text
from broadloom.checkpoint.reading import Checkpoint
from broadloom.config.hub import (
    RECORD,
    is_inside,
)
from broadloom.config.jsonfile import json_text, read_json
from broadloom.disk import sync
from broadloom.errors import BroadloomError

_PARTIAL = ".export.partial"


def read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD) if (folder / RECORD).exists() else {}


def check_target(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise BroadloomError(f"{folder} is a file. Give a folder for the export.")
    if folder.exists() and not read_record(folder) and any(path.name != _PARTIAL for path in folder.iterdir()):
        raise BroadloomError(f"{folder} holds files, and isn't an earlier export. Give a new or an empty folder.")


def replace_export(folder: Path, write: Callable[[Path], None], record: Mapping[str, Any]) -> None:
    """`write` fills a folder, and `record` says where its contents come from."""
    check_target(folder)
    exists = folder.exists()
    partial = folder / _PARTIAL if exists else folder.with_name(f".{folder.name}{_PARTIAL}")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        names = sorted(str(path.relative_to(partial)) for path in partial.rglob("*") if path.is_file())
        write_text(partial / RECORD, json_text({"format_version": 1, **record, "files": names}))
        for path in partial.rglob("*"):
            sync(path)
        if exists:
            _swap_files(partial, folder, names)
        else:
            publish(partial, folder)
    except OSError as error:
        raise BroadloomError(
            f"Can't export to {folder}: {error.strerror}. The checkpoint is safe: mend that, and run the command again."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def is_exported(checkpoint: Checkpoint, folder: Path) -> bool:
    record, manifest = read_record(folder), checkpoint.manifest
    current = (record.get("step"), record.get("fingerprint")) == (manifest.step, manifest.fingerprint)
    return current and all((folder / name).is_file() for name in _own_files(folder))


def move_added_files(earlier: Path, folder: Path) -> None:
    """Take what the user added to an earlier export, such as their own card or a `.git`, over into a new one."""
    ours = {Path(name).parts[0] for name in (RECORD, _PARTIAL, *_own_files(earlier))}
    for path in earlier.iterdir():
        if path.name not in ours and (path.name == CARD or not (folder / path.name).exists()):
            shutil.move(path, folder / path.name)


def _swap_files(partial: Path, folder: Path, names: list[str]) -> None:
    """Replace only our own files, since the folder may be a mount or a git clone.

    config.json goes first and comes back last, so that a mixture of two exports can never be loaded.
    """
    for name in ("config.json", *_own_files(folder)):
        (folder / name).unlink(missing_ok=True)
    for name in (RECORD, *sorted(names, key=lambda name: name == "config.json")):
        (folder / name).parent.mkdir(exist_ok=True)
        if name != CARD or not (folder / name).exists():
            (partial / name).replace(folder / name)
    sync(folder)


def _own_files(folder: Path) -> list[str]:
    names = read_record(folder).get("files")
    relative = [name for name in names if isinstance(name, str) and is_inside(name)] if isinstance(names, list) else []
    relative = [name for name in relative if name != CARD or is_untouched(folder / name)]
    return [name for name in relative if (folder / name).parent.resolve().is_relative_to(folder.resolve())]
