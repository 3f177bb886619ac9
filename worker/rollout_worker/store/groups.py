"""Groups as they are stored, and reading them. `lifecycle` changes them."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from rollout_schemas import RolloutCompletion, RolloutGroup, from_msgpack, to_json
from rollout_schemas.records import Status
from rollout_schemas.spec import GroupSpec
from rollout_worker.errors import Refusal
from rollout_worker.shared_prompts import made_whole
from rollout_worker.store.database import Transaction

# The columns for `StoredGroup`'s times.
TIME_COLUMNS = "accepted_at, started_at, scoring_started_at, ready_at"


class Submission(NamedTuple):
    spec: GroupSpec
    digest: bytes


class _ShownSpec(GroupSpec, frozen=True, kw_only=True):
    """Leaves undecoded what a group's record does not show."""

    given: msgspec.Raw = msgspec.Raw()  # type: ignore[assignment]


class StoredGroup(NamedTuple):
    status: Status
    reason: str | None
    spec: bytes
    metrics: bytes | None
    completions: bytes | None
    accepted_at: float | None = None
    started_at: float | None = None
    scoring_started_at: float | None = None
    finished_at: float | None = None

    def decoded(self) -> RolloutGroup:
        return self._group(
            made_whole(from_msgpack(self.completions, list[RolloutCompletion])) if self.completions else []
        )

    def _group(self, completions: list[RolloutCompletion]) -> RolloutGroup:
        metrics = from_msgpack(self.metrics, dict[str, float | None]) if self.metrics else {}
        group = from_msgpack(self.spec, _ShownSpec).group(self.status, self.reason, completions, metrics)
        group.accepted_at, group.started_at = self.accepted_at, self.started_at
        group.scoring_started_at, group.finished_at = self.scoring_started_at, self.finished_at
        return group


def time_columns(store_version: int) -> str:
    """`TIME_COLUMNS` for a reader, which does not migrate the store."""
    return TIME_COLUMNS if store_version >= 3 else "accepted_at, NULL, NULL, ready_at"


def pending_count(txn: Transaction) -> int:
    return int(txn.get("pending_groups"))


def read(txn: Transaction, group_id: str) -> StoredGroup:
    row = txn.execute(
        f"SELECT status, reason, spec, metrics, completions, {TIME_COLUMNS}"
        " FROM groups JOIN specs USING (seq) LEFT JOIN results USING (seq) WHERE group_id = ?",
        (group_id,),
    ).fetchone()
    if row is None:
        raise _no_such_group(group_id)
    return StoredGroup(*row)


def find(txn: Transaction, group_id: str) -> sqlite3.Row | None:
    row: sqlite3.Row | None = txn.execute("SELECT * FROM groups WHERE group_id = ?", (group_id,)).fetchone()
    return row


def find_all(txn: Transaction, group_ids: Iterable[str]) -> dict[str, sqlite3.Row]:
    """Those of these groups that exist, by id."""
    rows = txn.execute(
        "SELECT * FROM groups WHERE group_id IN (SELECT value FROM json_each(?))",
        (to_json(list(group_ids)).decode(),),
    )
    return {row["group_id"]: row for row in rows}


def require(txn: Transaction, group_id: str) -> sqlite3.Row:
    if (row := find(txn, group_id)) is None:
        raise _no_such_group(group_id)
    return row


def _no_such_group(group_id: str) -> Refusal:
    return Refusal("not_found", f"there is no group {group_id[:256]!r}; a settled one may have been pruned")
