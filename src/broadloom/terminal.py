"""Messages for the person who watches. They go to standard error, so that standard output holds only results."""

import logging
import os
import re
import sys

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file can't steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def print_error(error: BaseException) -> None:
    print(printable("\n".join([f"error: {error}", *getattr(error, "__notes__", [])])), file=sys.stderr)


def show_log() -> None:
    """Print the `broadloom` logger. Ranks mostly say the same, so only the first says more than errors."""
    logger = logging.getLogger("broadloom")
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            # Looked up each time, because a progress bar swaps the stream to keep lines above itself.
            sys.stderr.write(f"{label}{printable(record.getMessage())}\n")
        except OSError:
            self.handleError(record)  # a closed terminal must not end a run
