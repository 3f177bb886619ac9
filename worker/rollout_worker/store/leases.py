"""Lending ready groups to the trainer.

A lease is `open`, and then `acked`, `released` or `expired`. An expired lease can still be acknowledged or
renewed, until one of its groups goes to someone else: from then on it is `lost`.
"""

import secrets
import sqlite3
from typing import Literal, TypeAlias

from rollout_schemas.records import Status
from rollout_worker.errors import Refusal
from rollout_worker.store.database import Transaction
from rollout_worker.store.groups import find
from rollout_worker.store.lifecycle import move, staleness_reason, take_from_lease
from rollout_worker.store.outgoing import GroupRef, clear_damage

# A repeated ack is answered as long as its lease is among this many of the latest.
_LEASES_KEPT = 10_000
_ENDINGS = {
    "acked": "was acknowledged",
    "released": "was released",
    "lost": "expired, and its groups went to another",
}


Holder: TypeAlias = Literal["trainer", "push"]


def take(
    txn: Transaction, min_groups: int, max_groups: int, ttl_s: float, max_staleness: int, holder: Holder
) -> tuple[str | None, list[GroupRef]]:
    expire(txn)
    for row in txn.execute(
        "SELECT * FROM groups INDEXED BY ready_groups_by_version"
        " WHERE status = 'ready' AND oldest_version < ?",
        (txn.get("policy_version") - max_staleness,),
    ).fetchall():
        move(txn, row, "stale", staleness_reason(txn, row, max_staleness))
    rows = txn.execute(
        "SELECT * FROM groups WHERE status = 'ready' ORDER BY seq LIMIT ?", (max_groups,)
    ).fetchall()
    if len(rows) < min_groups:
        return None, []
    lease_id = secrets.token_hex(16)
    txn.execute(
        "INSERT INTO leases (lease_id, state, ttl_s, expires_at, holder) VALUES (?, 'open', ?, ?, ?)",
        (lease_id, ttl_s, txn.now + ttl_s, holder),
    )
    for row in rows:
        take_from_lease(txn, row)
        txn.execute("UPDATE groups SET lease_id = ? WHERE seq = ?", (lease_id, row["seq"]))
        move(txn, row, "leased")
    return lease_id, [
        GroupRef.of(row)._replace(status="leased", reason=None, is_leased_again=row["lease_id"] is not None)
        for row in rows
    ]


def ack(txn: Transaction, lease_id: str, step: int | None) -> list[str]:
    if _require(txn, lease_id, also="acked")["state"] != "acked":
        txn.execute("UPDATE leases SET state = 'acked', step = ? WHERE lease_id = ?", (step, lease_id))
    txn.step = step
    delivered = _move_groups(txn, lease_id, "delivered")
    txn.step = None
    return delivered


def renew(txn: Transaction, lease_id: str) -> list[str]:
    _require(txn, lease_id)
    txn.execute(
        "UPDATE leases SET state = 'open', expires_at = ? + ttl_s WHERE lease_id = ?", (txn.now, lease_id)
    )
    return _move_groups(txn, lease_id, "leased")


def release(txn: Transaction, lease_id: str) -> list[str]:
    if _require(txn, lease_id, also="released")["state"] == "released":
        return []
    txn.execute("UPDATE leases SET state = 'released' WHERE lease_id = ?", (lease_id,))
    return _move_groups(txn, lease_id, "ready")


def release_all(txn: Transaction, holder: Holder) -> None:
    held = txn.execute("SELECT lease_id FROM leases WHERE state = 'open' AND holder = ?", (holder,))
    for (lease_id,) in held.fetchall():
        release(txn, lease_id)


def release_later(txn: Transaction, lease_id: str, delay_s: float) -> None:
    txn.execute("UPDATE leases SET expires_at = ? WHERE lease_id = ?", (txn.now + delay_s, lease_id))


def fail(txn: Transaction, lease_id: str, reason: str) -> list[str]:
    """End a lease whose groups the trainer can never take."""
    _require(txn, lease_id)
    txn.execute("UPDATE leases SET state = 'released' WHERE lease_id = ?", (lease_id,))
    return _move_groups(txn, lease_id, "failed", reason)


def fail_damaged(txn: Transaction, group: GroupRef, reason: str, clears: bool) -> bool:
    """Fail a finished group that cannot be read. Return whether its status is now `failed`."""
    row = find(txn, group.group_id)
    if (
        not row
        or row["accepted_at"] != group.accepted_at
        or row["status"] not in ("ready", "leased", "failed")
    ):
        return False
    if clears:
        clear_damage(txn, group)
    if row["status"] != "failed":
        move(txn, row, "failed", reason)
    return True


def expire(txn: Transaction) -> None:
    due = txn.execute("SELECT lease_id FROM leases WHERE state = 'open' AND expires_at <= ?", (txn.now,))
    for (lease_id,) in due.fetchall():
        txn.execute("UPDATE leases SET state = 'expired' WHERE lease_id = ?", (lease_id,))
        _move_groups(txn, lease_id, "ready")


def prune(txn: Transaction) -> None:
    txn.execute(
        "DELETE FROM leases WHERE seq <= (SELECT max(seq) FROM leases) - ? AND state != 'open'",
        (_LEASES_KEPT,),
    )


def _require(txn: Transaction, lease_id: str, also: str = "") -> sqlite3.Row:
    row: sqlite3.Row | None = txn.execute("SELECT * FROM leases WHERE lease_id = ?", (lease_id,)).fetchone()
    if row is None:
        raise Refusal("not_found", f"there is no lease {lease_id[:256]!r}")
    if row["state"] in _ENDINGS and row["state"] != also:
        raise Refusal("conflict", f"lease {lease_id} {_ENDINGS[row['state']]}")
    return row


def _move_groups(txn: Transaction, lease_id: str, status: Status, reason: str | None = None) -> list[str]:
    """Return the lease's groups that now have this status."""
    group_ids = []
    for row in txn.execute("SELECT * FROM groups WHERE lease_id = ? ORDER BY seq", (lease_id,)).fetchall():
        if row["status"] in ("leased", "ready", status):
            if row["status"] != status:
                move(txn, row, status, reason)
            group_ids.append(row["group_id"])
    return group_ids
