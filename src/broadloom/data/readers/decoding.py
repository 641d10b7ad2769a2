"""From a file's bytes to its text: decompression and decoding."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import zstandard

from broadloom.data.readers.record import LARGEST_RECORD, TOO_LARGE
from broadloom.errors import BroadloomError


class ZstandardFrames(io.RawIOBase):
    """Reads any number of frames. The library's own reader takes a cut-off frame for the end of the file."""

    FEED = 2048  # bytes at a time, which can't expand to more than 64 MiB

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)
        self._frame: zstandard.ZstdDecompressionObj | None = None
        self._input = b""
        self._output = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            compressed, self._input = self._input or self._file.read(self.FEED), b""
            if not compressed:
                if self._frame is not None:
                    raise EOFError("it ends inside a frame")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            self._output = memoryview(self._frame.decompress(compressed))
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        size = min(len(buffer), len(self._output))
        buffer[:size], self._output = self._output[:size], self._output[size:]
        return size


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: io.BufferedReader(ZstandardFrames(file)),
    ".zstd": lambda file: io.BufferedReader(ZstandardFrames(file)),
}
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


class TextReader:
    """Reads a file's text by lines or blocks, counts its lines, and names the line of any fault."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str, newline: str | None = None) -> None:
        self.path = path
        self.line = 1  # where the next read starts
        self._encoding = encoding
        decompress = DECOMPRESSORS.get(path.suffix.lower())
        try:
            # Bad bytes become surrogates, which `_checked` finds. A strict decoder works ahead and can't name the line.
            self._text = io.TextIOWrapper(
                decompress(file) if decompress else file, encoding, "surrogateescape", newline
            )
        except LookupError:
            raise BroadloomError(f"{path}: `encoding: {encoding}` is unknown. Try utf-8, utf-16 or cp1252.") from None
        self._at_start = True

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, size: int) -> str:
        return self._checked(self._text.read, size)

    def read_line(self) -> str:
        number = self.line
        line = self._checked(self._text.readline, LARGEST_RECORD + 1)
        if len(line) > LARGEST_RECORD:
            raise BroadloomError(f"{self.place(number)} {TOO_LARGE}")
        return line

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError:
            raise self._not_text(self.line) from None
        except DAMAGE as error:
            raise BroadloomError(
                f"{self.path} is cut off or damaged after line {self.line - 1} ({error}). Copy or download it again."
            ) from None
        if self._at_start:
            text, self._at_start = text.removeprefix("\ufeff"), False
        for index, what in ((first_surrogate(text), "bytes that aren't"), (text.find("\0"), "a NUL byte, so isn't")):
            if index >= 0:
                raise self._not_text(self.line + text.count("\n", 0, index), what)
        self.line += text.count("\n")
        return text

    def _not_text(self, line: int, what: str = "bytes that aren't") -> BroadloomError:
        return BroadloomError(
            f"{self.place(line)} has {what} {self._encoding} text. Save the file as UTF-8, "
            "or give this source its `encoding`, such as cp1252 or utf-16."
        )


def first_surrogate(text: str) -> int:
    """The index of the first half of a surrogate pair, which no tokenizer accepts, or -1."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return -1
