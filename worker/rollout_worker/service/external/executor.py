"""Keeps external agents' groups in the worker's own process, which has the store and the gateway's port.

That holds under Ray too, and after any number of crashes.
"""

import dataclasses
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from rollout_schemas.spec import GroupSpec
from rollout_worker.backends.policy import PolicyState
from rollout_worker.backends.route import Route
from rollout_worker.config import Config
from rollout_worker.config.live import Update
from rollout_worker.executors.local import LocalExecutor
from rollout_worker.executors.protocol import Executor, GroupRun, Load, draining_in, rollouts_on
from rollout_worker.service.external.rollout import ExternalRollout, ExternalServices
from rollout_worker.service.external.sessions import Sessions
from rollout_worker.store.database import Database
from rollout_worker.store.sessions import StoredSession


class ExternalExecutor:
    """The `Executor` that runs external agents' groups on `here`, and hands all others to `others`.

    A rollout takes a slot only while it is claimed. `is_apart` says that `here` is no part of `others`.
    """

    def __init__(
        self,
        config: Config,
        store: Database,
        here: LocalExecutor,
        others: Executor,
        is_apart: bool,
    ) -> None:
        gateway = here.gateway
        assert gateway
        self.on_room: Callable[[], None] = lambda: None
        self.catalog = others.catalog
        self.sessions = Sessions(config, store, gateway.url, self._is_held)
        self._agents, self._gateway = config.agents, gateway
        self._here, self._others, self._is_apart = here, others, is_apart
        self._services = ExternalServices(self.sessions, store, gateway, here.model, here.services)
        self._is_paused = False
        others.on_room = self.sessions.on_room = self._has_room
        if is_apart:
            here.on_room = self._has_room

    @property
    def free_slots(self) -> int:
        return self._others.free_slots - self.sessions.open_count

    def load(self) -> Load:
        load = self._others.load()
        if self._is_apart:
            own = self._here.load()
            servers = {
                name: view._replace(rollouts=rollouts_on(name, [load, own]))
                for name, view in load.servers.items()
            }
            load = load._replace(
                groups_to_score=load.groups_to_score + own.groups_to_score,
                servers=servers,
                draining=draining_in([load, own]),
            )
        return load._replace(inflight=load.inflight + self.sessions.open_count)

    def unready_reason(self) -> str | None:
        return self._others.unready_reason()

    def stats(self) -> dict[str, Any]:
        return self._others.stats()

    def takes(self, spec: GroupSpec) -> bool:
        return self.sessions.is_external(spec.agent)

    def start(
        self, spec: GroupSpec, is_suspect: bool, stored: Sequence[StoredSession] = ()
    ) -> tuple[GroupRun, Coroutine[Any, Any, None]]:
        """With `stored`, the group goes on from those sessions."""
        if not self.takes(spec):
            return self._others.start(spec, is_suspect)
        return self._here.start(spec, functools.partial(self._rollouts, stored))

    async def steer(self, policy: PolicyState, is_paused: bool) -> None:
        self._is_paused = is_paused
        if self._is_apart:
            await self._here.steer(policy, is_paused)
        await self._others.steer(policy, is_paused)
        self.sessions.review()

    async def prepare(self, update: Update) -> None:
        if self._is_apart:
            await self._here.prepare(update)
        await self._others.prepare(update)

    async def apply(self, update: Update) -> None:
        if self._is_apart:
            await self._here.apply(update)
        await self._others.apply(update)
        self._services = dataclasses.replace(self._services, rollouts=self._here.services)
        self.sessions.max_open = update.max_inflight
        self.sessions.review()

    def restored(self) -> None:
        """All stored sessions take calls again, so any other key is dead."""
        self._gateway.restored()

    def stop(self) -> None:
        """The sessions are about to close until the next start, so agents must be told to try again."""
        self.sessions.stop()
        self._gateway.stopping()

    def _rollouts(
        self, stored: Sequence[StoredSession], spec: GroupSpec, route: Route
    ) -> list[ExternalRollout]:
        by_index: list[list[StoredSession]] = [[] for _ in range(spec.n)]
        for session in stored:
            by_index[session.ticket.completion_index].append(session)
        config = self._agents[str(spec.agent)]
        return [
            ExternalRollout(spec, route, index, config, self._services, sessions)
            for index, sessions in enumerate(by_index)
        ]

    def _is_held(self) -> bool:
        return self._is_paused or self._here.scoring.is_behind

    def _has_room(self) -> None:
        self.sessions.review()
        self.on_room()
