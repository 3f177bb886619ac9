"""The evaluations that are under way. These records are stored, so a new field needs a default."""

import secrets
from collections.abc import Callable

import msgspec

from rollout_metrics.aggregates.passes import mean_passes
from rollout_metrics.task_mean import TaskMean
from rollout_schemas.evals import EvalResult
from rollout_worker.store.database import Transaction
from rollout_worker.store.evals import GroupOutcome


class Progress(msgspec.Struct):
    """One evaluation: how far its tasks have been queued, and the sums over those that have finished."""

    name: str
    number: int
    version: int
    tasks: int
    started_at: float
    token: str = msgspec.field(default_factory=lambda: secrets.token_hex(4))  # keeps group ids apart
    queued: int = 0
    pending: dict[int, int] = {}  # the group size of each task that is queued or running
    unscored: int = 0
    reward: TaskMean = msgspec.field(default_factory=TaskMean)
    outcomes: dict[tuple[int, int], int] = {}  # tasks, by their scored and solved rollouts
    versions: list[int] = []  # the oldest and the newest

    @property
    def is_done(self) -> bool:
        return self.queued == self.tasks and not self.pending

    def group_id(self, task: int) -> str:
        return f"eval-{self.name}-{self.token}-{task}"

    def finish(self, task: int, outcome: GroupOutcome | None) -> None:
        """A group that was not delivered has no `outcome`, and all its rollouts are unscored."""
        metrics = outcome.metrics if outcome else {}
        scored, mean = int(metrics.get("num_scored") or 0), metrics.get("raw_reward_mean")
        self.unscored += self.pending.pop(task) - scored
        if outcome and mean is not None:
            self.reward.add(mean)
            counts = scored, int(metrics["num_solved"] or 0)
            self.outcomes[counts] = self.outcomes.get(counts, 0) + 1
            if outcome.oldest_version is not None and outcome.newest_version is not None:
                seen = [*self.versions, outcome.oldest_version, outcome.newest_version]
                self.versions = [min(seen), max(seen)]

    def result(self, finished_at: float | None = None) -> EvalResult:
        return EvalResult(
            name=self.name,
            number=self.number,
            version=self.version,
            status="done" if self.is_done else "running",
            tasks=self.tasks,
            finished_tasks=self.queued - len(self.pending),
            scored=sum(scored * tasks for (scored, _), tasks in self.outcomes.items()),
            unscored=self.unscored,
            reward_mean=self.reward.mean if self.outcomes else None,
            reward_stderr=self.reward.stderr,
            pass_at={str(k): mean for k, mean, _ in mean_passes(self.outcomes)},
            oldest_version=min(self.versions, default=None),
            newest_version=max(self.versions, default=None),
            started_at=self.started_at,
            finished_at=finished_at,
        )


class Series(msgspec.Struct):
    """The evaluations of one name. However many fall due while one is running, only one follows it."""

    name: str
    fingerprint: str = ""
    started: int = 0
    seen_version: int | None = None
    is_due: bool = False
    running: list[Progress] = []  # oldest first
    abandoned: dict[str, int] = {}  # the size of each group that outlives its evaluation, by id

    @classmethod
    def load(cls, txn: Transaction, name: str) -> "Series":
        saved = txn.get(f"evals/{name}")
        return msgspec.msgpack.decode(saved, type=cls) if saved else cls(name)

    def save(self, txn: Transaction) -> None:
        txn.put(f"evals/{self.name}", msgspec.msgpack.encode(self))

    def see(self, version: int, every: int | None) -> None:
        """A rollback begins a running evaluation anew, as its tokens may be from abandoned weights."""
        if self.seen_version is not None and version < self.seen_version:
            self.abandon()
        if every and (self.seen_version is None or self.seen_version // every != version // every):
            self.is_due = True
        self.seen_version = version

    def abandon(self) -> None:
        """The groups that are queued still run. They count for nothing, but take room in the window."""
        self.abandoned |= {
            item.group_id(task): n for item in self.running for task, n in item.pending.items()
        }
        self.is_due, self.running = self.is_due or bool(self.running), []

    def forget_ended(self, is_pending: Callable[[str], bool]) -> None:
        """A group that ended while the config lacked this name was never counted, and would be waited for."""
        if not all(is_pending(item.group_id(task)) for item in self.running for task in item.pending):
            self.abandon()
        self.abandoned = {group_id: n for group_id, n in self.abandoned.items() if is_pending(group_id)}

    def begin(self, version: int, tasks: int, now: float) -> Progress:
        self.started, self.is_due = self.started + 1, False
        self.running.append(Progress(self.name, self.started, version, tasks, now))
        return self.running[-1]


def task_of(group_id: str) -> tuple[str, int]:
    """The name and the task in a `Progress.group_id`. Any other id gives a name that nothing has."""
    parts = group_id.removeprefix("eval-").rsplit("-", 2)
    return (parts[0], int(parts[2])) if len(parts) == 3 and parts[2].isdecimal() else ("", 0)
