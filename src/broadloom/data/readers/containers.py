"""Chooses the reader for a file."""

import logging
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from broadloom.config.schema import Source
from broadloom.data.readers.decoding import DECOMPRESSORS, TextReader
from broadloom.data.readers.files import container_of
from broadloom.data.readers.json_values import read_json
from broadloom.data.readers.record import Record
from broadloom.data.readers.tables import read_table
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

TEXT_BLOCK = 2**18
JSON_LINE = re.compile(r'\{"\w+": ?.*\}$', re.MULTILINE)


def read_records(file: IO[bytes], path: Path, source: Source, known: Collection[str]) -> Iterator[Record]:
    """The records of an open file. `known` holds the field names that the caller can use."""
    container, encoding = container_of(path), source.encoding
    if container in ("parquet", "arrow"):
        if path.suffix.lower() in DECOMPRESSORS:
            raise BroadloomError(f"{path}: Parquet and Arrow can't be read inside an archive. Unpack it first.")
        from broadloom.data.readers.columns import read_columns  # pyarrow is slow to import

        return read_columns(file, path, parquet=container == "parquet")
    if container in ("json", "jsonl"):
        return read_json(TextReader(file, path, encoding, newline="\n"), lines=container == "jsonl")
    if container in ("csv", "tsv"):
        return read_table(TextReader(file, path, encoding), "," if container == "csv" else "\t", known, source.quoted)
    return _read_document(TextReader(file, path, encoding))


def _read_document(reader: TextReader) -> Iterator[Record]:
    """A text file is one document. It may not fit in memory, so its text is an iterator of blocks."""
    first = reader.read(TEXT_BLOCK)
    if JSON_LINE.match(first):
        logger.warning("%s looks like JSON Lines, but is read as plain text. Rename it to end in .jsonl.", reader.path)

    def blocks() -> Iterator[str]:
        yield first
        yield from iter(partial(reader.read, TEXT_BLOCK), "")

    if first.strip() or len(first) >= TEXT_BLOCK - 1:  # one less after a byte-order mark
        yield Record({"text": blocks()}, str(reader.path))
