"""The model servers of one executor: which can serve, and which is the least loaded."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from rollout_metrics.events import Emit
from rollout_worker.backends.exchange import BackendError, Generation, Target
from rollout_worker.backends.policy import PolicyState
from rollout_worker.backends.probe import Probe
from rollout_worker.backends.server import Server
from rollout_worker.backends.transport import Transport
from rollout_worker.backends.weights import WeightsCheck
from rollout_worker.background import BackgroundTasks
from rollout_worker.config import BackendConfig, Config, ModelConfig, RolloutConfig
from rollout_worker.logs import Redactor
from rollout_worker.turnstile import Turnstile

# A trainer pauses and resumes its servers at nearly the same time. Groups that moved within this time
# would all land on the last server to pause, or on the first to resume.
_SETTLE_S = 1.0


class OtherWeights(BackendError):
    """A reply that was not sampled by the policy's weights."""


class ServerPool:
    """The model servers of one executor, with the policy that they serve and whether calls are paused."""

    def __init__(
        self,
        backends: Sequence[BackendConfig],
        model: ModelConfig,
        rollout: RolloutConfig,
        weights: WeightsCheck,
        redact: Redactor,
        emit: Emit,
        measures_traffic: bool,
    ) -> None:
        self.emit, self.redact = emit, redact
        self.measures_traffic = measures_traffic
        self.max_retries = rollout.max_retries
        self.weights = weights
        self.is_paused = False
        self.large_replies = Turnstile()
        self._policy = PolicyState()
        self._is_steered = False
        self._model, self._rollout = model, rollout
        self.servers = [self._new_server(backend) for backend in backends]
        self.draining: list[Server] = []
        self._drains = BackgroundTasks()
        self._changed = asyncio.Event()
        self._turn = 0
        self._outage_since: float | None = time.monotonic()
        self._past_outages_s = 0.0

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, config: Config, backends: Sequence[BackendConfig], emit: Emit
    ) -> AsyncIterator["ServerPool"]:
        redact = Redactor(config.secrets)
        note_path = config.server.data_dir / "labelled-servers.json"
        weights = WeightsCheck(note_path, config.model.name, config.delivery.max_staleness)
        pool = cls(backends, config.model, config.rollout, weights, redact, emit, bool(config.traffic))
        try:
            await asyncio.gather(*(server.start() for server in pool.servers))
            yield pool
        finally:
            servers = [*pool.servers, *pool.draining]
            await pool._drains.close()
            await asyncio.gather(*(server.close() for server in servers))

    def set_limits(self, rollout: RolloutConfig) -> None:
        self._rollout, self.max_retries = rollout, rollout.max_retries
        for server in self.servers:
            server.transport.timeout_s = rollout.request_timeout_s

    def replace(self, backends: Sequence[BackendConfig]) -> None:
        """A server whose settings stay is not touched. A new one takes calls once it has passed a probe."""
        removed = {server.name: server for server in self.servers}
        self.servers, added = [], []
        for backend in backends:
            known = removed.get(backend.label)
            if known and dict(known.config) == dict(backend):
                self.servers.append(removed.pop(backend.label))
            else:
                added.append(self._new_server(backend))
        if added or removed:
            self.weights.expect_labels([item.name for item in self.servers], [item.name for item in added])
        self.servers += added
        for server in added:
            server.start_soon()
        for server in removed.values():
            server.retire()
            self.draining.append(server)
            self._drains.start(self._drain(server), f"draining {server.name}")
        self._wake()

    @property
    def policy(self) -> PolicyState:
        return self._policy

    @policy.setter
    def policy(self, policy: PolicyState) -> None:
        before, self._policy, self._is_steered = self._policy, policy, True
        if (before.version, before.model) != (policy.version, policy.model):
            for server in self.servers:
                server.check()

    def check_weights(
        self, server: Server, generation: Generation, policy: PolicyState, was_labelled: bool
    ) -> None:
        """If other weights than `policy`'s sampled `generation`, take the server out, and raise."""
        if not (labels := generation.labels()):
            return
        if problem := self.weights.problem(labels, policy, was_labelled):
            server.probe.doubts_weights = True
            server.take_out("down", problem)
            raise OtherWeights("protocol", problem, generation.tokens)
        if self._is_steered:  # else, as under `doctor`, version 0 says nothing about the run
            self.weights.observe(server.name, labels[-1], policy)

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._wake()

    def target(self, server: Server, rank: int = 0) -> Target:
        model = self._model
        limits = [limit for limit in (model.max_context, server.probe.max_context) if limit]
        return Target(
            kind=server.config.kind,
            model=self.policy.model or model.name,
            base_model=model.name,
            max_context=min(limits, default=None),
            cache_salt=self.policy.cache_salt if self._rollout.cache_salt else None,
            takes_vllm_fields=server.takes_vllm_fields,
            takes_sampling=server.takes_sampling,
            takes_seed=self._rollout.seeds,
            rank=rank if len(server.rank_loads) > 1 else None,
        )

    def least_loaded(self, but: Server | None = None) -> Server | None:
        """Ties go round in turn. While a server is busy, one that has only just come up is passed over."""
        self._turn = (self._turn + 1) % max(1, len(self.servers))
        rotated = self.servers[self._turn :] + self.servers[: self._turn]
        up = [server for server in rotated if server.state == "up" and server is not but]
        if any(server.state == "busy" for server in rotated):
            up = [server for server in up if server.up_since + _SETTLE_S <= time.monotonic()]
        now = time.monotonic()
        return min(
            up,
            key=lambda server: (server.avoided_until > now, server.load / len(server.rank_loads)),
            default=None,
        )

    def has_just_paused(self, server: Server) -> bool:
        return server.state == "busy" and time.monotonic() < server.busy_since + _SETTLE_S

    async def wait_for_change(self) -> None:
        """Nothing signals that a server has settled, so that is looked at often."""
        is_settling = not self.is_paused and any(server.state == "up" for server in self.servers)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_S / 4 if is_settling else None):
                await self._changed.wait()

    def unavailable_s(self) -> float:
        """The seconds up to now in which calls were paused, or every server was down."""
        since = self._outage_since
        return self._past_outages_s + (0.0 if since is None else time.monotonic() - since)

    def problems(self) -> str:
        return "; ".join(
            f"{server.name}: {server.problem}" for server in self.servers if server.state != "up"
        )

    def _new_server(self, backend: BackendConfig) -> Server:
        redact = self.redact.also(backend.api_key.get_secret_value()) if backend.api_key else self.redact
        transport = Transport(backend, self._rollout.request_timeout_s, redact)
        probe = Probe(backend, transport, self._model.name, self.weights, self._model.images)
        return Server(backend, transport, probe, redact, lambda: self._policy, self._wake)

    async def _drain(self, server: Server) -> None:
        await server.calls_ended()
        await server.close()
        self.draining.remove(server)

    def _wake(self) -> None:
        self._past_outages_s = self.unavailable_s()
        is_outage = self.is_paused or all(server.state == "down" for server in self.servers)
        self._outage_since = time.monotonic() if is_outage else None
        self._changed.set()
        self._changed = asyncio.Event()
