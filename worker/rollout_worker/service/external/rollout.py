"""A rollout that an external agent plays, in one or more sessions."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec, TypeVar

import msgspec

from rollout_schemas import from_json
from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.route import Route
from rollout_worker.clock import RunningTimeout
from rollout_worker.config.agents import AgentConfig
from rollout_worker.errors import Refusal
from rollout_worker.gateway.listener import Gateway
from rollout_worker.rollout.agents.report import Report
from rollout_worker.rollout.agents.rollout import JudgedRollout
from rollout_worker.rollout.base import RolloutServices
from rollout_worker.rollout.model import Model
from rollout_worker.rollout.session.agent import AgentSession
from rollout_worker.service.external.claim import Claim, Finish, RenewingHandler
from rollout_worker.service.external.offers import Offer
from rollout_worker.service.external.sessions import Sessions
from rollout_worker.store import sessions
from rollout_worker.store.database import STORE_RETRY_S, Database, Transaction
from rollout_worker.store.sessions import Ending, StoredSession, Ticket
from rollout_worker.timing import RolloutClock, Span

P = ParamSpec("P")
T = TypeVar("T")

# A task that kills each agent that takes it must not go round for ever.
MAX_EXPIRIES = 5


@dataclass(frozen=True)
class ExternalServices:
    """What external rollouts share."""

    sessions: Sessions
    store: Database
    gateway: Gateway
    model: Model
    rollouts: RolloutServices


class ExternalRollout(JudgedRollout):
    """It is offered until a session finishes or meets the deadline. Each session has a deadline of its own.

    `stored` holds its sessions from before a restart. Their tokens and versions are on the route once this is
    built, and an open one takes calls as soon as `run` has had its first step. Cancelling it stores nothing.
    """

    def __init__(
        self,
        spec: GroupSpec,
        route: Route,
        index: int,
        config: AgentConfig,
        services: ExternalServices,
        stored: Sequence[StoredSession],
    ) -> None:
        super().__init__(spec, route, index, config, services.model, services.rollouts)
        self._shared, self._has_started = services, False
        self._expiries = sum(item.ending == "expired" and bool(item.entries) for item in stored)
        self._expired = [self._restore_expired(item) for item in stored if item.ending == "expired"]
        self._resume: Callable[[], Awaitable[bool]] | None = None
        for ticket, ending, report, entries in (item for item in stored if item.ending != "expired"):
            (session := self._begin(ticket.session_id)).restore(entries)
            if ending:
                self._resume = functools.partial(self._conclude_again, session, ending, report)
            else:
                self._resume = functools.partial(self._serve_again, session, ticket, bool(entries))

    async def run(self) -> None:
        """Fill in `completion`. Only cancellation is raised."""
        try:
            while self._expired:
                await self._take_turns_of(self._expired.pop(0))
                self._discard_turns()
            resume, self._resume = self._resume, None
            is_over = resume is not None and await resume()
            while not is_over:
                is_over = await self._offer()
        finally:
            self._start_clock()
            self.completion.total_duration_s, self.completion.timing = self.clock.timing()

    async def _conclude_again(self, session: AgentSession, ending: Ending, report: bytes | None) -> bool:
        self._start_clock()
        await self._take_turns_of(session)
        return self._conclude(ending, report)

    async def _serve_again(self, session: AgentSession, ticket: Ticket, has_called: bool) -> bool:
        self._start_clock()
        claim = Claim(ticket, is_restored=True, is_in_doubt=not has_called)
        with self._shared.sessions.offering(Offer(self.spec, self.index), restored=claim):
            return await self._serve(session, claim)

    async def _offer(self) -> bool:
        """Return whether the rollout is over."""
        if self._expiries >= MAX_EXPIRIES:
            self.fail("process_ended", f"{MAX_EXPIRIES} sessions of this rollout have expired")
            return True
        offer, is_again = Offer(self.spec, self.index), self._has_started
        with self._shared.sessions.offering(offer, is_first=is_again):
            with Span(self.clock, "agent") if is_again else contextlib.nullcontext():
                await offer.answered.wait()
            if offer.claim is None:
                limit = f"agents.{self.spec.agent}.claim_timeout_s = {self._config.claim_timeout_s:g}"
                self.fail("timeout", f"nothing claimed its sessions within {limit}; start the agent")
                return True
            self._start_clock()
            return await self._serve(self._begin(offer.claim.ticket.session_id), offer.claim)

    async def _serve(self, session: AgentSession, claim: Claim) -> bool:
        """Take calls until the claim ends. Return whether the rollout is over."""
        ending: Ending
        async with session.running(self.completion):
            with self._shared.gateway.admit_digest(RenewingHandler(session, claim), claim.ticket.key_digest):
                try:
                    async with RunningTimeout(self._limit_s, self._services.unavailable_s):
                        ending = await claim.ended
                except TimeoutError:
                    ending = "expired" if claim.is_in_doubt else "timeout"
        self._expiries += ending == "expired" and not claim.is_in_doubt
        return self._conclude(ending, await self._stored(sessions.end, claim.ticket.session_id, ending))

    def _conclude(self, ending: Ending, report: bytes | None) -> bool:
        if report:
            self._judge_finish(from_json(report, Finish))
        elif ending == "timeout":
            self._time_out()
        else:
            self._discard_turns()
            self._session = None
            return False
        return True

    def _judge_finish(self, finish: Finish) -> None:
        """An error that the worker's absence may have caused is never the model's fault."""
        if finish.error and finish.may_be_cut_off and self._session and not self._session.limit:
            self.fail("unavailable", f"{finish.error} (it made no call since the worker restarted)")
        else:
            self.judge(Report(finish.reward, finish.metrics, finish.result, finish.error))

    def _begin(self, session_id: str) -> AgentSession:
        return self.new_session(functools.partial(self._journal, session_id))

    async def _journal(self, session_id: str, entry: bytes) -> None:
        if not await self._stored(sessions.append, session_id, entry):
            await asyncio.Future()  # a finish came first: no reply may go out, and the session is closing

    async def _stored(
        self, operation: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """A full disk holds the agent's call, as it holds a finished group, until room is made."""
        while True:
            with contextlib.suppress(Refusal):
                return await self._shared.store.run(operation, *args, **kwargs)
            await asyncio.sleep(STORE_RETRY_S)

    def _restore_expired(self, stored: StoredSession) -> AgentSession:
        session = self._model.agent_session(
            self.spec, self.route, self.index, RolloutClock(), self._services.emit
        )
        session.restore(stored.entries)
        return session

    async def _take_turns_of(self, session: AgentSession) -> None:
        async with session.running(self.completion):
            pass

    def _discard_turns(self) -> None:
        completion = self.completion
        turns = (*completion.discarded_turns, *completion.turns)
        completion.discarded_turns = [msgspec.structs.replace(turn, parent=None) for turn in turns]
        completion.turns, completion.last_turn, completion.prompt = [], None, None

    def _start_clock(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.clock.start()
            self.completion.started_at = self.clock.started_at
