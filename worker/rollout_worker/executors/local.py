"""Runs groups in this process: generation in rollout slots, then raw rewards in a stage of their own.

- Slots go to rollouts in the order in which their groups were started, so that older groups finish first.
- A rollout gives its slot back before its group is scored.
- While the scoring queue is full there are no free slots, so slow rewards hold generation back.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, Protocol

import msgspec

from rollout_metrics.events import Emit, RolloutEnded
from rollout_schemas.records import RolloutCompletion
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.policy import PolicyState
from rollout_worker.backends.pool import ServerPool
from rollout_worker.backends.route import Route
from rollout_worker.background import BackgroundTasks
from rollout_worker.config import BackendConfig, Config
from rollout_worker.config.live import Update
from rollout_worker.executors.protocol import GroupRun, Load, ServerView
from rollout_worker.executors.reward_sets import RewardSets
from rollout_worker.executors.scoring_stage import ScoringStage
from rollout_worker.executors.slots import Slots
from rollout_worker.gateway.listener import Gateway
from rollout_worker.image_spool import ImageSpool
from rollout_worker.isolation.outcomes import Score
from rollout_worker.logs import RareWarnings, Redactor
from rollout_worker.rollout.agents.rollout import AgentRollout
from rollout_worker.rollout.assembly import missing_name, rollouts_of
from rollout_worker.rollout.base import RolloutServices
from rollout_worker.rollout.model import Model, load_model
from rollout_worker.rollout.preflight import largest_context
from rollout_worker.rollout.teachers import Teacher, open_teachers
from rollout_worker.rollout.user_code import UserCode, load_user_code
from rollout_worker.timing import RolloutClock, slowest_path

logger = logging.getLogger(__name__)

# At shutdown, environments get this long to close.
_CLOSING_GRACE_S = 3.0


class AnyRollout(Protocol):
    """A rollout, whoever has its loop. `own_score` is its environment's or its agent's reward."""

    completion: RolloutCompletion
    clock: RolloutClock
    own_score: Score
    met_outage: bool

    async def run(self) -> None: ...


async def _raise(error: Exception) -> None:
    raise error


@contextlib.asynccontextmanager
async def _serving_agents(
    config: Config, user_code: UserCode, emit: Emit, is_private: bool, is_restoring: bool
) -> AsyncIterator[Gateway | None]:
    async with contextlib.AsyncExitStack() as stack:
        gateway = None
        if user_code.agents or (config.agents and not is_private):
            opening = Gateway.open(config.gateway, emit, is_private=is_private, is_restoring=is_restoring)
            gateway = await stack.enter_async_context(opening)
            for agent in user_code.agents.values():
                await stack.enter_async_context(agent.running(gateway))
        yield gateway


class LocalExecutor:
    """Runs rollouts and rewards on this event loop: the worker's, a Ray actor's or a quarantine child's."""

    def __init__(
        self,
        config: Config,
        model: Model,
        user_code: UserCode,
        rewards: RewardSets,
        servers: ServerPool,
        gateway: Gateway | None,
        teachers: dict[str, Teacher],
        emit: Emit,
    ) -> None:
        self.on_room: Callable[[], None] = lambda: None
        self.catalog = user_code.toolbox.catalog()
        self.model, self._user_code, self._servers = model, user_code, servers
        self._config, self._agents, self.gateway = config, config.agents, gateway
        self._emit, self._rewards, self._teachers = emit, rewards, teachers
        self._slots = Slots(config.server.max_inflight)
        self._unfinished_rollouts = self._running_rollouts = 0
        self._rollout_tasks = BackgroundTasks()
        # Work that goes on after its group was stopped: closing environments, and rewards.
        self._detached = BackgroundTasks()
        redact = Redactor(config.secrets)
        self.scoring = ScoringStage(
            config.scoring, rewards, teachers, redact, self._detached, lambda: self.on_room()
        )
        detach = functools.partial(self._detached.start, name="closing an environment")
        self.services = RolloutServices(
            deadline_s=config.rollout.deadline_s,
            max_turn_output_chars=config.rollout.max_turn_output_chars,
            emit=emit,
            redact=redact,
            warnings=RareWarnings(logger),
            server_problems=servers.problems,
            unavailable_s=servers.unavailable_s,
            detach=detach,
            keeps_reasoning=config.gateway.reasoning == "keep",
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls,
        config: Config,
        backends: contextlib.AbstractAsyncContextManager[list[BackendConfig]],
        emit: Emit,
        is_private: bool = False,
        is_restoring: bool = False,
    ) -> AsyncIterator["LocalExecutor"]:
        """`backends` is entered once the users' code has loaded, because a local model is slow to start.

        The two flags are for the gateway, which is private in any process but the worker's own.
        """
        user_code = load_user_code(config)
        model = load_model(config, user_code.toolbox)
        async with (
            RewardSets.open(config, user_code.rewards) as rewards,
            user_code.toolbox.running(),
            _serving_agents(config, user_code, emit, is_private, is_restoring) as gateway,
            backends as running_backends,
            ServerPool.open(config, running_backends, emit) as servers,
            open_teachers(config, model.chat, largest_context(config, [servers]), emit) as teachers,
        ):
            executor = cls(config, model, user_code, rewards, servers, gateway, teachers, emit)
            try:
                yield executor
            finally:
                await executor._close()

    @property
    def free_slots(self) -> int:
        return 0 if self.scoring.is_behind else self._slots.size - self._unfinished_rollouts

    def load(self) -> Load:
        servers = {
            server.name: ServerView(server.state, server.load, server.problem)
            for server in self._servers.servers
        }
        draining = tuple(server.name for server in self._servers.draining)
        return Load(
            self._running_rollouts,
            self.scoring.queued_groups,
            servers,
            0.0,
            self.scoring.queued_bytes,
            draining,
        )

    async def steer(self, policy: PolicyState, is_paused: bool) -> None:
        self._servers.policy = policy
        self._servers.set_paused(is_paused)

    async def prepare(self, update: Update) -> None:
        await self._rewards.prepare(update.laid_over(self._config))

    async def apply(self, update: Update) -> None:
        config = update.laid_over(self._config)
        await self._rewards.prepare(config)
        self._config, limits = config, config.rollout
        self._servers.set_limits(limits)
        if update.backends is not None:
            self._servers.replace(update.backends)
        self.services = dataclasses.replace(
            self.services, deadline_s=limits.deadline_s, max_turn_output_chars=limits.max_turn_output_chars
        )
        self._user_code.make_room(update.max_inflight)
        self._slots.resize(update.max_inflight)
        self.scoring.apply(config.scoring, update.scoring_version)
        self.on_room()

    def start(
        self, spec: GroupSpec, build: Callable[[GroupSpec, Route], Sequence[AnyRollout]] | None = None
    ) -> tuple[GroupRun, Coroutine[Any, Any, None]]:
        """With `build`, the rollouts are the caller's, and take no slot.

        They must use the spec that `build` is given, because their images are stored from that one.
        """
        if self._config.model.images:
            spec = msgspec.structs.replace(spec, images=ImageSpool(spec.images, self._config.server.data_dir))
        route = Route(self._servers, spec.n, spec.group_id, spec.traceparent)
        run = GroupRun(spec, route, list(spec.given))
        if missing := self._no_longer_configured(spec):
            run.stop("failed", f"{missing!r} was configured when the group was accepted, and is not now")
        try:
            rollouts = [] if missing or spec.given else list((build or self._rollouts_of)(spec, route))
        except Exception as error:  # it must end this group, not the caller that starts all groups
            return run, _raise(error)
        run.critical_path = functools.partial(slowest_path, [rollout.clock for rollout in rollouts])
        for rollout in rollouts:
            self._start_rollout(run, route, rollout, takes_slot=build is None)
        return run, self._complete(run, rollouts, time.perf_counter() - route.earlier_s)

    async def _close(self) -> None:
        self._rollout_tasks.cancel()
        if self._agents:  # so that commands' processes and folders are gone
            await self._rollout_tasks.wait(_CLOSING_GRACE_S)
        await self._detached.wait(_CLOSING_GRACE_S)
        self._detached.cancel()

    def _no_longer_configured(self, spec: GroupSpec) -> str | None:
        if spec.eval_only != self.model.eval_only and not spec.given:
            return "eval_only" if spec.eval_only else "training"
        if spec.agent and spec.agent not in self._agents:
            return spec.agent
        if spec.teacher and spec.teacher not in self._teachers:
            return spec.teacher
        return missing_name(spec, self._user_code)

    def _rollouts_of(self, spec: GroupSpec, route: Route) -> Sequence[AnyRollout]:
        return rollouts_of(spec, route, self.model, self._user_code, self.services)

    def _start_rollout(self, run: GroupRun, route: Route, rollout: AnyRollout, takes_slot: bool) -> None:
        def ended(_: object) -> None:  # a callback, because a task can be cancelled before it has begun
            self._unfinished_rollouts -= takes_slot
            route.rollout_ended()
            rollout.clock.end()
            run.met_outage |= rollout.met_outage
            completion = rollout.completion
            reasons = tuple(turn.start_reason for turn in completion.turns if turn.start_reason)
            self._emit(
                RolloutEnded(
                    completion.stop_reason,
                    completion.total_duration_s,
                    reasons.count("template"),
                    completion.timing,
                    reasons if run.spec.agent else (),
                )
            )
            self.on_room()

        self._unfinished_rollouts += takes_slot
        run.completions.append(rollout.completion)
        running = self._roll_out(rollout) if takes_slot else rollout.run()
        run.tasks.append(self._rollout_tasks.start(running, "a rollout"))
        run.tasks[-1].add_done_callback(ended)

    async def _roll_out(self, rollout: AnyRollout) -> None:
        room = rollout.room() if isinstance(rollout, AgentRollout) else contextlib.nullcontext()
        async with room:
            await self._slots.acquire()
            self._running_rollouts += 1
            try:
                await rollout.run()
            finally:
                self._running_rollouts -= 1
                self._slots.release()

    async def _complete(self, run: GroupRun, rollouts: list[AnyRollout], started_at: float) -> None:
        await asyncio.gather(*run.tasks, return_exceptions=True)
        run.generation_s = time.perf_counter() - started_at
        if run.fate is None:
            # A task, so that `run.stop` can cancel it. What it raises is handed on to the caller.
            run.tasks = [asyncio.create_task(self.scoring.score(run, self._own_scores(run.spec, rollouts)))]
            rollouts.clear()  # their prompts and environments are not needed any more
            (outcome,) = await asyncio.gather(*run.tasks, return_exceptions=True)
            run.begin_step(None)
            if isinstance(outcome, Exception):
                raise outcome

    def _own_scores(self, spec: GroupSpec, rollouts: list[AnyRollout]) -> dict[str, list[Score]]:
        names = []
        if spec.environment and self._user_code.toolbox.environments[spec.environment].gives_reward:
            names.append(spec.environment)
        if spec.agent and self._agents[spec.agent].gives_reward:
            names.append(spec.agent)
        return {name: [item.own_score for item in rollouts] for name in names}
