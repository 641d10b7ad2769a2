"""CSV and TSV, as spreadsheets and scripts write them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from broadloom.data.readers.decoding import TextReader
from broadloom.data.readers.record import LARGEST_RECORD, Record
from broadloom.errors import BroadloomError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 10  # a title, a note or Excel's `sep=` line may come first


def read_table(reader: TextReader, delimiter: str, known: Collection[str]) -> Iterator[Record]:
    """`known` holds the field names that can be used. They show which line is the header, and its delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    lines: Iterator[str] = iter(reader.read_line, "")
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    spellings = {name.lower(): name for name in known}
    skipped, delimiter = _find_header(head, delimiter, spellings)
    spaced = any(0 < line.count(delimiter) == line.count(f"{delimiter} ") for line in head[skipped : skipped + 1])
    lines = itertools.chain(head[skipped:], lines)
    rows = _rows(reader, csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), skipped)
    place, header = next(rows, ("", []))
    names = [spellings.get(cell.strip().lower(), cell.strip()) for cell in header]
    if repeated := [name for name in names if name in known and names.count(name) > 1]:
        raise BroadloomError(f"{place}: two columns are called `{repeated[0]}`. Rename one.")
    needed = max((index + 1 for index, name in enumerate(names) if name in known), default=0)
    for place, cells in rows:
        if cells == header:  # where files were joined end to end
            continue
        if len(cells) < needed or any(cells[len(names) :]):
            raise BroadloomError(
                f"{place} has {len(cells)} cells and the header has {len(names)}. "
                f"Put double quotes around any cell that holds {delimiter!r} or a line break."
            )
        yield Record(dict(zip(names, cells, strict=False)), place)


def _find_header(head: list[str], usual: str, spellings: Collection[str]) -> tuple[int, str]:
    def known_cells(line: str, delimiter: str) -> int:
        return sum(cell.strip().strip('"').lower() in spellings for cell in line.split(delimiter))

    for number, line in enumerate(head):
        delimiter = max(usual + DELIMITERS, key=lambda delimiter: known_cells(line, delimiter))
        if known_cells(line, delimiter):
            return number, delimiter
    first = next((line for line in head if line.strip() and not re.match("sep=", line)), "")
    return 0, max(usual + DELIMITERS, key=first.count)


def _rows(reader: TextReader, rows: Any, skipped: int) -> Iterator[tuple[str, list[str]]]:
    while True:
        place = reader.place(skipped + rows.line_num + 1)
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise BroadloomError(
                f"{place} can't be read as a table ({error}). A cell that starts with a double quote "
                "must end with one, and double the quotes inside it."
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield place, cells
