"""Starts queued groups as the executor has room, and stores each one's result."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from rollout_worker.background import BackgroundTasks
from rollout_worker.errors import Refusal
from rollout_worker.executors.protocol import Executor, GroupRun, makes_suspect
from rollout_worker.failures import describe
from rollout_worker.logs import Redactor
from rollout_worker.scoring.group_metrics import GroupMetrics
from rollout_worker.service.eval_share import EvalShare
from rollout_worker.service.external.executor import ExternalExecutor
from rollout_worker.service.results import ResultBuilder, log_group
from rollout_worker.service.status_tracker import StatusTracker
from rollout_worker.store import lifecycle, queue
from rollout_worker.store.database import STORE_RETRY_S, Cause, Database, Transaction
from rollout_worker.store.lifecycle import Result

logger = logging.getLogger(__name__)

# Starting thousands of rollouts in one go would hold the event loop, and so the API, up for seconds.
_SLOTS_AT_ONCE = 32
_SCORE_ONLY_AT_ONCE = 64
_LOOK_INTERVAL_S = 0.1
_EMPTYING_POLL_S, _EMPTYING_TIMEOUT_S = 0.01, 30


def _claim_score_only(txn: Transaction, most: int) -> tuple[list[queue.Claimed], bool]:
    """Also return whether any is left in the queue."""
    return queue.claim(txn, most, "score_only"), queue.oldest(txn, "score_only") is not None


class Scheduler:
    """Takes groups from `queued` to the end of their run, oldest first. `EvalShare` puts evaluations ahead.

    A group is in `runs` from its start until its result is on disk. No rollout starts while the worker is
    paused or no server can serve; a group that is only to be scored needs no server, and waits for none.
    """

    def __init__(
        self,
        store: Database,
        executor: Executor,
        statuses: StatusTracker,
        results: ResultBuilder,
        redact: Redactor,
        max_attempts: int,
        max_staleness: int,
        max_inflight: int,
    ) -> None:
        self.max_inflight = max_inflight
        self.runs: dict[str, GroupRun] = {}
        self.on_run_ended: Callable[[GroupRun], None] = lambda _: None
        self._unsaved: dict[str, str] = {}  # finished groups that the store turned down, and why
        self.may_save = asyncio.Event()
        self.may_save.set()
        self.is_paused = self.is_draining = self.is_stopped = False
        self._store, self._executor, self._statuses, self._results = store, executor, statuses, results
        self._redact, self._max_attempts, self._max_staleness = redact, max_attempts, max_staleness
        self._may_start = asyncio.Event()
        self._starting = asyncio.Lock()
        self._external = executor if isinstance(executor, ExternalExecutor) else None
        self._tasks = BackgroundTasks()
        self._resumable_tasks = BackgroundTasks()  # external agents' groups, which need no grace at a stop
        self._score_only: set[str] = set()  # those of `runs`
        self._may_have_score_only = True
        self._eval_debt = 0
        executor.on_room = statuses.on_queued = self.wake

    @property
    def unsaved(self) -> dict[str, str]:
        """Why each waiting result cannot be stored. A run that was stopped needs no room, only a store."""
        return {
            group_id: reason
            for group_id, reason in self._unsaved.items()
            if self._store.failure or not self.runs[group_id].fate
        }

    def wake(self) -> None:
        """Have it look again whether a group can start."""
        self._may_start.set()

    def expect_score_only(self) -> None:
        """A group that is only to be scored has been queued."""
        self._may_have_score_only = True
        self.wake()

    async def recover(self) -> None:
        if count := await self._store.run(queue.recover):
            logger.warning("the last run did not stop in order: %d groups run again", count)

    async def resume(self, version: int) -> int:
        """Go on with external agents' stored sessions, and return the tokens that they hold."""
        if not self._external:
            return 0
        for spec, stored in await self._store.run(queue.resume):
            self._follow(*self._external.start(spec, False, stored))
        tokens = sum(run.usage.tokens for run in self.runs.values())
        await asyncio.sleep(0)  # each rollout admits its key in its first step
        # The last worker may have stored a new policy, and died before it stopped these.
        self.stop_stale_runs(version, is_rollback=True)
        self._external.restored()
        return tokens

    async def run(self) -> None:
        while not self.is_draining:
            self._may_start.clear()
            try:
                async with self._starting:
                    is_held_back = self._unsaved or self._results.is_behind
                    has_started = not is_held_back and await self._start_some()
            except Refusal:
                self._may_have_score_only = True
                await asyncio.sleep(STORE_RETRY_S)
                continue
            if not has_started:
                with contextlib.suppress(TimeoutError):  # nothing signals that a server is back
                    async with asyncio.timeout(_LOOK_INTERVAL_S):
                        await self._may_start.wait()

    async def _start_some(self) -> bool:
        if not self._statuses.count("queued"):
            return False
        claimed: list[queue.Claimed] = []
        if self._may_have_score_only and (room := _SCORE_ONLY_AT_ONCE - len(self._score_only)):
            self._may_have_score_only = False
            claimed, has_more = await self._store.run(_claim_score_only, room)
            self._may_have_score_only |= has_more
        slots = min(self._executor.free_slots, _SLOTS_AT_ONCE)
        if not claimed and slots > 0 and not self.is_paused and not self._executor.load().outage:
            claimed = await self._claim(slots)
        for spec, crashes in [] if self.is_stopped else claimed:
            self._follow(*self._executor.start(spec, makes_suspect(crashes, self._max_attempts)))
        return bool(claimed)

    async def _claim(self, slots: int) -> list[queue.Claimed]:
        if not self._statuses.eval_groups["queued"]:
            self._eval_debt = 0
            return await self._store.run(queue.claim, slots)
        running = sum(run.spec.n for run in self.runs.values() if run.spec.is_eval and not run.spec.given)
        share = EvalShare(self.max_inflight // 2, running, self._eval_debt)
        claimed, self._eval_debt = await self._store.run(share.claim, slots)
        return claimed

    def _follow(self, run: GroupRun, completing: Coroutine[Any, Any, None]) -> None:
        self.runs[run.spec.group_id] = run
        if run.spec.given:
            self._score_only.add(run.spec.group_id)
        tasks = self._resumable_tasks if self._external and self._external.takes(run.spec) else self._tasks
        task = tasks.start(self._run_to_end(run, completing), "storing a group")
        task.add_done_callback(lambda _: completing.close())  # a stop can cancel it before it has begun

    async def drain(self, grace_s: float) -> None:
        """Start no more groups, give the running ones `grace_s`, and queue the rest for the next start."""
        self.is_draining = True
        if self._tasks and grace_s:
            logger.info("stopping: %d running groups have %g s to finish", len(self._tasks), grace_s)
            await self._tasks.wait(grace_s)
        self.is_stopped = True
        if self._external:
            self._external.stop()
        self._tasks.cancel()
        self._resumable_tasks.cancel()
        for run in self.runs.values():
            run.stop("cancelled", "the worker is stopping")
        await self._tasks.join()
        await self._resumable_tasks.join()
        with contextlib.suppress(Refusal):
            await self._store.run(queue.put_back)

    @contextlib.asynccontextmanager
    async def emptied(self, reason: str) -> AsyncIterator[None]:
        """Roll back the running training groups and store them. No group starts until the block ends."""
        async with self._starting:
            deadline = time.monotonic() + _EMPTYING_TIMEOUT_S
            while runs := [run for run in self.runs.values() if not run.spec.is_eval]:
                if time.monotonic() > deadline:
                    why = self._store.problem or f"{len(runs)} running groups have not stopped yet"
                    raise Refusal("unavailable", f"{why}; try again")
                for run in runs:
                    run.stop("stale", reason, is_rolled_back=True)
                await asyncio.sleep(_EMPTYING_POLL_S)
            if self.is_draining:
                raise Refusal("unavailable", "the worker is stopping")
            yield

    def abandon_runs(self, reason: str) -> int:
        """Stop the running groups, for a cause that is not theirs, and return their number."""
        for run in self.runs.values():
            run.stop("failed" if run.spec.is_eval else "stale", reason, is_rolled_back=True)
        return len(self.runs)

    def stop_stale_runs(self, version: int, is_rollback: bool) -> None:
        for run in self.runs.values():
            versions = None if run.spec.is_eval else run.usage.versions()
            if versions and is_rollback and max(versions) > version:
                run.stop("stale", lifecycle.rollback_reason(max(versions)), is_rolled_back=True)
            elif versions and version - min(versions) > self._max_staleness:
                run.stop("stale", lifecycle.too_old_reason(min(versions), version))

    async def _run_to_end(self, run: GroupRun, completing: Coroutine[Any, Any, None]) -> None:
        try:
            await completing
            self.on_run_ended(run)
            await self._save(run, *await self._results.build(run, self._statuses.groups["ready"]))
        except Exception as error:
            logger.exception("group %r failed unexpectedly", run.spec.group_id)
            reason = self._redact(f"internal error: {describe(error)}")
            await self._save(run, Result.empty("failed", reason, run.usage.tokens), {})
        finally:
            del self.runs[run.spec.group_id]
            self._score_only.discard(run.spec.group_id)
            self._unsaved.pop(run.spec.group_id, None)
            self.wake()
        run.spec.images.clear()  # not if this task is cancelled: the store may still be reading them

    async def _save(self, run: GroupRun, result: Result, group_metrics: GroupMetrics) -> None:
        """While the disk is full the result waits here. No group starts meanwhile, or they would pile up."""
        while True:
            while not self.may_save.is_set():
                await self.may_save.wait()
            if run.fate and run.spec.group_id in self._unsaved:  # nobody will train on it
                result = Result.empty(run.fate.status, run.fate.reason, result.tokens)
            if run.fate and result.status in ("ready", run.fate.status):
                cause: Cause | None = "rollback" if run.fate.is_rolled_back else None
                result = result._replace(status=run.fate.status, reason=run.fate.reason, cause=cause)
            try:
                status = await self._store.run(
                    lifecycle.finish, run.spec.group_id, result, self._max_staleness
                )
            except Refusal as refusal:
                self._unsaved[run.spec.group_id] = str(refusal)
                await asyncio.sleep(STORE_RETRY_S)
            else:
                return log_group(run, status, result.reason, group_metrics)
