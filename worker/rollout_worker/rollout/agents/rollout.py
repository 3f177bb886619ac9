"""A rollout that an agent plays, and how its end is judged. The same rules hold for each kind of agent."""

import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol

from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.route import Route
from rollout_worker.clock import RunningTimeout
from rollout_worker.config.agents import AgentConfig
from rollout_worker.failures import CallError, Failure, FailureKind
from rollout_worker.rollout.agents.report import Report, without_secrets
from rollout_worker.rollout.base import BaseRollout, RolloutServices
from rollout_worker.rollout.model import Model
from rollout_worker.rollout.session.agent import AgentSession
from rollout_worker.rollout.session.calls import CallHandler
from rollout_worker.rollout.session.journal import Journal
from rollout_worker.timing import RolloutClock

_NO_CALL = "it got no answer from the model; it must call base_url with api_key"


class Listener(Protocol):
    """The gateway, as agents need it. `url` has no `/v1`."""

    @property
    def url(self) -> str: ...

    def admit(self, handler: CallHandler) -> AbstractContextManager[str]: ...


class Agent(Protocol):
    """One configured agent, of any kind."""

    @property
    def config(self) -> AgentConfig: ...

    def room(self, rollout: "AgentRollout") -> AbstractAsyncContextManager[object]:
        """Held around the rollout. The wait for it takes no slot, and is outside the deadline."""

    async def play(self, rollout: "AgentRollout") -> Report:
        """Raises `CallError` for a failure that cannot be the model's."""


class JudgedRollout(BaseRollout):
    """One rollout whose loop is an agent's. `completion` keeps what was recorded before a cancellation."""

    def __init__(
        self,
        spec: GroupSpec,
        route: Route,
        index: int,
        config: AgentConfig,
        model: Model,
        services: RolloutServices,
    ) -> None:
        super().__init__(spec, [], RolloutClock(), services)
        self.route, self.index = route, index
        self._config, self._model = config, model
        self._limit_s = config.timeout_s or services.deadline_s
        self._session: AgentSession | None = None

    def new_session(self, journal: Journal | None = None) -> AgentSession:
        """Begin an attempt. The rollout is judged by its last."""
        services = self._services
        self._session = self._model.agent_session(
            self.spec, self.route, self.index, self.clock, services.emit, services.keeps_reasoning, journal
        )
        return self._session

    def can_be_scored(self, crash: str | None) -> bool:
        """Whether the model answered, and nothing failed that is not its own doing."""
        session = self._session
        if session is None or session.failure or not self.completion.turns:
            return False
        return crash is None or session.limit is not None or self._config.crash_is_model_fault

    def judge(self, report: Report) -> None:
        """End the rollout as its agent and its last session say."""
        session, completion, redact = self._session, self.completion, self._services.redact
        completion.agent_result = without_secrets(report.result, redact)
        if session and self.can_be_scored(report.crash):
            completion.metrics = without_secrets(report.metrics, redact)
            is_unfinished = report.crash is not None and report.reward is None
            self.own_score = self._config.unfinished_reward if is_unfinished else report.reward
            if is_unfinished and self.own_score is None and not self.spec.rewards:
                self._warn_of_no_reward(session.limit or "a crash")
            if report.crash and not session.limit:
                completion.info = {"crash": redact(report.crash)}
            self._stop(session.stop_reason)
        elif session and session.limit and not session.failure:
            self._stop(session.limit, "the agent's first call does not fit the model's context")
        else:
            self.fail("raised" if report.crash else "bad_result", report.crash or _NO_CALL)

    def fail(self, kind: FailureKind, problem: str) -> None:
        """A failed call explains whatever the agent did next, so it is what the record names."""
        if self._session and self._session.failure:
            self.met_outage = self._session.met_outage
            return self._stop("error", self._session.failure)
        message = f"agent {self.spec.agent}: {problem}"
        self._report(str(self.spec.agent), Failure(kind, message))
        return self._stop("timeout" if kind == "timeout" else "error", message)

    def _warn_of_no_reward(self, ending: str) -> None:
        """Otherwise nothing would show that the model is never taught to avoid this ending."""
        name = self.spec.agent
        advice = f"set agents.{name}.unfinished_reward to what it should earn"
        self._services.warnings.warn(
            (str(name), "unfinished"),
            "a rollout is left unscored: %s",
            f"agent {name} ended at {ending} and gave no reward; {advice}",
        )

    def _time_out(self) -> None:
        key = f"agents.{self.spec.agent}.timeout_s" if self._config.timeout_s else "rollout.deadline_s"
        late, problems = f"{key} = {self._limit_s:g}", self._services.server_problems()
        self.fail("timeout", f"not finished within {late}" + (f" ({problems})" if problems else ""))


class AgentRollout(JudgedRollout):
    """A rollout whose agent the worker runs itself, in one attempt."""

    def __init__(
        self, spec: GroupSpec, route: Route, index: int, agent: Agent, model: Model, services: RolloutServices
    ) -> None:
        super().__init__(spec, route, index, agent.config, model, services)
        self._agent = agent

    def room(self) -> AbstractAsyncContextManager[object]:
        return self._agent.room(self)

    @contextlib.asynccontextmanager
    async def taking_calls(self, gateway: Listener) -> AsyncIterator[str]:
        """An attempt that lasts as long as the block, and its key."""
        session = self.new_session()
        async with session.running(self.completion):
            with gateway.admit(session) as key:
                yield key

    async def run(self) -> None:
        """Fill in `completion`. Only cancellation is raised."""
        with self._running():
            try:
                async with RunningTimeout(self._limit_s, self._services.unavailable_s):
                    report = await self._agent.play(self)
                self.judge(report)
            except TimeoutError:
                self._time_out()
            except CallError as error:
                self.fail(error.kind, str(error))
