"""Making what was written outlive a crash, and noticing if it didn't."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

_CHUNK = 1 << 24


class Checksum(NamedTuple):
    size: int
    crc32: int


def checksum(path: Path) -> Checksum:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return Checksum(size, crc)


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not path.is_dir():  # some network file systems can't sync a folder, and need not
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)
