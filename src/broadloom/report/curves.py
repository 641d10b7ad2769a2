"""A run's metrics as arrays, and thinned to what a page can draw at once."""

import base64
import json
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from broadloom.errors import BroadloomError

Column = NDArray[np.float64]

MAX_POINTS = 16_000  # of a curve: many for each pixel, so zooming in shows more
_CHUNK_BYTES = 2**24
_MAX_LINE_BYTES = 2**20
_MAX_KEYS = 1000
_MAX_BRACKETS = 100  # that open in one line


def read_metrics(path: Path) -> dict[str, Column]:
    """One array for each key, with NaN where a step has no value."""
    tables = [_parse(chunk, path, line) for chunk, line in _chunks(path)]
    if not tables:
        return {"step": np.empty(0)}
    table = pa.concat_tables(tables, promote_options="default")
    return {name: table[name].to_numpy() for name in table.column_names}


def thin(steps: Column, tokens: Column, values: Column) -> dict[str, str] | None:
    """The curve as base64 float arrays. Neighbouring steps merge into a mean and a range, so no spike is lost."""
    present = np.isfinite(values)
    steps, tokens, values = steps[present], tokens[present], values[present]
    if not len(values):
        return None
    starts = np.arange(0, len(values), -(-len(values) // MAX_POINTS))
    ends = np.append(starts[1:], len(values))
    arrays = {
        "step": steps[ends - 1],
        "tokens": tokens[ends - 1],
        "mean": np.add.reduceat(values, starts) / (ends - starts),
    }
    if len(starts) < len(values):
        arrays |= {"low": np.minimum.reduceat(values, starts), "high": np.maximum.reduceat(values, starts)}
    return {name: base64.b64encode(array.astype("<f4").tobytes()).decode() for name, array in arrays.items()}


def _chunks(path: Path) -> Iterator[tuple[bytes, int]]:
    """Whole lines, and the number of the first. A last line that is still being written is left out."""
    line = 1
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES) + file.readline(_MAX_LINE_BYTES):
            whole, _, rest = chunk.rpartition(b"\n")
            if len(rest) >= _MAX_LINE_BYTES:
                raise BroadloomError(f"{path}: a line is longer than 1 MiB, so this isn't a file of metrics.")
            if whole.strip():
                yield whole, line
            if rest:
                return
            line += chunk.count(b"\n")


def _parse(chunk: bytes, path: Path, first_line: int) -> Any:
    if _is_shallow(chunk):
        try:
            table = pyarrow.json.read_json(BytesIO(chunk))
            if table["step"].null_count == 0 and table.num_columns <= _MAX_KEYS:
                return table.cast(pa.schema([(name, pa.float64()) for name in table.column_names]), safe=False)
        except (pa.ArrowException, KeyError, UnicodeError):
            pass
    for number, line in enumerate(chunk.split(b"\n"), start=first_line):
        if line.strip() and not _is_step(line):
            raise BroadloomError(f"{path}:{number}: this isn't a step with its numbers, as JSON. Remove the line.")
    raise BroadloomError(f"{path}:{first_line}: the lines from here on aren't a run's metrics.")


def _is_shallow(chunk: bytes) -> bool:
    """Metrics are flat, and Arrow would follow nesting by recursion, without a limit."""
    brackets = chunk.translate(bytes.maketrans(b"[", b"{"), delete=bytes(set(range(256)) - set(b"[{\n")))
    return b"{" * _MAX_BRACKETS not in brackets


def _is_step(line: bytes) -> bool:
    try:
        row = json.loads(line)
        return row["step"] is not None and all(isinstance(value, int | float | None) for value in row.values())
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
