"""Runs operations on SQLite's own thread. Those that wait together share one commit and one fsync."""

import asyncio
import contextlib
import fcntl
import logging
import queue
import sqlite3
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar

from rollout_schemas.records import Status
from rollout_worker.errors import Refusal, SetupError
from rollout_worker.store.disk import PAGE_BYTES, Disk
from rollout_worker.store.migrations import migrate, readable_version

logger = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")

FILE_NAME = "store.sqlite3"
# How long to wait before offering a write again that the store turned down.
STORE_RETRY_S = 0.5
_MAX_BATCH = 64
_PRAGMAS = (
    f"page_size = {PAGE_BYTES}",
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    "secure_delete = OFF",
    "temp_store = MEMORY",
)


# Why a group ended, where code has to tell that from the other ways to the same status.
Cause: TypeAlias = Literal["rollback", "config", "outage"]


class Transition(NamedTuple):
    """A group changed status. `waited_s` is set where that ends its wait for a slot or for the trainer."""

    group_id: str
    old: Status | None
    new: Status
    tokens: int
    waited_s: float | None = None
    cause: Cause | None = None
    lease_id: str | None = None
    is_eval: bool = False


class Transaction:
    """What an operation works with. It may raise `Refusal` to turn its request down."""

    def __init__(self, connection: sqlite3.Connection, observers: list["Observer"], disk: Disk) -> None:
        self.execute, self.execute_many = connection.execute, connection.executemany
        self.open_blob = connection.blobopen
        self.disk = disk
        self.logged_bytes = 0  # of the groups that it writes, which are on disk twice until a checkpoint
        self.observers = observers
        self.step: int | None = None  # set while an ack that names a step moves its groups
        self.after_commit: list[Callable[[], object]] = []  # called on the event loop
        self.now = time.time()
        self.transitions: list[Transition] = []
        self.has_shrunk = False

    def get(self, key: str) -> Any:
        row = self.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
        return row and row[0]

    def put(self, key: str, value: Any) -> None:
        self.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (key, value))

    def delete(self, key: str) -> None:
        self.execute("DELETE FROM state WHERE key = ?", (key,))

    def add(self, key: str, amount: int) -> None:
        self.execute("UPDATE state SET value = value + ? WHERE key = ?", (amount, key))

    def remember(self, kind: str, value: bytes, keep: int) -> None:
        """Add to a rolling window, which holds the last `keep` values of its kind."""
        (last,) = self.execute("SELECT coalesce(max(seq), 0) FROM recent WHERE kind = ?", (kind,)).fetchone()
        self.execute("INSERT INTO recent VALUES (?, ?, ?)", (kind, last + 1, value))
        self.execute("DELETE FROM recent WHERE kind = ? AND seq <= ?", (kind, last + 1 - keep))

    def recall(self, kind: str) -> list[bytes]:
        return [
            value
            for (value,) in self.execute("SELECT value FROM recent WHERE kind = ? ORDER BY seq", (kind,))
        ]

    def used_bytes(self) -> int:
        (pages,) = self.execute("PRAGMA page_count").fetchone()
        (free_pages,) = self.execute("PRAGMA freelist_count").fetchone()
        return int(pages - free_pages) * PAGE_BYTES

    def fit_to_disk(self) -> int:
        """Size the write-ahead log and the reserve for the disk as it is now. Return the log's pages."""
        log_pages = self.disk.log_pages()
        self.execute(f"PRAGMA wal_autocheckpoint = {log_pages}").close()
        self.execute(f"PRAGMA journal_size_limit = {2 * log_pages * PAGE_BYTES}").close()
        self.disk.keep_reserve(self.used_bytes())
        return log_pages

    def shrink(self, log_pages: int) -> None:
        """Give back some of the room that a backlog once took. A log's worth is kept for new groups."""
        if self.disk.free_bytes() < log_pages * PAGE_BYTES:  # pages are moved through the log
            return
        (free_pages,) = self.execute("PRAGMA freelist_count").fetchone()
        for _ in range(min(free_pages - log_pages, log_pages // 2)):
            # A page a call, because some Pythons take only one step of a statement that has no columns.
            self.execute("PRAGMA incremental_vacuum(1)").close()
            self.has_shrunk = True


# Called inside the transaction that moves a group.
Observer = Callable[[Transaction, Transition], None]
# Saves what a group changed, inside the transaction that stores the group.
Effect = Callable[[Transaction], None]


class _Job(NamedTuple):
    operation: Callable[[Transaction], Any]
    future: asyncio.Future[Any]


class Database:
    """The open store.

    `on_commit` hears of each transition once, on the event loop, even if the caller has gone.
    """

    def __init__(self, connection: sqlite3.Connection, disk: Disk) -> None:
        self.on_commit: Callable[[list[Transition]], None] = lambda _: None
        self.observers: list[Observer] = []
        self.disk = disk
        self.failure: str | None = None  # why the last write failed
        self.shortage: str | None = None  # why no group can start, though the store can be written
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._is_closed = False
        self._has_ended = asyncio.Event()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, folder: Path, max_pending_bytes: int = sys.maxsize) -> AsyncIterator["Database"]:
        with contextlib.ExitStack() as stack:
            database = cls(*_connect(folder, max_pending_bytes, stack))
            threading.Thread(target=database._work, name="store", daemon=True).start()
            try:
                yield database
            finally:
                database._is_closed = True
                database._jobs.put(None)
                # Not a join through the loop's executor, whose threads users' code may all have hung.
                await database._has_ended.wait()

    @property
    def problem(self) -> str | None:
        return self.failure or self.shortage

    async def run(
        self, operation: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return once the operation is on disk. Operations take effect in the order of their calls."""
        if self._is_closed:
            raise Refusal("unavailable", "the worker is stopping")
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put(_Job(lambda transaction: operation(transaction, *args, **kwargs), future))
        return await future

    def _work(self) -> None:
        while True:
            waiting = [self._jobs.get()]
            while len(waiting) < _MAX_BATCH and not self._jobs.empty():
                waiting.append(self._jobs.get())
            self._commit([job for job in waiting if job])
            if waiting[-1] is None:
                self._loop.call_soon_threadsafe(self._has_ended.set)
                return
            del waiting  # so that an idle store holds no group's blobs

    def _commit(self, jobs: list[_Job], tries: int = 1) -> None:
        connection = self._connection
        transaction, changes = (
            Transaction(connection, self.observers, self.disk),
            connection.total_changes,
        )
        try:
            connection.execute("BEGIN")
            outcomes = [self._attempt(job, transaction) for job in jobs]
            connection.execute("COMMIT")
        except Exception as error:
            with contextlib.suppress(sqlite3.Error):
                connection.rollback()
            if len(jobs) > 1:  # find out whose fault it was, and spare the others
                for job in jobs:
                    self._commit([job])
                return
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL and tries < 3:
                if tries == 2:  # a checkpoint alone, which lets the log start over, was not enough
                    self.disk.give_up_reserve()
                self._checkpoint()
                self._commit(jobs, tries + 1)
                return
            outcomes, transaction = [self._explain(error)] * len(jobs), Transaction(connection, [], self.disk)
        else:
            if self.failure and connection.total_changes > changes:
                logger.info("the store can be written again")
                self.failure = None
            if transaction.has_shrunk:
                self._checkpoint()  # only this makes the file shorter
        self._loop.call_soon_threadsafe(self._report, jobs, outcomes, transaction)

    def _checkpoint(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)").close()

    def _attempt(self, job: _Job, transaction: Transaction) -> Any:
        changes = self._connection.total_changes
        try:
            return job.operation(transaction)
        except Refusal as refusal:
            if self._connection.total_changes > changes:
                raise
            return refusal

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, sqlite3.OperationalError):
            problem = f"the store cannot be written ({error}); is the disk of server.data_dir full?"
        elif type(error) is sqlite3.DatabaseError:
            problem = f"the store is damaged ({error}); restore it, or choose another server.data_dir"
        else:
            return error
        if self.failure is None:
            logger.error("%s", problem)
        self.failure = problem
        return Refusal("store_unavailable", problem)

    def _report(self, jobs: list[_Job], outcomes: list[Any], transaction: Transaction) -> None:
        self.on_commit(transaction.transitions)
        for callback in transaction.after_commit:
            try:
                callback()
            except Exception:  # the callers below must still get their answers
                logger.exception("a step after a commit failed unexpectedly")
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.future.done():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)


def _connect(
    folder: Path, max_pending_bytes: int, stack: contextlib.ExitStack
) -> tuple[sqlite3.Connection, Disk]:
    path = folder / FILE_NAME
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The kernel lets go of this lock when the process ends, so a killed worker leaves none behind.
        fcntl.flock(stack.enter_context((folder / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        disk = Disk(path, max_pending_bytes)
        disk.make_room_to_open()
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        stack.callback(connection.close)
        connection.row_factory = sqlite3.Row
        version = readable_version(connection, path)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        migrate(connection, version)
        Transaction(connection, [], disk).fit_to_disk()
    except BlockingIOError:
        raise SetupError(
            f"another worker is using {folder}; stop it, or choose another server.data_dir"
        ) from None
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"server.data_dir: {path} cannot be opened: {error}") from None
    return connection, disk
