"""Writes a table as JSONL or Parquet."""

import gzip
import importlib.util
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from rollout_schemas import to_json
from rollout_worker.commands.export.rows import Row
from rollout_worker.commands.export.table import Table
from rollout_worker.errors import SetupError

# `datasets` takes the columns' types from a file's first 10 MiB, and fails on a value that does not fit.
_HEAD_BYTES = 8 * 2**20
_ROW_GROUP_BYTES = 16 * 2**20
_GZIP_LEVEL = 4


def writer_for(out: Path) -> Callable[[Table, BinaryIO], None]:
    name = out.name.lower()
    if name.endswith(".jsonl"):
        return _write_lines
    if name.endswith(".jsonl.gz"):
        return _write_gzipped_lines
    if not name.endswith(".parquet"):
        raise SetupError(f"--out {out} must end in .jsonl, .jsonl.gz or .parquet")
    if not importlib.util.find_spec("pyarrow"):
        raise SetupError(f"--out {out}: writing Parquet needs pyarrow: pip install '.[parquet]'")
    return _write_parquet


def _write_lines(table: Table, file: BinaryIO | io.BufferedIOBase) -> None:
    first = [] if _head_shows_every_type(table) else table.telling_places
    for place in first:
        file.write(_lines(table.at(place)[0]))
    for place, rows in table:
        if place not in first:
            file.write(_lines(rows))


def _write_gzipped_lines(table: Table, file: BinaryIO) -> None:
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as packed:
        _write_lines(table, packed)


def _head_shows_every_type(table: Table) -> bool:
    last, size_bytes = table.telling_places[-1], 0
    for place, rows in table:
        size_bytes += len(_lines(rows))
        if place == last or size_bytes > _HEAD_BYTES:
            break
    return size_bytes <= _HEAD_BYTES


def _lines(rows: list[Row]) -> bytes:
    return b"".join(to_json(row) + b"\n" for row in rows)


def _write_parquet(table: Table, file: BinaryIO) -> None:
    import pyarrow
    import pyarrow.parquet

    text = pyarrow.string()
    types = {
        "text": text,
        "int": pyarrow.int64(),
        "float": pyarrow.float64(),
        "bool": pyarrow.bool_(),
        "messages": pyarrow.list_(pyarrow.struct([("role", text), ("content", text), ("extra", text)])),
        "ids": pyarrow.list_(pyarrow.int32()),
        "logprobs": pyarrow.list_(pyarrow.float32()),
    }
    schema = pyarrow.schema([(name, types[kind]) for name, kind in table.columns.items()])
    try:
        with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
            for rows in _row_groups(table):
                writer.write_table(pyarrow.Table.from_pylist(rows, schema))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise SetupError(f"the rows cannot be written as Parquet: {error}") from None


def _row_groups(table: Table) -> Iterator[list[Row]]:
    held: list[Row] = []
    start = 0
    for place, rows in table:
        if place - start >= _ROW_GROUP_BYTES:
            yield held
            held, start = [], place
        held += rows
    yield held
