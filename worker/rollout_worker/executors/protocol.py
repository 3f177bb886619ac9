"""What the coordinator needs of whatever runs its groups, in this process or on Ray."""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rollout_schemas.records import FinalStatus, RolloutCompletion
from rollout_schemas.samples import tool_metrics
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.policy import PolicyState
from rollout_worker.backends.server import ServerState
from rollout_worker.config.live import Update
from rollout_worker.isolation.outcomes import Score
from rollout_worker.timing import CriticalPath, Step
from rollout_worker.tools.catalog import Catalog


class TokenCount(Protocol):
    """How many tokens a group has been sent, and the policy versions that they are or may be from."""

    @property
    def tokens(self) -> int: ...

    def versions(self) -> set[int]: ...


class Fate(NamedTuple):
    """How a run that was ended early is to be stored. `reason` is only for people."""

    status: FinalStatus
    reason: str
    is_rolled_back: bool = False


@dataclass
class GroupRun:
    """A group on its way through an executor. `scores` holds raw rewards by completion index.

    Whoever runs it sets `critical_path`. From another process, that is as of the last report.
    """

    spec: GroupSpec
    usage: TokenCount
    completions: list[RolloutCompletion] = field(default_factory=list)
    scores: dict[int, dict[str, Score]] = field(default_factory=dict)
    generation_s: float = 0.0
    scoring_wait_s: float = 0.0
    scoring_started_at: float | None = None
    scoring_s: float = 0.0
    scoring_version: str | None = None  # of the rewards that gave `scores`. None until the first `apply`
    reward_s: dict[str, float] = field(default_factory=dict)
    teacher_metrics: dict[str, float] = field(default_factory=dict)
    met_outage: bool = False  # of a tool, an environment, an agent or a reward
    fate: Fate | None = None
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)
    critical_path: Callable[[], CriticalPath] = field(default=lambda: CriticalPath({}))

    def spent(self) -> dict[Step, float]:
        """Seconds by step along its critical path so far. The step that still goes on is the last key."""
        return self.critical_path().spent()

    def begin_step(self, step: Step | None) -> CriticalPath:
        """End the step that it is in. None is for a run that has ended."""
        path = CriticalPath(self.spent(), step, time.time())
        self.critical_path = lambda: path
        return path

    @functools.cached_property
    def tool_metrics(self) -> dict[str, float]:
        """Read this only once the run has ended."""
        return tool_metrics((turn for item in self.completions for turn in item.turns), self.spec.tools)

    def stop(self, status: FinalStatus, reason: str, is_rolled_back: bool = False) -> None:
        """End the run early. What it has recorded so far is kept."""
        if self.fate is None:
            self.fate = Fate(status, reason, is_rolled_back)
            for task in self.tasks:
                task.cancel()


class ServerView(NamedTuple):
    state: ServerState
    rollouts: int
    problem: str


class Load(NamedTuple):
    """How busy an executor is. `loop_lag_s` is of event loops other than the coordinator's."""

    inflight: int
    groups_to_score: int
    servers: dict[str, ServerView]
    loop_lag_s: float = 0.0
    bytes_to_score: int = 0
    draining: tuple[str, ...] = ()  # removed servers that still have calls in flight

    @property
    def outage(self) -> str | None:
        """Why no model server can serve the policy, if none can."""
        if any(server.state != "down" for server in self.servers.values()):
            return None
        problems = "; ".join(f"{name}: {server.problem}" for name, server in self.servers.items())
        return f"no model server is up ({problems})" if problems else "no model server is up"


def rollouts_on(server: str, loads: Sequence[Load]) -> int:
    """For a moment after a change, executors differ in their servers."""
    return sum(load.servers[server].rollouts for load in loads if server in load.servers)


def draining_in(loads: Sequence[Load]) -> tuple[str, ...]:
    return tuple({name: None for load in loads for name in load.draining})


class Executor(Protocol):
    """Runs groups: generation, tools and raw rewards. It stores nothing."""

    on_room: Callable[[], None]  # the coordinator's, called when `free_slots` may have grown

    @property
    def catalog(self) -> Catalog: ...

    @property
    def free_slots(self) -> int: ...

    def load(self) -> Load: ...

    def unready_reason(self) -> str | None: ...

    def stats(self) -> dict[str, Any]: ...

    def start(self, spec: GroupSpec, is_suspect: bool) -> tuple[GroupRun, Coroutine[Any, Any, None]]:
        """Queue the group's rollouts for slots now. The coroutine ends when the run has.

        A suspect is a group that may be what kills the process in which it runs.
        """

    async def steer(self, policy: PolicyState, is_paused: bool) -> None:
        """Once this returns, both hold for new model calls, and each run's `usage` covers the old ones."""

    async def prepare(self, update: Update) -> None:
        """Load the update's rewards beside those in use, or raise `SetupError`. Nothing changes yet."""

    async def apply(self, update: Update) -> None:
        """Once this returns, the update holds for what begins. Other prepared rewards are dropped."""


def makes_suspect(crashes: int, max_attempts: int) -> bool:
    """Whether a group under which a process has died this often is on its last attempt."""
    return crashes >= max(1, max_attempts - 1)
