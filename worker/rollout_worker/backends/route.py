"""Sends one group's calls to model servers. This is the only layer that retries.

A failed call counts against its group only if the server could serve the policy all along.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from rollout_metrics.calls import Payload
from rollout_metrics.events import MAX_ERROR_CHARS, ModelCalled
from rollout_schemas.records import TurnRecord
from rollout_worker.backends.crashes import CRASHES_TO_FAIL, Suspicion, Uptime
from rollout_worker.backends.exchange import BackendError, Exchange, Generation, Target
from rollout_worker.backends.pool import OtherWeights, ServerPool
from rollout_worker.backends.server import Server
from rollout_worker.backends.transport import LARGE_REPLY_BYTES
from rollout_worker.backends.turn_calls import TurnCalls
from rollout_worker.backoff import Backoff
from rollout_worker.timing import RolloutClock, Span

_RETRY_BACKOFF = Backoff(first_s=0.1, longest_s=10)
_SERVER_FAULTS = ("connection", "timeout", "server_error")


def _may_refuse_vllm_fields(server: Server, error: BackendError) -> bool:
    """Whether to try without them. Chat APIs word that refusal in many ways, and training needs them."""
    if server.config.kind == "chat":
        return server.config.eval_only and error.status in (400, 422) and not error.by_model
    return server.config.kind == "responses" and error.kind == "wrong_dialect"


class Route:
    """One group's calls. They stay on one server and rank, for its prefix cache, while that server is up.

    It counts each token that the group is sent, and knows the versions that they are or may be from.
    """

    def __init__(
        self, pool: ServerPool, rollouts: int, group_id: str = "", traceparent: str | None = None
    ) -> None:
        self.tokens = 0
        self.earlier_s = 0.0  # the age of the oldest turn that it adopted
        self._group_id, self._traceparent = group_id, traceparent
        self._pool = pool
        self._rollouts = rollouts
        self._server: Server | None = None
        self._rank = 0
        self._suspicion = Suspicion()
        self._versions: set[int] = set()
        self._dispatched: Counter[int] = Counter()

    def versions(self) -> set[int]:
        return self._versions | {version for version, calls in self._dispatched.items() if calls}

    def adopt(self, turn: TurnRecord) -> None:
        """Count a turn that was sampled before a restart."""
        self.tokens += len(turn.generation_ids)
        self._versions.update(span.version for span in turn.policy_spans)
        if turn.started_at:
            self.earlier_s = max(self.earlier_s, time.time() - turn.started_at)

    async def is_paused(self) -> bool:
        """Whether its server says that it is paused. In mode `keep`, an open call shows no sign of that."""
        try:
            return self._server is not None and await self._server.is_paused()
        except BackendError:
            return False

    def rollout_ended(self) -> None:
        self._rollouts -= 1
        if self._server:
            self._server.rank_loads[self._rank] -= 1

    async def context(self, clock: RolloutClock) -> int | None:
        """The context size of the server that the next call goes to. It waits as a call does."""
        if not (server := self._ready_server()):
            with Span(clock, "server_wait"):
                server = await self._find_server()
        return self._pool.target(server, self._rank).max_context

    async def call(self, prepare: Callable[[Target], Exchange], calls: TurnCalls) -> Generation:
        """`prepare` runs for each attempt, because the server and the policy can change in between."""
        pool, retries, call = self._pool, 0, object()
        refused_vllm_fields: Server | None = None
        refused_sampling: Server | None = None
        was_refused_model: set[str] = set()
        while True:
            if not (server := self._ready_server()):
                with calls.waiting():
                    server = await self._find_server()
            target = pool.target(server, self._rank)
            if server is refused_vllm_fields:
                target = msgspec.structs.replace(target, takes_vllm_fields=False)
            if server is refused_sampling:
                target = msgspec.structs.replace(target, takes_sampling=False)
            exchange, uptime = prepare(target), server.uptime
            try:
                generation = await self._attempt(server, exchange, calls)
            except BackendError as error:
                with calls.waiting():
                    if target.takes_vllm_fields and _may_refuse_vllm_fields(server, error):
                        refused_vllm_fields = server
                    elif error.refuses_sampling and target.takes_sampling and server.config.eval_only:
                        refused_sampling = server
                    elif await self._is_servers_fault(server, error, target.model, uptime):
                        if error.kind in _SERVER_FAULTS:
                            if error.was_sent:
                                self._suspicion.call_lost(call, uptime)
                            await self._hold_if_suspect(server)
                    elif error.lacks_model and target.model not in was_refused_model:
                        was_refused_model.add(target.model)  # it may have been loaded between call and probe
                    else:
                        if error.context_tokens and not error.excess_tokens:
                            error.excess_tokens = max(0, exchange.asked_tokens - error.context_tokens)
                        retries = await self._after_failure(server, error, retries)
                continue
            # Only now is it certain: an error that merely quotes the request must not change later calls.
            if server is refused_vllm_fields:
                server.takes_vllm_fields = False
            if server is refused_sampling:
                server.takes_sampling = False
            uptime.has_answered = True
            self._suspicion.call_answered(call)
            return generation

    async def _hold_if_suspect(self, server: Server) -> None:
        """`server` has died. Raise if this group is what kills servers."""
        if self._suspicion.hold_s:
            await self._find_server()
            await asyncio.sleep(self._suspicion.hold_s)
        # Only now, when every other call that was lost with this one has been noted.
        if self._suspicion.is_proven():
            problem = (
                f"it went down {CRASHES_TO_FAIL} more times as this group's call was sent again, and served "
                "others in between, so the call is taken to crash it; see the server's log"
            )
            raise BackendError("server_error", problem, server=server.name) from None

    async def _is_servers_fault(
        self, server: Server, error: BackendError, model: str, uptime: Uptime
    ) -> bool:
        """Whether the server could not serve the call. `uptime` is as when the call was sent."""
        if error.is_open_circuit:
            server.warn_once(error.problem)
        if error.asks_for_wait or not error.was_sent:
            server.take_out("busy" if error.asks_for_wait else "down", str(error), error.retry_after_s)
            return True
        if error.lacks_model or error.status == 404:
            if model != self._pool.target(server).model:
                return True  # the policy has moved on, and the old adapter is gone
            if server.probe.is_about_model(error, model):
                server.probe.refused_model = model
        elif error.kind not in _SERVER_FAULTS:
            return isinstance(error, OtherWeights)
        if server.state != "down" and server.uptime is uptime:
            await asyncio.wait([server.check()])
        return server.state == "down" or server.uptime is not uptime

    async def _after_failure(self, server: Server, error: BackendError, retries: int) -> int:
        """Raise, or make ready for another attempt and return the retries used so far."""
        pool, max_retries = self._pool, self._pool.max_retries
        other = pool.least_loaded(but=server)
        # A wrong key or route, or a spent quota, can be one server's alone.
        is_refused_here = error.status in (401, 403, 404, 429) and other is not None
        is_faulty = error.kind in _SERVER_FAULTS or is_refused_here
        if is_faulty:
            server.failed_for(id(self))
        if not (is_faulty or error.kind == "aborted") or retries == max_retries:
            tries = f" (tried {retries + 1} times)" if retries else ""
            raise BackendError(
                error.kind,
                error.problem + tries,
                status=error.status,
                excess_tokens=error.excess_tokens,
                server=server.name,
            ) from None
        # One quick failure is not worth the prefix cache. Beyond that, passing probes is no reason to stay.
        is_blip = error.kind in ("connection", "server_error") and retries == 0 and max_retries > 1
        if is_faulty and other and server is self._server and not (is_blip and server.state == "up"):
            self._move_to(other)
        await asyncio.sleep(_RETRY_BACKOFF.delay_s(retries))
        return retries + 1

    async def _find_server(self) -> Server:
        while not (server := self._ready_server()):
            await self._pool.wait_for_change()
        return server

    def _ready_server(self) -> Server | None:
        pool, own = self._pool, self._server
        if pool.is_paused:
            return None
        if own and own.state == "up":
            return own
        if (own and pool.has_just_paused(own)) or not (server := pool.least_loaded()):
            return None
        self._move_to(server)
        return server

    def _move_to(self, server: Server) -> None:
        if self._server:
            self._server.rank_loads[self._rank] -= self._rollouts
        self._server, self._rank = server, server.rank_loads.index(min(server.rank_loads))
        server.rank_loads[self._rank] += self._rollouts

    async def _attempt(self, server: Server, exchange: Exchange, calls: TurnCalls) -> Generation:
        pool = self._pool
        policy, was_labelled = pool.policy, pool.weights.was_labelled(server.name)
        version = policy.version
        if self._traceparent:
            exchange = exchange._replace(
                headers={**(exchange.headers or {}), "traceparent": self._traceparent}
            )
        event = ModelCalled(server.name, "cancelled", 0.0, 0, Payload() if pool.measures_traffic else None)
        event.group_id, event.is_retry = self._group_id, calls.attempts > 0
        span = Span(calls.clock, "generation", server.name)
        self._dispatched[version] += 1
        try:
            with span:
                try:
                    reply = await server.send(exchange, event.payload)
                    if len(reply) > LARGE_REPLY_BYTES:
                        await pool.large_replies.wait()
                    generation = exchange.read(reply)
                    pool.check_weights(server, generation, policy, was_labelled)
                except BackendError as error:
                    event.outcome, event.tokens = error.kind, error.tokens
                    if not (error.by_model or error.asks_for_wait):
                        event.error = pool.redact(error.problem)[:MAX_ERROR_CHARS]
                    span.part, span.name = "server_wait", ""
                    raise
                is_aborted = generation.finish_reason == "abort"
                event.outcome, event.tokens = "aborted" if is_aborted else "ok", generation.tokens
                if is_aborted and not generation.tokens:
                    span.part, span.name = "server_wait", ""
                else:
                    event.prompt_tokens, event.cached_tokens = (
                        generation.prompt_tokens,
                        generation.cached_tokens,
                    )
                    calls.backend = server.name
        finally:
            self._dispatched[version] -= 1
            self.tokens += event.tokens
            event.duration_s, event.waited_s = span.duration_s, calls.attempt_ended(span)
            pool.emit(event)
        server.succeeded()
        generation.policy_spans = pool.policy.spans(generation.server_spans, len(generation.ids), version)
        self._versions.update(policy_span.version for policy_span in generation.policy_spans)
        return generation
