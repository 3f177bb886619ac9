"""Runs the `[evals.NAME]` files beside training.

- An evaluation's progress is stored in the transactions that queue and settle its groups, so a crash neither
  skips a task nor counts one twice.
- Only a window of its tasks is queued at a time, so a large file takes neither memory nor the trainer's room.
"""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from rollout_metrics.instruments import WorkerMetrics
from rollout_schemas.evals import EvalResult
from rollout_schemas.records import FINAL_STATUSES
from rollout_worker.config import BackendConfig, Config
from rollout_worker.errors import Refusal, SetupError, suggest
from rollout_worker.evals.metrics import EvalGauges
from rollout_worker.evals.state import Progress, Series, task_of
from rollout_worker.evals.tasks import EvalTasks
from rollout_worker.logs import RareWarnings
from rollout_worker.rollout.preflight import OpenPreflight
from rollout_worker.service.admission import Admission
from rollout_worker.service.extension import Extension
from rollout_worker.service.intake import Intake
from rollout_worker.service.task_checks import ImageTally, admit_task, check_tasks, rows_to_check
from rollout_worker.store import evals
from rollout_worker.store.checkpoints import SavedCheckpoint
from rollout_worker.store.database import STORE_RETRY_S, Database, Transaction, Transition
from rollout_worker.store.groups import Submission

logger = logging.getLogger(__name__)

_MAX_RUNNING = 4  # of one name
_TASKS_AT_ONCE = 64


class _Admitted(NamedTuple):
    n: int
    submission: Submission | Refusal


class Evals(Extension):
    """Starts evaluations when they are due or asked for. `on_done` gets each result once it is on disk."""

    def __init__(
        self,
        config: Config,
        store: Database,
        admission: Admission,
        preflight: OpenPreflight,
        metrics: WorkerMetrics,
    ) -> None:
        self.on_done: Callable[[EvalResult], None] = lambda _: None
        self._settings, self._limits = config.evals, config.server
        self._store, self._admission, self._preflight = store, admission, preflight
        # The window is their bound. Under the usual one, a trainer that keeps the queue full would bar them.
        self._intake = Intake(config.server.model_copy(update={"max_pending_groups": sys.maxsize}), 0)
        self._max_groups = max(1, config.server.max_pending_groups // (4 * len(config.evals)))
        self._tasks: dict[str, EvalTasks] = {}
        self._series: dict[str, Series] = {}  # as last committed
        self._files = contextlib.ExitStack()
        self._changed = asyncio.Event()
        self._gauges, self._warnings = EvalGauges(metrics), RareWarnings(logger)

    async def start(self) -> None:
        with contextlib.ExitStack() as files:
            async with self._preflight() as preflight:
                for name, settings in self._settings.items():
                    try:
                        tasks = self._tasks[name] = EvalTasks(
                            settings, self._admission.takes_images, self._limits.data_dir
                        )
                        files.enter_context(tasks.file)
                        rows = (tasks[index] for index in rows_to_check(len(tasks)))
                        defaults = settings.row_defaults
                        if warning := await check_tasks(rows, self._admission, preflight, defaults):
                            logger.warning("evals.%s: %s", name, warning)
                    except SetupError as error:
                        raise SetupError(f"evals.{name}: {error}") from None
            self._gauges.show(
                [item for item in await self._store.run(self._load) if item.name in self._tasks]
            )
            self._files = files.pop_all()
        self._store.observers.append(self._observe)

    async def run(self) -> None:
        while True:
            self._changed.clear()
            try:
                for name in self._tasks:
                    await self._top_up(name)
            except Refusal:
                await asyncio.sleep(STORE_RETRY_S)
            else:
                await self._changed.wait()

    async def stop(self) -> None:
        self._files.close()

    async def reconfigured(self, config: Config, backends: Sequence[BackendConfig]) -> None:
        self._limits = config.server

    def policy_set(self, txn: Transaction) -> None:
        for name, settings in self._settings.items():
            series = Series.load(txn, name)
            series.see(txn.get("policy_version"), settings.every_versions)
            self._save(txn, series)

    def restore_checkpoint(self, txn: Transaction, saved: SavedCheckpoint) -> None:
        """Whatever its version, the checkpoint may be of other weights than a running evaluation has met."""
        for name, settings in self._settings.items():
            series = Series.load(txn, name)
            series.abandon()
            series.see(saved.version, settings.every_versions)
            self._save(txn, series)

    async def request(self, name: str) -> EvalResult:
        """Start an evaluation, unless one of this name is running that was started at this version."""
        if name not in self._tasks:
            raise Refusal("not_found", f"there is no [evals.{name[:256]}]; {suggest(name, self._tasks)}")
        return await self._store.run(self._request, name)

    async def results(self) -> list[EvalResult]:
        return await self._store.run(self._results)

    def _results(self, txn: Transaction) -> list[EvalResult]:
        running = [item.result() for name in self._tasks for item in Series.load(txn, name).running]
        return evals.in_order(evals.results(txn) + running)

    def _load(self, txn: Transaction) -> list[EvalResult]:
        for name, tasks in self._tasks.items():
            series = Series.load(txn, name)
            if series.fingerprint != tasks.fingerprint:
                if series.running:
                    logger.warning("evals.%s has changed, so its unfinished evaluation begins anew", name)
                series.abandon()
                series.fingerprint, series.seen_version = tasks.fingerprint, None
            series.forget_ended(partial(evals.is_pending, txn))
            series.see(txn.get("policy_version"), tasks.settings.every_versions)
            self._save(txn, series)
        return evals.results(txn)

    def _request(self, txn: Transaction, name: str) -> EvalResult:
        series, version = Series.load(txn, name), txn.get("policy_version")
        if series.running and series.running[-1].version == version:
            return series.running[-1].result()
        if len(series.running) >= _MAX_RUNNING:
            raise Refusal("too_many_groups", f"{_MAX_RUNNING} evaluations of {name!r} are still running")
        progress = series.begin(version, len(self._tasks[name]), txn.now)
        self._save(txn, series)
        return progress.result()

    async def _top_up(self, name: str) -> None:
        """Queue more of the oldest evaluation that has tasks left. Only this moves `Progress.queued`."""
        series, tasks = self._series[name], self._tasks[name]
        if (progress := next((item for item in series.running if item.queued < item.tasks), None)) is None:
            return
        sizes = [*series.abandoned.values(), *(n for item in series.running for n in item.pending.values())]
        room = min(self._max_groups - len(sizes), _TASKS_AT_ONCE, progress.tasks - progress.queued)
        slots = 2 * self._limits.max_inflight - sum(sizes)
        admitted: list[_Admitted] = []
        images = ImageTally()
        while len(admitted) < room and slots > 0 and not images.is_full:
            admitted.append(self._admit(tasks, progress, progress.queued + len(admitted)))
            slots -= admitted[-1].n
            images.add(admitted[-1].submission)
        if admitted:
            await self._store.run(self._queue, name, progress.number, admitted)

    def _admit(self, tasks: EvalTasks, progress: Progress, index: int) -> _Admitted:
        task = tasks[index]
        try:
            spec, digest = admit_task(self._admission, task, tasks.settings.row_defaults)
        except Refusal as refusal:
            return _Admitted(tasks.size_of(task), refusal)
        spec = msgspec.structs.replace(spec, group_id=progress.group_id(index))
        return _Admitted(spec.n, Submission(spec, digest))

    def _queue(self, txn: Transaction, name: str, number: int, admitted: Sequence[_Admitted]) -> None:
        """Raises `Refusal` if there is no room for the first."""
        series = Series.load(txn, name)
        if (progress := next((item for item in series.running if item.number == number), None)) is None:
            return
        for place, (n, submission) in enumerate(admitted):
            refusal = submission if isinstance(submission, Refusal) else self._accept(txn, submission)
            if refusal and refusal.code in ("too_many_groups", "store_unavailable"):
                if not place:
                    raise refusal
                break
            if refusal:
                progress.unscored += n
                message = f"a task of evals.{name} is left unscored: {refusal}"
                txn.after_commit.append(partial(self._warnings.warn, "refused", "%s", message))
            else:
                progress.pending[progress.queued] = n
            progress.queued += 1
        self._save(txn, series)

    def _accept(self, txn: Transaction, submission: Submission) -> Refusal | None:
        try:
            self._intake.accept(txn, [submission], is_direct=True)
        except Refusal as refusal:
            return refusal
        return None

    def _observe(self, txn: Transaction, transition: Transition) -> None:
        if not (transition.is_eval and transition.new in FINAL_STATUSES):
            return
        group_id = transition.group_id
        name, task = task_of(group_id)
        if name not in self._tasks:
            return
        series = Series.load(txn, name)
        if series.abandoned.pop(group_id, None):
            self._save(txn, series)
            return
        for progress in series.running:
            if task in progress.pending and progress.group_id(task) == group_id:
                progress.finish(task, evals.outcome(txn, group_id) if transition.new == "delivered" else None)
                self._save(txn, series)
                return

    def _save(self, txn: Transaction, series: Series) -> None:
        """Also records the evaluations that are done, and begins one that is due."""
        for progress in [item for item in series.running if item.is_done]:
            series.running.remove(progress)
            evals.add_result(txn, result := progress.result(txn.now))
            txn.after_commit.append(partial(self._done, result))
        if series.is_due and not series.running:
            series.begin(txn.get("policy_version"), len(self._tasks[series.name]), txn.now)
        series.save(txn)
        txn.after_commit.append(partial(self._saved, series))

    def _saved(self, series: Series) -> None:
        self._series[series.name] = series
        self._changed.set()

    def _done(self, result: EvalResult) -> None:
        self._gauges.show([result])
        shown = ("name", "version", "reward_mean", "reward_stderr", "unscored")
        logger.info("evaluation finished", extra={"fields": {key: getattr(result, key) for key in shown}})
        self.on_done(result)
