"""Making what was written outlive a crash."""

import os
from pathlib import Path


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
