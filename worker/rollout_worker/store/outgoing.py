"""Groups on their way to a trainer: named first, read later, and kept from pruning in between."""

import contextlib
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from rollout_schemas import from_msgpack, to_msgpack
from rollout_schemas.records import Status
from rollout_schemas.spec import GroupSpec
from rollout_worker.errors import Refusal
from rollout_worker.store import blobs
from rollout_worker.store.database import Transaction
from rollout_worker.store.groups import TIME_COLUMNS, StoredGroup, require

_UNREADABLE = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)


class GroupRef(NamedTuple):
    """A group as it was at one moment, without its blobs. Reading it later still gives this status."""

    seq: int
    group_id: str
    accepted_at: float
    status: Status
    reason: str | None
    size_bytes: int  # as it is sent, with whole prompts
    has_short_prompts: bool
    # It came back from a lease, perhaps because the trainer could not read it. So it is decoded this time.
    is_leased_again: bool = False

    @classmethod
    def of(cls, row: sqlite3.Row) -> "GroupRef":
        size_bytes, has_short_prompts = row["size_bytes"] + row["saved_bytes"], row["saved_bytes"] > 0
        return cls(
            row["seq"], row["group_id"], row["accepted_at"], row["status"], row["reason"], size_bytes,
            has_short_prompts,
        )  # fmt: skip


class DamagedGroup(Refusal):
    """What is stored of a group cannot be read."""

    def __init__(self, group: GroupRef, problem: object) -> None:
        self.group, self.reason = group, f"its stored record is damaged ({str(problem)[:200]})"
        super().__init__("internal_error", f"group {group.group_id!r}: {self.reason}")


@contextlib.contextmanager
def reading(group: GroupRef) -> Iterator[None]:
    """Turns a failure to read or decode this group into `DamagedGroup`."""
    try:
        yield
    except _UNREADABLE as error:
        raise DamagedGroup(group, error) from None
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_CORRUPT:
            raise
        raise DamagedGroup(group, error) from None


def locate(txn: Transaction, group_id: str) -> GroupRef:
    return GroupRef.of(require(txn, group_id))


def load(txn: Transaction, groups: Sequence[GroupRef]) -> list[StoredGroup]:
    return [_load(txn, group, "completions")[0] for group in groups]


def load_head(txn: Transaction, group: GroupRef) -> tuple[StoredGroup, int]:
    """The group without its completions, and their size in bytes."""
    return _load(txn, group, "NULL")


def load_piece(txn: Transaction, group: GroupRef, offset: int, size_bytes: int) -> bytes:
    """A part of the group's completions, as stored."""
    found = txn.execute(
        "SELECT 1 FROM groups JOIN results USING (seq) WHERE seq = ? AND accepted_at = ?",
        (group.seq, group.accepted_at),
    )
    if not found.fetchall():
        raise _pruned(group)
    with (
        reading(group),
        found.connection.blobopen("results", "completions", group.seq, readonly=True) as blob,
    ):
        blob.seek(offset)
        return blob.read(size_bytes)


def _load(txn: Transaction, group: GroupRef, completions_column: str) -> tuple[StoredGroup, int]:
    with reading(group):
        # A pruned group's `seq` can be given to a new one.
        row = txn.execute(
            f"SELECT metrics, {completions_column}, length(completions), {TIME_COLUMNS} FROM groups"
            " LEFT JOIN results USING (seq) WHERE seq = ? AND accepted_at = ?",
            (group.seq, group.accepted_at),
        ).fetchone()
        if row is None:
            raise _pruned(group)
        spec = blobs.read_spec(txn, group.seq)
    metrics, completions, size_bytes, accepted_at, started_at, *later = row
    if group.status in ("queued", "running"):
        started_at = started_at if group.status == "running" else None
        return StoredGroup(group.status, group.reason, spec, None, None, accepted_at, started_at), 0
    if not size_bytes and group.status in ("ready", "leased"):
        raise DamagedGroup(group, "it has no completions")
    times = accepted_at, started_at, *later
    return StoredGroup(group.status, group.reason, spec, metrics, completions, *times), size_bytes or 0


def _pruned(group: GroupRef) -> Refusal:
    return Refusal("not_found", f"group {group.group_id!r} was pruned while it was being read")


def hold(txn: Transaction, group_ids: Iterable[str]) -> None:
    """Keep those that have settled from pruning, which takes only groups that settled in the past."""
    for group_id in group_ids:
        txn.execute(
            "UPDATE groups SET settled_at = ?1 WHERE group_id = ?2 AND settled_at < ?1", (math.inf, group_id)
        )


def held(txn: Transaction) -> list[str]:
    return [row[0] for row in txn.execute("SELECT group_id FROM groups WHERE settled_at = ?", (math.inf,))]


def let_go(txn: Transaction, group_ids: Iterable[str]) -> None:
    for group_id in group_ids:
        txn.execute("UPDATE groups SET settled_at = ? WHERE group_id = ?", (txn.now, group_id))


def clear_damage(txn: Transaction, group: GroupRef) -> None:
    """Drop the results, and the request if it is unreadable too, so that the group can be shown."""
    txn.execute("DELETE FROM results WHERE seq = ?", (group.seq,))
    try:
        from_msgpack(blobs.read_spec(txn, group.seq), GroupSpec)
    except _UNREADABLE:
        empty = GroupSpec(
            group_id=group.group_id,
            task_id=None,
            prompt=[],
            n=0,
            sampling={},
            max_turns=0,
            data={},
            tools=[],
            rewards=[],
            environment=None,
            eval_only=False,
        )
        txn.execute("INSERT OR REPLACE INTO specs VALUES (?, ?)", (group.seq, to_msgpack(empty)))
