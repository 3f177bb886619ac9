"""The service as the API sees it: groups come in, are run, and are handed to the trainer.

Every change of a group's status is a store operation, and is visible only once it is on disk. So a crash
at any moment leaves each accepted group with exactly one status to go on from.
"""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec

from rollout_metrics.instruments import WorkerMetrics
from rollout_schemas import to_msgpack
from rollout_schemas.replies import Accepted, Checkpoint, Policy
from rollout_schemas.requests import LeaseRequest, PolicyRequest
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.policy import PolicyState
from rollout_worker.background import BackgroundTasks
from rollout_worker.config import Config
from rollout_worker.errors import Refusal
from rollout_worker.executors.protocol import Executor
from rollout_worker.logs import Redactor
from rollout_worker.service.checkpoints import Checkpoints
from rollout_worker.service.extension import Extension
from rollout_worker.service.external.executor import ExternalExecutor
from rollout_worker.service.external.sessions import Sessions
from rollout_worker.service.finish_waiter import FinishWaiter
from rollout_worker.service.group_reader import WHOLE_BYTES, GroupReader
from rollout_worker.service.handover import Handover
from rollout_worker.service.history import History
from rollout_worker.service.intake import Intake
from rollout_worker.service.leases import Leases
from rollout_worker.service.poll_line import Poll, PollLine
from rollout_worker.service.results import ResultBuilder
from rollout_worker.service.scheduler import Scheduler
from rollout_worker.service.status_tracker import StatusTracker
from rollout_worker.service.trainer_waits import Call
from rollout_worker.service.upkeep import keep_up
from rollout_worker.store import groups, images, lifecycle, waiting
from rollout_worker.store.database import Database, Transaction
from rollout_worker.store.groups import StoredGroup, Submission

_CANCEL_POLL_S = 0.25


class Coordinator:
    """The one owner of a worker's state. It puts intake, scheduler, leases and extensions together."""

    def __init__(
        self,
        config: Config,
        store: Database,
        executor: Executor,
        metrics: WorkerMetrics,
        results: ResultBuilder,
        extensions: Sequence[Extension],
    ) -> None:
        self.store = store
        self._executor, self._metrics, self._extensions = executor, metrics, extensions
        self._settings, self._base_model = config.server, config.model.name
        max_staleness = config.delivery.max_staleness
        self._statuses = StatusTracker(metrics)
        self._intake = Intake(config.server, max_staleness)
        self._leases = Leases(store, max_staleness, "trainer")
        self._reader = GroupReader(store)
        self._scheduler = Scheduler(
            store,
            executor,
            self._statuses,
            results,
            Redactor(config.secrets),
            config.server.max_attempts,
            max_staleness,
            config.server.max_inflight,
        )
        self._polls = PollLine(lambda: self._statuses.groups["ready"], self._has_no_more_coming)
        self._statuses.on_news_for_polls = self._polls.look_soon
        self._finishes = FinishWaiter(
            self._statuses, self._scheduler, executor, config.rollout.request_timeout_s
        )
        self.history = History(self._statuses, self._scheduler, has_push=config.push is not None)
        self._checkpoints = Checkpoints(store, self._scheduler, extensions)
        self._extension_tasks = BackgroundTasks()
        self._policy, self._policy_lock = PolicyState(), asyncio.Lock()
        store.on_commit = self._statuses.apply
        metrics.max_inflight.set(config.server.max_inflight)
        metrics.max_pending_groups.set(config.server.max_pending_groups)
        metrics.held_tokens.set_function(self._held_tokens)
        metrics.policy_version.set_function(lambda: self._policy.version)
        metrics.paused.set_function(lambda: self._scheduler.is_paused)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for extension in self._extensions:
            await extension.start()
        await self._recover()
        for extension in self._extensions:
            self._extension_tasks.keep_running(extension.run, type(extension).__name__)
        chores = BackgroundTasks()
        chores.keep_running(self._scheduler.run, "the scheduler")
        chores.keep_running(lambda: keep_up(self.store, self._settings), "the store's upkeep")
        try:
            yield
        finally:
            await self.drain(0)
            await chores.close()
            await self._extension_tasks.join()
            for extension in self._extensions:
                await extension.stop()

    def reconfigure(self, config: Config) -> None:
        self._scheduler.max_inflight = config.server.max_inflight
        self._metrics.max_inflight.set(config.server.max_inflight)
        self._finishes.outage_wait_s = config.rollout.request_timeout_s

    async def drain(self, grace_s: float) -> None:
        """Take no more groups, give the running ones `grace_s`, and leave the rest for the next start."""
        self._extension_tasks.cancel()
        await self._scheduler.drain(grace_s)
        self._statuses.wake_all()

    def abandon_running(self, reason: str) -> int:
        return self._scheduler.abandon_runs(reason)

    async def submit(self, submissions: Sequence[Submission], is_direct: bool) -> list[Accepted]:
        """A direct group goes to the caller who waits for it, and is never leased."""
        if self._scheduler.is_draining:
            raise Refusal("unavailable", "the worker is stopping")
        try:
            return await self.store.run(self._intake.accept, submissions, is_direct)
        finally:
            if any(submission.spec.given for submission in submissions):
                self._scheduler.expect_score_only()

    def handover(self, decodes: bool) -> Handover:
        return Handover(self._reader, self._leases, decodes)

    async def finished(
        self, group_ids: Sequence[str], read: Callable[[Transaction, str], StoredGroup] = groups.read
    ) -> list[StoredGroup]:
        """Wait for these groups, and read them whole."""
        never: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self.history.waits.call(len(group_ids)) as call:
            found = await self._finishes.read_all(
                group_ids, lambda group_id: self.store.run(read, group_id), never
            )
            call.groups = len(found)
        return found

    async def finished_with_images(self, group_id: str) -> tuple[StoredGroup, dict[str, bytes]]:
        """Both are read at one moment, so that no pruning comes between."""
        files: dict[str, bytes] = {}

        def read(txn: Transaction, group_id: str) -> StoredGroup:
            files.update(images.of_group(txn, group_id))
            return groups.read(txn, group_id)

        (stored,) = await self.finished([group_id], read)
        return stored, files

    async def image(self, sha256: str) -> bytes:
        return await self.store.run(images.read, sha256)

    async def hand_over_finished(
        self, handover: Handover, specs: Sequence[GroupSpec], caller_left: asyncio.Future[None]
    ) -> None:
        group_ids = [spec.group_id for spec in specs]
        fetch = functools.partial(handover.fetch, room_bytes=WHOLE_BYTES // max(1, len(group_ids)))
        is_trainer = not all(spec.is_eval for spec in specs)
        with self.history.waits.call(len(specs)) if is_trainer else contextlib.nullcontext(Call()) as call:
            handover.groups = await self._finishes.read_all(group_ids, fetch, caller_left)
            call.groups = len(handover.groups)

    async def cancel(self, group_id: str) -> None:
        while not await self.store.run(lifecycle.cancel, group_id):
            if run := self._scheduler.runs.get(group_id):
                run.stop("cancelled", "cancelled by request")
            if group_id in self._scheduler.unsaved:
                raise Refusal("store_unavailable", self._scheduler.unsaved[group_id])
            if self._scheduler.is_stopped:
                raise Refusal("unavailable", "the worker is stopping")
            with contextlib.suppress(TimeoutError):  # it may have been claimed and not yet started
                await asyncio.wait_for(self._statuses.finished(group_id), _CANCEL_POLL_S)

    async def lease(
        self, handover: Handover, request: LeaseRequest, caller_left: asyncio.Future[None]
    ) -> None:
        """Wait for ready groups, and lease them to `handover`. It gets none if its caller leaves first."""
        wanted = min(request.min_groups, request.max_groups)
        with self.history.waits.call(wanted) as call, self._polls.joined(wanted, request.max_groups) as poll:
            await self._lease(handover, request, poll, caller_left)
            call.groups = len(handover.groups)

    async def _lease(
        self, handover: Handover, request: LeaseRequest, poll: Poll, caller_left: asyncio.Future[None]
    ) -> None:
        deadline = time.monotonic() + request.wait_s
        while True:
            left_s = deadline - time.monotonic()
            is_last = left_s <= 0 or self._has_no_more_coming()
            if is_last or self._statuses.groups["ready"] >= poll.min_groups:
                least = 1 if is_last else poll.min_groups
                if await handover.lease(least, poll.max_groups, request.ttl_s) or is_last:
                    return
            waiting_since = time.monotonic()
            with self._metrics.waiting_leases.track_inprogress():
                await self._polls.sleep(poll, left_s, caller_left)
            handover.waited_s += time.monotonic() - waiting_since
            if caller_left.done():
                return

    async def ack(self, lease_id: str, step: int | None) -> list[str]:
        return await self._leases.ack(lease_id, step)

    async def renew(self, lease_id: str) -> list[str]:
        return await self._leases.renew(lease_id)

    async def release(self, lease_id: str) -> list[str]:
        return await self._leases.release(lease_id)

    @property
    def sessions(self) -> Sessions:
        if not isinstance(self._executor, ExternalExecutor):
            raise Refusal(
                "not_found", "this worker has no external agent; add [agents.NAME] with external = true"
            )
        return self._executor.sessions

    @property
    def is_done(self) -> bool:
        """Whether the task feed has ended, and no group is left for the trainer."""
        return not self._statuses.groups.total() and any(
            extension.has_ended() for extension in self._extensions
        )

    @property
    def policy(self) -> Policy:
        return Policy(self._policy.version, self._policy.model or self._base_model)

    async def set_policy(self, request: PolicyRequest) -> Policy:
        async with self._policy_lock:
            after = self._policy.announce(request.version, request.model, request.label)
            # A run that has ended is in the store's queue ahead of a rollback, and is judged there. Any
            # other is kept from being saved until it has been judged here.
            if is_rollback := after.version < self._policy.version:
                self._scheduler.may_save.clear()
            try:
                await self.store.run(self._store_policy, after)
                await self._steer(after)
                self._scheduler.stop_stale_runs(after.version, is_rollback)
            finally:
                self._scheduler.may_save.set()
            return self.policy

    async def save_checkpoint(self, name: str) -> Checkpoint:
        return await self._checkpoints.save(name)

    async def restore_checkpoint(self, name: str, keep_queued: bool) -> Checkpoint:
        async with self._policy_lock, self._checkpoints.restoring(name, keep_queued) as (checkpoint, policy):
            await self._steer(policy)
        return checkpoint

    async def set_paused(self, is_paused: bool) -> None:
        self._scheduler.is_paused = is_paused
        await self._steer(self._policy)
        self._scheduler.wake()

    def unready_reason(self) -> str | None:
        if self._scheduler.is_draining:
            return "the worker is stopping"
        if reason := self._executor.unready_reason():
            return reason
        if outage := self._executor.load().outage:
            return outage
        return self.store.problem or next(iter(self._scheduler.unsaved.values()), None)

    def unclaimed_rollouts(self) -> Counter[str]:
        """The rollouts that no external agent has claimed yet, by agent."""
        if not isinstance(self._executor, ExternalExecutor):
            return Counter()
        return Counter(
            str(run.spec.agent)
            for run in self._scheduler.runs.values()
            if self._executor.takes(run.spec) and not run.spec.given
            for completion in run.completions
            if completion.started_at is None
        )

    def state(self) -> dict[str, Any]:
        count, load = self._statuses.count, self._executor.load()
        return {
            "policy_version": self._policy.version,
            "paused": self._scheduler.is_paused,
            "inflight": load.inflight,
            "pending_groups": {status: count(status) for status in ("queued", "running", "ready", "leased")},
            "pending_eval_groups": self._statuses.eval_groups.total(),
            "backends": {
                name: {"state": server.state, "rollouts": server.rollouts}
                for name, server in load.servers.items()
            },
            **self._executor.stats(),
        }

    def stats(self) -> dict[str, Any]:
        return {
            **self.state(),
            "held_tokens": self._held_tokens(),
            **self._metrics.stats(),
            **{key: value for extension in self._extensions for key, value in extension.stats().items()},
        }

    def _store_policy(self, txn: Transaction, policy: PolicyState) -> None:
        lifecycle.set_policy(txn, policy.version, to_msgpack(policy))
        for extension in self._extensions:
            extension.policy_set(txn)

    async def _steer(self, policy: PolicyState) -> None:
        self._policy = policy
        for extension in self._extensions:
            extension.steered(policy, self._scheduler.is_paused)
        await self._executor.steer(policy, self._scheduler.is_paused)

    def _has_no_more_coming(self) -> bool:
        if self._scheduler.is_stopped:
            return True
        counts = self._statuses.groups
        # Leased groups may come back, and a poll that has nothing else to take waits for that.
        is_idle = not (counts["queued"] or counts["running"] or (counts["leased"] and not counts["ready"]))
        return is_idle and any(extension.has_ended() for extension in self._extensions)

    def _held_tokens(self) -> int:
        running = (
            run for group_id, run in self._scheduler.runs.items() if self._statuses.is_unfinished(group_id)
        )
        return self._statuses.stored_tokens + sum(run.usage.tokens for run in running)

    async def _recover(self) -> None:
        await self._reader.let_go(self)
        self._statuses.apply(await self.store.run(lifecycle.pending))
        self._statuses.ready_at |= await self.store.run(waiting.ready_times)
        self._metrics.tokens_recovered(self._statuses.stored_tokens)
        if saved := await self.store.run(Transaction.get, "policy"):
            self._policy = msgspec.msgpack.decode(saved, type=PolicyState)
        await self._steer(self._policy)
        await self._scheduler.recover()
        self._metrics.tokens_recovered(await self._scheduler.resume(self._policy.version))
