"""Gives generated groups their raw rewards, a limited number of groups at a time.

- A group with a teacher gets its logprobs before its rewards, and is in the scoring queue meanwhile.
- If a group is stopped, its rewards run on: killing a warm process would cost other groups.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping

from rollout_schemas.records import RolloutCompletion
from rollout_worker.background import BackgroundTasks
from rollout_worker.config.scoring import ScoringConfig
from rollout_worker.executors.protocol import GroupRun
from rollout_worker.executors.reward_sets import RewardSets
from rollout_worker.executors.slots import Slots
from rollout_worker.failures import OUTAGE_KINDS, Failure
from rollout_worker.isolation.outcomes import Score, redacted
from rollout_worker.logs import Redactor
from rollout_worker.rewards.calling import run_rewards
from rollout_worker.rollout.teachers import Teacher
from rollout_worker.scoring.scorer import scorable_of


class ScoringStage:
    """Rewards run as tasks of `detached`. `on_room` is called whenever a group leaves the queue."""

    def __init__(
        self,
        limits: ScoringConfig,
        rewards: RewardSets,
        teachers: Mapping[str, Teacher],
        redact: Redactor,
        detached: BackgroundTasks,
        on_room: Callable[[], None],
    ) -> None:
        self.queued_groups = self.queued_bytes = 0
        self._limits, self._slots = limits, Slots(limits.concurrency)
        self._rewards, self._teachers, self._redact = rewards, teachers, redact
        self._detached, self._on_room = detached, on_room
        self._version: str | None = None

    @property
    def is_behind(self) -> bool:
        return (
            self.queued_groups >= self._limits.max_queued_groups
            or self.queued_bytes >= self._limits.max_queued_mb * 2**20
        )

    def apply(self, limits: ScoringConfig, version: str) -> None:
        """Groups whose rewards have not begun get the prepared ones, and are marked with `version`."""
        self._rewards.use_prepared()
        self._limits, self._version = limits, version
        self._slots.resize(limits.concurrency)

    async def score(self, run: GroupRun, own_scores: Mapping[str, list[Score]]) -> None:
        """Fill in `run.scores`. `own_scores` is what an environment or an agent gave to each completion."""
        spec, scorable = run.spec, scorable_of(run.completions)
        if scorable and spec.teacher:
            await self._teach(run, self._teachers[spec.teacher], list(scorable.values()))
            scorable = scorable_of(run.completions, needs_teacher=True)
        if not scorable:
            return
        columns = await self._run_rewards(run, list(scorable.values()))
        columns |= {name: [scores[index] for index in scorable] for name, scores in own_scores.items()}
        failures = (score for column in columns.values() for score in column if isinstance(score, Failure))
        run.met_outage |= any(failure.kind in OUTAGE_KINDS for failure in failures)
        for row, index in enumerate(scorable):
            run.scores[index] = {
                name: redacted(column[row], self._redact) for name, column in columns.items()
            }

    async def _teach(self, run: GroupRun, teacher: Teacher, completions: list[RolloutCompletion]) -> None:
        run.begin_step(("teacher", teacher.name))
        with self._in_queue(sum(map(_size_bytes, run.completions))):
            run.teacher_metrics = await teacher.teach(completions)

    async def _run_rewards(
        self, run: GroupRun, completions: list[RolloutCompletion]
    ) -> dict[str, list[Score]]:
        spec, queued_at = run.spec, time.perf_counter()
        size_bytes = sum(map(_size_bytes, run.completions)) if self._slots.is_full else 0
        run.begin_step(("scoring_wait", ""))
        with self._in_queue(size_bytes):
            await self._slots.acquire()
        started_at = time.perf_counter()
        run.scoring_wait_s = started_at - queued_at
        _begin_scoring(run)
        (by_name, give_back), run.scoring_version = self._rewards.borrow(), self._version
        rewards = {name: by_name[name] for name in spec.rewards}
        scoring = self._detached.start(
            run_rewards(rewards, spec.prompt, spec.data, completions, run.reward_s), "scoring a group"
        )
        scoring.add_done_callback(lambda _: self._slots.release())
        scoring.add_done_callback(lambda _: give_back())
        columns = await asyncio.shield(scoring)
        run.scoring_s = time.perf_counter() - started_at
        return columns

    @contextlib.contextmanager
    def _in_queue(self, size_bytes: int) -> Iterator[None]:
        self.queued_groups += 1
        self.queued_bytes += size_bytes
        try:
            yield
        finally:
            self.queued_groups -= 1
            self.queued_bytes -= size_bytes
            self._on_room()


def _size_bytes(completion: RolloutCompletion) -> int:
    """About what it holds in memory."""
    size_bytes = 0
    for turn in completion.turns:
        arrays = turn.prompt_ids, turn.generation_ids, turn.generation_logprobs, turn.tool_response_ids
        size_bytes += sum(array.nbytes for array in arrays if array is not None)
        size_bytes += sum(sys.getsizeof(value) for message in turn.messages for value in message.values())
    return size_bytes


def _begin_scoring(run: GroupRun) -> None:
    """All its time counts for a reward that still runs, or else for the last to end."""
    path, names, ended = run.begin_step(None), run.spec.rewards, run.reward_s

    def slowest_reward() -> str:
        return next((name for name in names if name not in ended), next(reversed(ended), ""))

    run.scoring_started_at = path.since_at
    run.critical_path = lambda: path._replace(step=("scoring", slowest_reward()))
