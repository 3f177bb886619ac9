"""A group's life in the store: accepted, finished, settled, pruned. Only `service` calls this.

A statement that fires a trigger says `OR ROLLBACK`. Any error ends the transaction anyway, and so SQLite need
not copy each page that the statement changes, to be able to undo that one alone.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from rollout_schemas import to_msgpack
from rollout_schemas.records import FINAL_STATUSES, Status
from rollout_schemas.replies import Accepted
from rollout_worker.errors import Refusal
from rollout_worker.store import blobs, images, sessions
from rollout_worker.store.database import Cause, Effect, Transaction, Transition
from rollout_worker.store.feed import ticket_of
from rollout_worker.store.groups import Submission, find_all, pending_count, require
from rollout_worker.store.room import Room

# What a group takes beside its blobs: its row and its index entries.
_ROW_BYTES = 400
# A group that has just settled is not pruned, so that a caller who waited for it can still read it.
_PRUNE_AFTER_S = 2.0
_PRUNE_AT_ONCE = 512
_NO_COMPLETIONS = to_msgpack([])
_UNFINISHED = ("queued", "running")


class Result(NamedTuple):
    """A run's end. `versions` are its oldest and newest tokens'."""

    status: Status
    reason: str | None
    tokens: int
    versions: tuple[int, int] | tuple[None, None]
    metrics: bytes
    completions: bytes
    effects: Sequence[Effect] = ()
    cause: Cause | None = None
    scoring_started_at: float | None = None
    images: Mapping[str, bytes] = {}
    saved_bytes: int = 0  # by prompts in short form

    @classmethod
    def empty(cls, status: Status, reason: str | None, tokens: int) -> "Result":
        """It keeps no rollouts, so it needs no room. Their tokens are still counted."""
        return cls(status, reason, tokens, (None, None), to_msgpack({}), _NO_COMPLETIONS)


def move(
    txn: Transaction, row: sqlite3.Row, status: Status, reason: str | None = None, cause: Cause | None = None
) -> None:
    """The only place where a stored group changes status."""
    old, is_final = row["status"], status in FINAL_STATUSES
    assert old not in FINAL_STATUSES
    waited_s, is_eval = None, bool(row["is_eval"])
    if status == "running":
        waited_s = max(0.0, txn.now - row["accepted_at"])
    elif status in ("leased", "delivered") and old != "leased" and row["lease_id"] is None and not is_eval:
        waited_s = max(0.0, txn.now - row["ready_at"])
    size_bytes = row["size_bytes"]
    if old in _UNFINISHED and status not in _UNFINISHED:
        size_bytes -= sessions.close_all(txn, row["seq"])
    started_at = txn.now if status == "running" else None if status == "queued" else row["started_at"]
    txn.execute(
        "UPDATE OR ROLLBACK groups SET status = ?, reason = ?, started_at = ?, settled_at = ? WHERE seq = ?",
        (status, reason, started_at, txn.now if is_final else None, row["seq"]),
    )
    if is_final:
        txn.add("settled_bytes", size_bytes)
        txn.add("pending_groups", -1)
    transition = Transition(
        row["group_id"], old, status, row["tokens"], waited_s, cause, row["lease_id"], is_eval
    )
    txn.transitions.append(transition)
    for observer in txn.observers:
        observer(txn, transition)


def take_from_lease(txn: Transaction, row: sqlite3.Row) -> None:
    """A ready group goes to someone else, so a lease that had it and expired can no longer be used."""
    if row["lease_id"]:
        txn.execute(
            "UPDATE leases SET state = 'lost' WHERE lease_id = ? AND state = 'expired'", (row["lease_id"],)
        )


def with_status(txn: Transaction, status: Status) -> list[sqlite3.Row]:
    return txn.execute("SELECT * FROM groups WHERE status = ? ORDER BY seq", (status,)).fetchall()


def accept(
    txn: Transaction, submissions: Sequence[Submission], is_direct: bool, max_pending: int, max_staleness: int
) -> list[Accepted]:
    """All or nothing. A direct group goes to the caller who waits for it, and is never leased.

    An evaluation group is always direct, whether or not anyone waits.
    """
    stored = find_all(txn, (spec.group_id for spec, _ in submissions))
    digests = {group_id: row["digest"] for group_id, row in stored.items()}
    new: list[Submission] = []
    for submission in submissions:
        group_id = submission.spec.group_id
        if group_id not in digests:
            digests[group_id] = submission.digest
            new.append(submission)
        elif digests[group_id] != submission.digest:
            raise Refusal("conflict", f"group {group_id!r} was accepted with another body", "group_id")
    pending = pending_count(txn)
    if new and pending + len(new) > max_pending:
        raise Refusal(
            "too_many_groups",
            f"{pending} groups are pending, of server.max_pending_groups = {max_pending}; acknowledge some",
        )
    if new:
        _insert(txn, new, is_direct)
    if is_direct and stored:
        for row in stored.values():
            _make_direct(txn, row, max_staleness)
        stored = find_all(txn, stored)
    return [
        Accepted(spec.group_id, stored[spec.group_id]["status"] if spec.group_id in stored else "queued")
        for spec, _ in submissions
    ]


def finish(txn: Transaction, group_id: str, result: Result, max_staleness: int) -> Status:
    new_images = result.images and images.not_yet_held(txn, require(txn, group_id)["seq"], result.images)
    size_bytes = len(result.metrics) + len(result.completions) + images.size_bytes(new_images)
    if result.completions != _NO_COMPLETIONS:
        Room(txn).take_for_result(size_bytes, require(txn, group_id)["n"])
    txn.execute(
        "UPDATE OR ROLLBACK groups SET tokens = ?, oldest_version = ?, newest_version = ?, ready_at = ?,"
        " scoring_started_at = ?, saved_bytes = ?, size_bytes = size_bytes + ? WHERE group_id = ?",
        (
            result.tokens,
            *result.versions,
            txn.now,
            result.scoring_started_at,
            result.saved_bytes,
            size_bytes,
            group_id,
        ),
    )
    row = require(txn, group_id)
    blobs.insert(txn, "results", "completions", [(row["seq"], result.metrics, result.completions)])
    images.add(txn, row["seq"], new_images)
    for effect in result.effects:
        effect(txn)
    if result.status == "ready" and row["is_direct"]:
        _hand_to_caller(txn, row, max_staleness)
    else:
        move(txn, row, result.status, result.reason, result.cause)
    return txn.transitions[-1].new


def cancel(txn: Transaction, group_id: str) -> bool:
    """Return False for a running group, which has to be stopped first."""
    row = require(txn, group_id)
    if row["status"] in ("queued", "ready", "leased"):
        move(txn, row, "cancelled", "cancelled by request")
    return bool(row["status"] != "running")


def staleness_reason(txn: Transaction, row: sqlite3.Row, max_staleness: int) -> str | None:
    version, oldest = txn.get("policy_version"), row["oldest_version"]
    if oldest is None or row["is_eval"] or version - oldest <= max_staleness:
        return None
    return too_old_reason(oldest, version)


def too_old_reason(oldest_version: int, version: int) -> str:
    return f"its oldest token is from version {oldest_version}, and the policy is at {version}"


def rollback_reason(newest_version: int) -> str:
    return f"it has tokens from version {newest_version}, since rolled back"


def set_policy(txn: Transaction, version: int, details: bytes) -> None:
    if version < txn.get("policy_version"):
        for row in with_status(txn, "ready") + with_status(txn, "leased"):
            if (row["newest_version"] or 0) > version:
                move(txn, row, "stale", rollback_reason(row["newest_version"]), "rollback")
    txn.put("policy_version", version)
    txn.put("policy", details)


def abandon_waiting(txn: Transaction, reason: str, keep_queued: bool) -> None:
    """Make each training group stale that waits for a slot or for the trainer.

    `keep_queued` spares those in the queue, except the feed's.
    """
    queued = [row for row in with_status(txn, "queued") if not keep_queued or ticket_of(txn, row["group_id"])]
    for row in queued + with_status(txn, "ready") + with_status(txn, "leased"):
        if not row["is_eval"]:
            move(txn, row, "stale", reason, "rollback")


def pending(txn: Transaction) -> list[Transition]:
    """The groups that are not final, as if each had just come to its status."""
    statuses: tuple[Status, ...] = ("queued", "running", "ready", "leased")
    rows = (row for status in statuses for row in with_status(txn, status))
    return [
        Transition(row["group_id"], None, row["status"], row["tokens"], is_eval=bool(row["is_eval"]))
        for row in rows
    ]


def prune(txn: Transaction, keep_bytes: int) -> bool:
    """Delete some of the groups that settled first. Return whether to call again at once."""
    excess_bytes = txn.get("settled_bytes") - keep_bytes
    if excess_bytes <= 0:
        return False
    rows = txn.execute(
        "SELECT seq, size_bytes FROM groups WHERE settled_at < ? ORDER BY settled_at LIMIT ?",
        (txn.now - _PRUNE_AFTER_S, _PRUNE_AT_ONCE),
    ).fetchall()
    for seq, size_bytes in rows:
        txn.execute("DELETE FROM groups WHERE seq = ?", (seq,))
        txn.add("settled_bytes", -size_bytes)
        excess_bytes -= size_bytes
        if excess_bytes <= 0:
            return False
    return len(rows) == _PRUNE_AT_ONCE


def _insert(txn: Transaction, new: Sequence[Submission], is_direct: bool) -> None:
    """Raises `Refusal`, before any change, if there is no room."""
    (seq,) = txn.execute("SELECT coalesce(max(seq), 0) FROM groups").fetchone()
    rows, specs, with_images = [], [], []
    for spec, digest in new:
        seq, size_bytes, is_eval = seq + 1, _ROW_BYTES, spec.is_eval
        if spec.images:
            with_images.append((seq, spec.images))
            size_bytes += images.size_bytes(spec.images)
            spec = msgspec.structs.replace(spec, images={})
        specs.append((seq, blob := to_msgpack(spec)))
        # As ints, because sqlite3 looks for an adapter for each bool.
        flags = int(is_direct or is_eval), int(bool(spec.given)), int(is_eval)
        rows.append(
            (seq, spec.group_id, spec.task_id, digest, spec.n, *flags, txn.now, size_bytes + len(blob))
        )
    Room(txn).take_for_requests(sum(row[-1] for row in rows))
    txn.execute_many(
        "INSERT OR ROLLBACK INTO groups (seq, group_id, task_id, digest, n, status, is_direct, is_score_only,"
        " is_eval, accepted_at, size_bytes) VALUES (?, ?, ?, ?, ?, 'queued', ?, ?, ?, ?, ?)",
        rows,
    )
    blobs.insert(txn, "specs", "spec", specs)
    for seq, files in with_images:
        images.add(txn, seq, files)
    txn.transitions += [Transition(spec.group_id, None, "queued", 0, is_eval=spec.is_eval) for spec, _ in new]
    txn.add("pending_groups", len(new))


def _make_direct(txn: Transaction, row: sqlite3.Row, max_staleness: int) -> None:
    if row["status"] == "ready":
        _hand_to_caller(txn, row, max_staleness)
        take_from_lease(txn, row)
    elif row["status"] in ("queued", "running"):
        txn.execute("UPDATE groups SET is_direct = 1 WHERE seq = ?", (row["seq"],))


def _hand_to_caller(txn: Transaction, row: sqlite3.Row, max_staleness: int) -> None:
    reason = staleness_reason(txn, row, max_staleness)
    move(txn, row, "stale" if reason else "delivered", reason)
