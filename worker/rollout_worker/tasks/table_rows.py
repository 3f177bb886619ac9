"""Streams rows out of CSV and TSV as people and spreadsheets write them."""

import csv
import itertools
from collections.abc import Iterable, Iterator

from rollout_worker.tasks.rows import MAX_ROW_CHARS, BadRow, NumberedRows, Row, plain_name
from rollout_worker.tasks.table_header import Header, count_filled, find_header

_MAX_LINES_TO_HEADER = 100
_TOTALS_LABELS = ("total", "totals", "grand_total")
_QUOTING_RULE = 'put such a cell in quotes, and write each " inside it as ""'


def table_rows(lines: Iterator[str], prompt_column: str | None) -> NumberedRows:
    """Cells are text, or None where they are empty."""
    # The limit is the whole process's, and another thread may be reading, so it is not put back.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    top = list(itertools.islice(lines, _MAX_LINES_TO_HEADER))
    if not (header := find_header(top, prompt_column)):
        return
    names = _column_names(header)
    # Spaces that begin a cell are part of it, unless the header shows that they are only layout.
    is_spaced = f"{header.delimiter} " in top[header.line - 1]
    records = _records(itertools.chain(top[header.line - 1 :], lines), header, is_spaced)
    next(records)
    line, last = header.line, header.cells
    for start, cells in records:
        if count_filled(cells) and not _repeats(header, cells):
            line, last = start, cells
            yield line, _row(line, cells, names, header)
    if line > header.line and plain_name(last[0]).rstrip(":") in _TOTALS_LABELS:
        raise BadRow(
            line, f"the last row begins with {last[0]!r}, as a row of totals does; remove or move it"
        )


def _column_names(header: Header) -> list[str]:
    names = [plain_name(cell) for cell in header.cells]
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise BadRow(header.line, f"two columns are named {name!r}; rename one")
        seen.add(name)
    return names


def _records(lines: Iterable[str], header: Header, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Each comes with the line that it starts on."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    line = header.line
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise BadRow(line, "a cell is over 32 MiB, or its quote is never closed") from None
        problem = "is never closed" if "end of data" in str(error) else "closes before its cell ends"
        raise BadRow(line, f"a quote that opens a cell {problem}; {_QUOTING_RULE}") from None


def _repeats(header: Header, cells: list[str]) -> bool:
    """Joined files have the header again at each seam."""
    return len(cells) == len(header.cells) and all(
        cell.strip('\ufeff" ') == name.strip() for cell, name in zip(cells, header.cells, strict=True)
    )


def _row(line: int, cells: list[str], names: list[str], header: Header) -> Row:
    if len(cells) == 1 and header.width > 1:
        raise BadRow(
            line,
            f"the row has one cell and the header has {header.width}. If it is a note, remove it; if it is a "
            f"task, end it with {header.delimiter!r}; if a cell holds a line break, put the cell in quotes",
        )
    row: Row = {}
    for position, (name, cell) in enumerate(itertools.zip_longest(names, cells, fillvalue="")):
        if name:
            row[name] = cell or None
        elif cell.strip() and not (position == 0 and cell.isdecimal()):  # pandas and R number rows there
            raise BadRow(
                line,
                f"cell {position + 1}, {cell[:40]!r}, is under no column name. Name its column, or, if a "
                f"cell holds {header.delimiter!r}, {_QUOTING_RULE}",
            )
    return row
