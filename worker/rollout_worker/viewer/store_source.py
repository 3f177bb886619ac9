"""The groups in a data folder, which a worker may be writing to.

Each read is a short statement of its own, because a long one would keep the worker's log from being reused.
"""

import sqlite3
import time
from array import array
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from rollout_schemas import RolloutGroup, from_msgpack
from rollout_schemas.records import Message
from rollout_worker.errors import Refusal
from rollout_worker.store.database import FILE_NAME
from rollout_worker.store.groups import StoredGroup
from rollout_worker.store.migrations import readable_version
from rollout_worker.store.reading import read_only_uri
from rollout_worker.viewer.group_list import GroupList
from rollout_worker.viewer.summaries import CompletionOutline, Figures, GroupOutline, raw_reward_of
from rollout_worker.viewer.trends import reward_trend, token_rate_trend

_RECENT_GROUPS = 2000
_WHOLE_GROUP = (
    "SELECT status, reason, spec, metrics, completions, accepted_at"
    " FROM groups JOIN specs USING (seq) LEFT JOIN results USING (seq)"
)


class _SpecOutline(msgspec.Struct):
    group_id: str
    task_id: str | None
    prompt: list[Message]
    data: dict[str, Any]


class StoreSource:
    def __init__(self, folder: Path) -> None:
        path = folder / FILE_NAME
        self._address = read_only_uri(path)
        self._store = sqlite3.connect(self._address, isolation_level=None, uri=True)
        readable_version(self._store, path)
        self._seen_version: int | None = None
        self._unlisted: list[int] = []

    @cached_property
    def listed(self) -> GroupList:
        listed = GroupList()
        listed.connection.execute("ATTACH ? AS store", (self._address,))
        return listed

    def catch_up(self, deadline: float) -> dict[str, Any]:
        """List groups until the deadline, the newest first, and say how far that has come."""
        (version,) = self._store.execute("PRAGMA data_version").fetchone()
        if version != self._seen_version:
            started_at = time.monotonic()
            self._compare()
            self._seen_version = version
            deadline += time.monotonic() - started_at  # or a large, busy store would leave no time to list
        with self.listed.connection:
            self.listed.connection.execute("BEGIN")
            while self._unlisted:
                self._list(self._unlisted.pop())
                if time.monotonic() > deadline:
                    break
        (count,) = self.listed.connection.execute("SELECT count(*) FROM listed").fetchone()
        return {"read": count, "total": count + len(self._unlisted), "is_done": not self._unlisted}

    def group(self, key: str) -> RolloutGroup:
        """`key` is the group's id."""
        for row in self._store.execute(f"{_WHOLE_GROUP} WHERE group_id = ?", (key,)).fetchall():
            return StoredGroup(*row[:5]).decoded()
        raise Refusal("not_found", f"there is no group {key[:256]!r}; a settled one may have been pruned")

    def recent(self) -> dict[str, Any]:
        """What the live overview needs beside `/v1/stats`. It does not wait for the list."""
        rows = self._store.execute(
            "SELECT ready_at, tokens, metrics FROM results JOIN groups USING (seq) ORDER BY seq DESC LIMIT ?",
            (_RECENT_GROUPS,),
        ).fetchall()
        rows.sort()
        rewards = [raw_reward_of(from_msgpack(figures, Figures)) for _, _, figures in rows]
        behind = self._store.execute(
            "SELECT (SELECT value FROM state WHERE key = 'policy_version') - oldest_version, count(*)"
            " FROM groups WHERE status IN ('ready', 'leased') AND oldest_version NOTNULL GROUP BY 1"
        )
        return {
            "rewards": reward_trend([reward for reward in rewards if reward is not None]),
            "token_rates": token_rate_trend([row[0] for row in rows], [row[1] for row in rows], time.time()),
            "versions_behind": behind.fetchall(),
        }

    def finished(self, offset: int) -> Iterator[RolloutGroup]:
        """Those that have finished by now, in the order of acceptance."""
        query = "SELECT seq FROM groups WHERE ready_at NOTNULL ORDER BY seq LIMIT -1 OFFSET ?"
        for seq in array("q", (seq for (seq,) in self._store.execute(query, (offset,)))):
            for row in self._store.execute(f"{_WHOLE_GROUP} WHERE seq = ?", (seq,)).fetchall():
                yield StoredGroup(*row[:5]).decoded()

    def count_finished(self) -> int:
        count: int = self._store.execute("SELECT count(ready_at) FROM groups").fetchone()[0]
        return count

    def last_finished(self) -> float | None:
        at: float | None = self._store.execute("SELECT max(ready_at) FROM groups").fetchone()[0]
        return at

    def _compare(self) -> None:
        """A pruned group's `seq` can be given again, so a group is known by its time of acceptance too."""
        execute = self.listed.connection.execute
        execute(
            "DELETE FROM listed WHERE NOT EXISTS (SELECT 1 FROM store.groups AS stored"
            " WHERE seq = position AND stored.accepted_at = listed.accepted_at"
            " AND (stored.status = listed.status OR listed.status NOT IN ('queued', 'running')))"
        )
        execute(
            "UPDATE listed SET (status, reason) ="
            " (SELECT status, reason FROM store.groups WHERE seq = position)"
            " WHERE status IN ('ready', 'leased') AND position IN (SELECT seq FROM store.groups)"
        )
        rows = execute(
            "SELECT seq FROM store.groups WHERE seq NOT IN (SELECT position FROM listed) ORDER BY seq"
        )
        self._unlisted = [seq for (seq,) in rows]

    def _list(self, seq: int) -> None:
        rows = self._store.execute(f"{_WHOLE_GROUP} WHERE seq = ?", (seq,)).fetchall()
        for status, reason, spec, figures, completions, accepted_at in rows:
            group = GroupOutline(
                **msgspec.structs.asdict(from_msgpack(spec, _SpecOutline)),
                status=status,
                reason=reason,
                completions=from_msgpack(completions, list[CompletionOutline]) if completions else [],
                metrics=from_msgpack(figures, Figures) if figures else {},
            )
            self.listed.add(seq, group, accepted_at)
