"""CSV and TSV, as spreadsheets and scripts write them. Every cell stays text."""

import csv
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from broadloom.data.readers.decoding import TextReader
from broadloom.data.readers.record import LARGEST_RECORD, Record
from broadloom.errors import BroadloomError

DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 10  # a title, a note or Excel's `sep=` line may come first
UNQUOTED = "If double quotes are ordinary text in this file, set the source's `quoted: false`."


def read_table(reader: TextReader, delimiter: str, known: Collection[str], quoted: bool | None) -> Iterator[Record]:
    """`known` holds the field names that can be used. They show which line is the header, and its delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    lines: Iterator[str] = iter(reader.read_line, "")
    head = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    spellings = {name.lower(): name for name in known}
    skipped, delimiter = _find_header(head, delimiter, spellings)
    spaced = any(0 < line.count(delimiter) == line.count(f"{delimiter} ") for line in head[skipped : skipped + 1])
    quoting: Any = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    lines = itertools.chain(head[skipped:], lines)
    table = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    rows = _rows(reader, table, skipped)
    place, header = next(rows, ("", []))
    names = _column_names(header, spellings, place)
    needed = max((index + 1 for index, name in enumerate(names) if name in known), default=0)
    may_be_unquoted = quoted is None and delimiter == "\t"
    for place, cells in rows:
        if cells == header:  # where files were joined end to end
            continue
        if len(cells) < needed or any(cells[len(names) :]):
            raise BroadloomError(
                f"{place} has {len(cells)} cells and the header has {len(names)}. "
                f"Put double quotes around any cell that holds {delimiter!r} or a line break."
            )
        if may_be_unquoted and any("\n" in cell for cell in cells):
            _refuse_swallowed_rows(cells, len(names), place)
            may_be_unquoted = False
        yield Record(dict(zip(names, cells, strict=False)), place)


def _refuse_swallowed_rows(cells: list[str], width: int, place: str) -> None:
    """Many TSV files have no quoting. There, a text that starts with a quote takes in the rows up to the next one."""
    lines = "\t".join(cells).split("\n")
    if all(line.count("\t") == width - 1 and line[:1].strip() and '"' not in line for line in lines):
        raise BroadloomError(
            f"{place} has a cell that starts with a double quote, and the {len(lines) - 1} lines after it may be rows "
            f"of their own. {UNQUOTED} If they are one cell, set `quoted: true`."
        )


def _column_names(header: list[str], spellings: dict[str, str], place: str) -> list[str]:
    names: list[str] = []
    for number, cell in enumerate(header, 1):
        name = spellings.get(cell.strip().lower(), cell.strip())
        if name in names and name.lower() in spellings:
            raise BroadloomError(f"{place}: two columns are called `{name}`. Rename one.")
        names.append(name if name and name not in names else f"{name or 'column'} {number}")
    return names


def _find_header(head: list[str], usual: str, spellings: Collection[str]) -> tuple[int, str]:
    """The first line with a usable name, if only titles and notes come before it. Else the first line of a table."""

    def known_cells(line: str, delimiter: str) -> int:
        return sum(cell.lower() in spellings for cell in _cells(line, delimiter))

    for number, line in enumerate(head):
        delimiter = max(usual + DELIMITERS, key=lambda delimiter: (known_cells(line, delimiter), delimiter in line))
        known = known_cells(line, delimiter)
        if known > 1 or (known and _follows_notes(head, number, delimiter)):
            return number, delimiter
    numbers = [number for number, line in enumerate(head) if line.strip() and not line.startswith(("sep=", "#"))]
    delimiters = {number: max(usual + DELIMITERS, key=head[number].count) for number in numbers}
    wide = [number for number in numbers[:-1] if _is_wide(head[number], delimiters[number])]
    titled = [number for number in wide[:1] if " " in head[numbers[0]].strip() or not head[number - 1].strip()]
    return next(((number, delimiters[number]) for number in titled + numbers), (0, usual))


def _follows_notes(head: list[str], number: int, delimiter: str) -> bool:
    """Whether no line before this one could be the header itself, and this one a row that happens to say `text`."""
    is_blank = [not any(_cells(line, delimiter)) for line in head] + [True]
    if number and is_blank[number - 1] and not is_blank[number + 1]:  # unless every other line is blank
        return True
    width = len(_cells(head[number], delimiter))
    earlier = [line for line in head[:number] if line.strip() and not line.startswith(("sep=", "#"))]
    if width == 1:
        return all(" " in line.strip() for line in earlier)
    return not any(len(_cells(line, delimiter)) >= width and _is_wide(line, delimiter) for line in earlier)


def _is_wide(line: str, delimiter: str) -> bool:
    return sum(map(bool, _cells(line, delimiter))) > 1


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line.strip("\n")], delimiter=delimiter, skipinitialspace=True))]


def _rows(reader: TextReader, rows: Any, skipped: int) -> Iterator[tuple[str, list[str]]]:
    while True:
        place = reader.place(skipped + rows.line_num + 1)
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise BroadloomError(
                f"{place} can't be read as a table ({error}). A cell that starts with a double quote "
                f"must end with one, and double the quotes inside it. {UNQUOTED}"
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells):
            yield place, cells
