"""Writes and reads large blobs in place. SQLite copies a bound value twice, and a selected one once."""

from collections.abc import Sequence
from typing import Any

from rollout_worker.store.database import Transaction

_MAX_COPIED_BYTES = 2**20


def insert(txn: Transaction, table: str, column: str, rows: Sequence[tuple[Any, ...]]) -> None:
    """Each row begins with its `seq`, and ends in the blob for `column`."""
    start = f"INSERT INTO {table} VALUES ({'?, ' * (len(rows[0]) - 1)}"
    txn.execute_many(f"{start}?)", [row for row in rows if len(row[-1]) <= _MAX_COPIED_BYTES])
    for row in rows:
        if len(row[-1]) > _MAX_COPIED_BYTES:
            txn.execute(f"{start}zeroblob(?))", (*row[:-1], len(row[-1])))
            with txn.open_blob(table, column, row[0]) as blob:
                blob.write(row[-1])


def read_spec(txn: Transaction, seq: int) -> bytes:
    """A group's encoded request. Raises `ValueError` if it is missing."""
    row = txn.execute("SELECT typeof(spec) = 'blob' FROM specs WHERE seq = ?", (seq,)).fetchone()
    if not (row and row[0]):
        raise ValueError("it has no request")
    with txn.open_blob("specs", "spec", seq, readonly=True) as blob:
        return blob.read()
