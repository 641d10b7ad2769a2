"""Parquet and Arrow files."""

import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from broadloom.data.readers.record import Record
from broadloom.errors import BroadloomError

ROWS_AT_ONCE = 128


def read_columns(file: IO[bytes], path: Path, parquet: bool) -> Iterator[Record]:
    number = 0
    try:
        for batch in _parquet_batches(file) if parquet else _arrow_batches(file):
            # Dates are never trained on, and some can't be converted without pandas, so only their names are kept.
            dates = {field.name: datetime.date for field in batch.schema if pyarrow.types.is_temporal(field.type)}
            batch = batch.select([index for index, name in enumerate(batch.schema.names) if name not in dates])
            batch.validate(full=True)
            for start in range(0, batch.num_rows, ROWS_AT_ONCE):
                for row in batch.slice(start, ROWS_AT_ONCE).to_pylist():
                    number += 1
                    cells = {name: _without_nulls(cell) for name, cell in row.items()}
                    yield Record(cells | dates, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise BroadloomError(
            f"{path} is cut off, damaged or not {'Parquet' if parquet else 'Arrow'} ({str(error).strip()}). "
            "Copy or download it again."
        ) from None


def _parquet_batches(file: IO[bytes]) -> Iterator[Any]:
    # With a buffer, a row group is read a page at a time instead of whole.
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    yield from table.iter_batches(batch_size=ROWS_AT_ONCE, use_threads=False)


def _arrow_batches(file: IO[bytes]) -> Iterator[Any]:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        yield from pyarrow.ipc.open_stream(file)
    else:
        table = pyarrow.ipc.open_file(file)
        yield from map(table.get_batch, range(table.num_record_batches))


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each row's objects gain a null for every key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
