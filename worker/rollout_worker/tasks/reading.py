"""Reads a task file of any format into requests. A row that cannot be used is named by file and line."""

import io
import itertools
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TextIO

from rollout_schemas.codec import parse_untrusted_json
from rollout_worker.errors import SetupError
from rollout_worker.tasks.json_rows import json_rows
from rollout_worker.tasks.parquet_rows import ARROW_FILE_MAGIC, arrow_rows, parquet_rows
from rollout_worker.tasks.row_forms import ReadRow, RowForms
from rollout_worker.tasks.rows import BadRow, NumberedRows, Row
from rollout_worker.tasks.table_rows import table_rows
from rollout_worker.tasks.whole_tables import refuse_columns, wrapper_complaint
from rollout_worker.text_files import as_text, open_bytes

_PARQUET_MAGIC = b"PAR1"
_ARROW_MAGICS = (ARROW_FILE_MAGIC, b"\xff\xff\xff\xff")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "packed with xz; unpack it, or use gzip",
    b"BZh9": "packed with bzip2; unpack it, or use gzip",
    b"version https://git-lfs": "only a Git LFS pointer; fetch the file with `git lfs pull`",
}
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_TABLE_ENDINGS = (".csv", ".tsv")
_START_CHARS = 4096


def read_requests(
    path: Path, forms: RowForms, spool_dir: Path | None
) -> Generator[tuple[int, ReadRow], None, None]:
    """Yield each row's line, and the fields of its request."""
    try:
        for line, row in read_rows(
            path, forms.layout.header_column, spool_dir, takes_images=forms.layout.takes_images
        ):
            try:
                refuse_columns(row)
                fields = forms.read(row, path.parent)
            except ValueError as error:
                raise BadRow(line, wrapper_complaint(row, forms.layout) or str(error)) from None
            yield line, fields
    except BadRow as error:
        raise SetupError(f"{path}:{error.line}: {error}") from None


def read_rows(
    path: Path,
    prompt_column: str | None,
    spool_dir: Path | None,
    from_table: Callable[[NumberedRows], NumberedRows] = iter,
    parse_row: Callable[[str], Row] = parse_untrusted_json,
    takes_images: bool = True,
) -> NumberedRows:
    """Raises `BadRow` too. The rows of a CSV or TSV file, whose cells are text, go through `from_table`."""
    with open_bytes(path) as raw:
        start = raw.peek(32)
        for magic, complaint in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise SetupError(f"{path} is {complaint}")
        ending = Path(path.name.lower().removesuffix(".gz")).suffix
        if start.startswith(_PARQUET_MAGIC) or ending == ".parquet":
            yield from parquet_rows(raw, path, spool_dir, takes_images)
        elif start.startswith(_ARROW_MAGICS) or ending == ".arrow":
            yield from arrow_rows(raw, path, spool_dir, takes_images)
        elif ending == ".toml":
            from rollout_worker.reasoning_gym.rows import generated_rows

            with as_text(raw, path) as file:
                yield from generated_rows(file.read(), path)
        else:
            with as_text(raw, path) as file:
                yield from _text_rows(file, ending, prompt_column, from_table, parse_row)


def _text_rows(
    file: TextIO,
    ending: str,
    prompt_column: str | None,
    from_table: Callable[[NumberedRows], NumberedRows],
    parse_row: Callable[[str], Row],
) -> NumberedRows:
    start = file.read(_START_CHARS)
    opens_as_json = start.lstrip().startswith('{"' if ending in _TABLE_ENDINGS else ("{", "["))
    if opens_as_json or ending in _JSON_ENDINGS:
        return json_rows(file, start, parse_row)
    lines = itertools.chain(io.StringIO(start + file.readline()), file)
    return from_table(table_rows(lines, prompt_column))
