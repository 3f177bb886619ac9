"""The groups' summaries, in a temporary database of the viewer's own, to filter, sort and search."""

import sqlite3
from typing import Annotated, Any, Literal

import msgspec

from rollout_schemas.records import Status, StopReason
from rollout_worker.viewer.summaries import GroupOutline, Summary, folded, searchable_text, summary_of

PAGE_ROWS = 50
Position = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_SORT_COLUMNS = {
    "order": "position",
    "task": "task_id",
    "status": "status",
    "reward": "reward",
    "spread": "spread",
    "stop": "worst_stop",
    "version": "oldest_version",
    "disagreement": "disagreement",
    "tokens": "tokens",
}
_CONDITIONS = {
    "task": "task_id GLOB :task",
    "status": "status = :status",
    "stop": "json_extract(stops, '$.' || :stop)",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "version": ":version BETWEEN oldest_version AND newest_version",
    "min_disagreement": "disagreement >= :min_disagreement",
    "search": "position IN found",
}


class Selection(msgspec.Struct, forbid_unknown_fields=True):
    """A group has a `stop` if any completion has it, and a `version` if that lies among its tokens'."""

    task: str | None = None
    status: Status | None = None
    stop: StopReason | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    version: Position | None = None
    min_disagreement: float | None = None
    search: str | None = None
    sort: Literal[
        "order", "task", "status", "reward", "spread", "stop", "version", "disagreement", "tokens"
    ] = "order"
    descending: bool = True
    offset: Position = 0


class GroupList:
    """`position` is a group's place in its source. SQLite deletes the file, and caches 2 MB of it."""

    def __init__(self) -> None:
        self.connection = sqlite3.connect("", isolation_level=None, uri=True)
        self.connection.row_factory = sqlite3.Row
        self.connection.executescript(f"""
            PRAGMA foreign_keys = ON;
            CREATE TABLE listed (position INTEGER PRIMARY KEY, accepted_at, {", ".join(Summary._fields)});
            CREATE TABLE texts (position INTEGER PRIMARY KEY REFERENCES listed ON DELETE CASCADE, text);
            CREATE TABLE found (position INTEGER PRIMARY KEY);
        """)
        self._searched: str | None = None  # what `found` holds the matches of

    def add(self, position: int, group: GroupOutline, accepted_at: float | None = None) -> None:
        values, text = (position, accepted_at, *summary_of(group)), searchable_text(group)
        self.connection.execute(f"INSERT INTO listed VALUES ({', '.join('?' * len(values))})", values)
        self.connection.execute("INSERT INTO texts VALUES (?, ?)", (position, text))
        if self._searched is not None:
            change = "INSERT OR IGNORE INTO found VALUES (?)", "DELETE FROM found WHERE position = ?"
            self.connection.execute(change[self._searched not in text], (position,))

    def clear(self) -> None:
        self.connection.execute("DELETE FROM listed")

    def page(self, selection: Selection) -> dict[str, Any]:
        values = msgspec.structs.asdict(selection)
        if selection.task is not None:  # only * is a wildcard
            values["task"] = selection.task.replace("[", "[[]").replace("?", "[?]")
        if selection.search is not None:
            self._search(folded(selection.search))
        where = " AND ".join(["1", *(sql for name, sql in _CONDITIONS.items() if values[name] is not None)])
        column, direction = _SORT_COLUMNS[selection.sort], "DESC" if selection.descending else "ASC"
        rows = self.connection.execute(
            f"SELECT * FROM listed WHERE position IN (SELECT position FROM listed WHERE {where}"
            f" ORDER BY {column} {direction} NULLS LAST, position DESC LIMIT {PAGE_ROWS} OFFSET :offset)"
            f" ORDER BY {column} {direction} NULLS LAST, position DESC",
            values,
        )
        return {
            "groups": [
                {**row, "rewards": msgspec.Raw(row["rewards"]), "stops": msgspec.Raw(row["stops"])}
                for row in rows
            ],
            "matches": self._all(f"SELECT count(*) FROM listed WHERE {where}", values)[0][0],
            "page_rows": PAGE_ROWS,
        }

    def totals(self) -> dict[str, Any]:
        ((reward, zero_variance, oldest, newest),) = self._all(
            "SELECT avg(raw_reward), avg(CASE WHEN completions > 1 THEN spread = 0 END),"
            " min(oldest_version), max(newest_version) FROM listed"
        )
        by_status = self._all("SELECT status, count(*), sum(tokens) FROM listed GROUP BY status")
        stops = self._all("SELECT key, sum(value) FROM listed, json_each(stops) GROUP BY key")
        return {
            "reward": reward,
            "zero_variance": zero_variance,
            "versions": [oldest, newest],
            "groups": {status: groups for status, groups, _ in by_status},
            "tokens": {status: tokens for status, _, tokens in by_status},
            "completions": dict(map(tuple, stops)),
        }

    def rewards(self) -> list[float]:
        rows = self.connection.execute(
            "SELECT raw_reward FROM listed WHERE raw_reward NOTNULL ORDER BY position"
        )
        return [reward for (reward,) in rows]

    def _search(self, text: str) -> None:
        """The matches are kept, so that the next page, or another order, reads no text again."""
        if text != self._searched:
            self._searched = None
            self.connection.execute("DELETE FROM found")
            self.connection.execute(
                "INSERT INTO found SELECT position FROM texts WHERE instr(text, ?)", (text,)
            )
            self._searched = text

    def _all(self, query: str, values: dict[str, Any] | None = None) -> list[sqlite3.Row]:
        return self.connection.execute(query, values or {}).fetchall()
