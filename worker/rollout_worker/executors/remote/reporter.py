"""The far end of a session: it carries orders out on an executor, and reports how the groups fare."""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import Callable, Coroutine
from typing import Any

from rollout_worker.background import BackgroundTasks
from rollout_worker.config.live import Update
from rollout_worker.errors import SetupError
from rollout_worker.executors.protocol import Executor, GroupRun
from rollout_worker.executors.remote.messages import Orders, Outcome, Progress, Report
from rollout_worker.executors.remote.recorder import Recorder
from rollout_worker.failures import describe, encodable
from rollout_worker.process_tuning import raise_file_limit

logger = logging.getLogger(__name__)

# A change of policy, and running out of work, are reported at once. All else is reported this often, so that
# the groups of a busy actor share the coordinator's Ray calls and its commits.
_REPORT_INTERVAL_S = 0.1
_IDLE_REPORT_INTERVAL_S = 0.5


class Reporter:
    """Runs the groups that it is ordered to. Each outcome is in exactly one report."""

    def __init__(self, executor: Executor, recorder: Recorder, loop_lag_s: Callable[[], float]) -> None:
        self._executor, self._recorder, self._loop_lag_s = executor, recorder, loop_lag_s
        self._runs: dict[str, GroupRun] = {}
        self._tasks = BackgroundTasks()
        self._reported: dict[str, Progress] = {}
        self._ended: list[GroupRun] = []
        self._orders_seen = 0
        self._preparing = BackgroundTasks()
        self._prepared: tuple[int, str | None] = 0, None
        self._is_urgent = asyncio.Event()
        self._is_urgent.set()

    async def apply_orders(self, orders: Orders) -> None:
        if orders.steering:
            await self._executor.steer(*orders.steering)
        if orders.to_apply:
            await self._executor.apply(update := pickle.loads(orders.to_apply))
            if shortage := raise_file_limit(update.max_inflight):
                logger.warning("%s", shortage)
        if orders.to_prepare:  # it can take minutes, and later orders must not wait for it
            self._preparing.start(self._prepare(orders.number, pickle.loads(orders.to_prepare)), "preparing")
        if orders.steering or orders.to_apply or not self._runs:
            self._is_urgent.set()
        for spec, is_suspect in orders.starts:
            run, completing = self._executor.start(spec, is_suspect)
            self._runs[spec.group_id] = run
            self._tasks.start(self._run_to_end(run, completing), "reporting a group")
        for group_id, fate in orders.stops:
            if group_id in self._runs:
                self._runs[group_id].stop(*fate)
        self._orders_seen = orders.number

    async def report(self) -> Report:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_INTERVAL_S if self._runs else _IDLE_REPORT_INTERVAL_S):
                await self._is_urgent.wait()
        self._is_urgent.clear()
        now = {group_id: _progress(run) for group_id, run in self._runs.items()}
        changed = [progress for group_id, progress in now.items() if progress != self._reported.get(group_id)]
        progress = [_progress(run, Outcome.of(run)) for run in self._ended] + changed
        for run in self._ended:
            run.spec.images.clear()
        self._ended, self._reported = [], now
        load = self._executor.load()._replace(loop_lag_s=self._loop_lag_s())
        free_slots, recording = self._executor.free_slots, self._recorder.take()
        return Report(self._orders_seen, free_slots, load, recording, progress, self._prepared)

    async def stop(self) -> None:
        for run in self._runs.values():
            run.stop("cancelled", "the worker is stopping")
        await self._preparing.close()
        await self._tasks.join()

    async def _prepare(self, number: int, update: Update) -> None:
        problem = None
        try:
            await self._executor.prepare(update)
        except Exception as error:
            problem = str(error) if isinstance(error, SetupError) else describe(error)
        self._prepared = number, problem and encodable(problem)
        self._is_urgent.set()

    async def _run_to_end(self, run: GroupRun, completing: Coroutine[Any, Any, None]) -> None:
        try:
            await completing
        except Exception as error:
            logger.exception("group %r failed unexpectedly", run.spec.group_id)
            run.stop("failed", self._recorder.redact(f"internal error: {describe(error)}"))
        self._ended.append(self._runs.pop(run.spec.group_id))
        if not self._runs:
            self._is_urgent.set()


def _progress(run: GroupRun, outcome: Outcome | None = None) -> Progress:
    return Progress(run.spec.group_id, run.usage.tokens, run.usage.versions(), run.critical_path(), outcome)
