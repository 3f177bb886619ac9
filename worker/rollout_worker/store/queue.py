"""The queue: groups are claimed to be run, and come back if their run is broken off."""

import sqlite3
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from rollout_schemas import from_msgpack, to_msgpack
from rollout_schemas.spec import GroupSpec
from rollout_worker.images import hashes_in
from rollout_worker.store import blobs, images, sessions
from rollout_worker.store.database import Transaction
from rollout_worker.store.lifecycle import move, with_status
from rollout_worker.store.room import Room

# The queue's three lines. Groups that are only to be scored are in one, whatever their purpose.
Line: TypeAlias = Literal["train", "eval", "score_only"]
_IN_LINE: dict[Line, str] = {
    "train": "is_score_only = 0 AND is_eval = 0",
    "eval": "is_score_only = 0 AND is_eval = 1",
    "score_only": "is_score_only = 1 AND is_eval IN (0, 1)",
}


class Claimed(NamedTuple):
    """`crashes` is how often the worker has died while this group was running."""

    spec: GroupSpec
    crashes: int


def claim(txn: Transaction, slots: int, line: Line = "train") -> list[Claimed]:
    """Start the oldest queued groups of one line, until they would fill `slots` or there is no more room.

    A rollout takes a slot, and so does a whole group that is only to be scored.
    """
    claimed: list[Claimed] = []
    room = Room(txn)
    while slots > 0 and (row := oldest(txn, line)) and room.take_for_run(row):
        if spec := _spec_or_fail(txn, row):
            txn.execute("UPDATE groups SET attempts = attempts + 1 WHERE seq = ?", (row["seq"],))
            move(txn, row, "running")
            claimed.append(Claimed(spec, row["attempts"]))
            slots -= 1 if line == "score_only" else row["n"]
    return claimed


def resume(txn: Transaction) -> list[tuple[GroupSpec, list[sessions.StoredSession]]]:
    """Start each queued group that has sessions, room or not, because their agents are at work."""
    resumed = []
    rows = txn.execute(
        "SELECT groups.*, min(claimed_at) AS claimed_at FROM groups JOIN sessions USING (seq)"
        " WHERE status = 'queued' GROUP BY seq ORDER BY seq"
    )
    for row in rows.fetchall():
        if spec := _spec_or_fail(txn, row):
            move(txn, row, "running")
            txn.execute(
                "UPDATE groups SET attempts = attempts + 1, started_at = ? WHERE seq = ?",
                (row["claimed_at"], row["seq"]),
            )
            resumed.append((spec, sessions.of_group(txn, row)))
    return resumed


def oldest(txn: Transaction, line: Line) -> sqlite3.Row | None:
    row: sqlite3.Row | None = txn.execute(
        f"SELECT * FROM groups WHERE status = 'queued' AND {_IN_LINE[line]} ORDER BY seq LIMIT 1"
    ).fetchone()
    return row


def pending_specs(txn: Transaction) -> Iterator[sqlite3.Row]:
    """The id, status, kind and encoded spec of each group that is not final, one at a time."""
    return txn.execute(
        "SELECT group_id, status, is_score_only, spec FROM groups JOIN specs USING (seq)"
        " WHERE status IN ('queued', 'running', 'ready', 'leased')"
    )


def recover(txn: Transaction) -> int:
    """Queue again what a dead worker was running, and return how many groups that is."""
    rows = with_status(txn, "running")
    for row in rows:
        move(txn, row, "queued")
    return len(rows)


def put_back(txn: Transaction) -> None:
    """Queue again what an orderly stop broke off. That is no crash, so it costs no attempt."""
    for row in with_status(txn, "running"):
        txn.execute("UPDATE groups SET attempts = attempts - 1 WHERE seq = ?", (row["seq"],))
        move(txn, row, "queued")


def _spec_or_fail(txn: Transaction, row: sqlite3.Row) -> GroupSpec | None:
    """A damaged request gives way to an empty one, so that the failed group can be read like any other."""
    try:
        spec = from_msgpack(blobs.read_spec(txn, row["seq"]), GroupSpec)
    except (msgspec.MsgspecError, TypeError, ValueError) as error:
        empty = GroupSpec(
            group_id=row["group_id"], task_id=row["task_id"], prompt=[], n=row["n"], sampling={}, max_turns=0,
            data={}, tools=[], rewards=[], environment=None, eval_only=False,
            purpose="eval" if row["is_eval"] else "train",
        )  # fmt: skip
        txn.execute("INSERT OR REPLACE INTO specs VALUES (?, ?)", (row["seq"], to_msgpack(empty)))
        move(txn, row, "failed", f"its stored request is damaged ({error}); send it again under a new id")
        return None
    if hashes_in(spec.prompt):
        spec.images.update(images.of_group(txn, spec.group_id))
    return spec
