"""The worker's end of `bridge.py`. It runs in a workspace, so nothing that it starts outlives the worker."""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import Any

from rollout_worker.background import BackgroundTasks
from rollout_worker.clock import RunningTimeout
from rollout_worker.config.agents import AgentConfig
from rollout_worker.failures import CallError
from rollout_worker.isolation.workspace import Ending, Workspace
from rollout_worker.rollout.agents.command import how_it_failed, inherited_environ

_BRIDGE = Path(__file__).with_name("bridge.py")
_KEPT_OUTPUT_BYTES = 2**14
_MAX_REPLY_BYTES = 2**24
_START_TIMEOUT_S = 600.0
_POLL_S = 0.05
_CHECK_EVERY_S = 5.0
# An environment's own code can block its event loop. After so long it is taken to be stuck.
_SILENCE_S = 300.0
# How long a broken connection waits to learn how the process ended.
_ENDING_S = 15.0


class Bridge:
    """Runs the bridge for one agent's config. Every failure is a `CallError`."""

    def __init__(self, config: AgentConfig, folder: Path) -> None:
        assert config.verifiers
        self._settings, self._folder = config.verifiers, folder
        python = self._settings.python
        if not (python.is_file() and os.access(python, os.X_OK)):
            raise CallError(f"verifiers.python: {python} is no program", "bad_config")
        self._environ = inherited_environ(config) | config.env
        self._environ["PATH"] = os.pathsep.join([str(python.parent), self._environ.get("PATH", os.defpath)])

    async def run(self, workspace: Workspace, **job: object) -> Ending:
        settings, orders = self._settings, str(workspace.root / "orders.json")
        job |= settings.model_dump(mode="json", include={"taskset", "options"})
        return await workspace.run(
            # -P keeps the bridge's folder off the path, where our files could hide a module.
            [str(settings.python), "-P", str(_BRIDGE)],
            self._environ,
            files={orders: json.dumps(job | {"folder": str(self._folder)})},
            stdin=orders,
            kept_bytes=_KEPT_OUTPUT_BYTES,
        )


class BridgeProcess:
    """One run of the bridge as a server. It ends for good when it exits, loses a tool server or is stuck."""

    def __init__(self, bridge: Bridge, tasks: BackgroundTasks) -> None:
        self._bridge, self._socket = bridge, ""
        self._ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._life = tasks.start(self._live(), "running verifiers")

    @property
    def has_ended(self) -> bool:
        return self._life.done()

    async def started(self) -> None:
        either: list[asyncio.Future[Any]] = [self._ready, self._life]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.has_ended:
            raise CallError(self._ending(), "unavailable")

    async def ask(self, order: dict[str, Any]) -> dict[str, Any]:
        """If this is cancelled, so is the episode."""
        try:
            return await self._exchange(order)
        except (OSError, ValueError) as error:
            await asyncio.wait([self._life], timeout=_ENDING_S)
            problem = self._ending() if self.has_ended else f"verifiers gave no reply: {error}"
            raise CallError(problem, "process_ended") from None

    def _ending(self) -> str:
        return "the worker is stopping" if self._life.cancelled() else f"verifiers: {self._life.result()}"

    async def _exchange(self, order: dict[str, Any]) -> dict[str, Any]:
        reader, writer = await asyncio.open_unix_connection(self._socket, limit=_MAX_REPLY_BYTES)
        try:
            writer.write(json.dumps(order).encode() + b"\n")
            reply: dict[str, Any] = json.loads(await reader.readline())
            return reply
        finally:
            writer.transport.abort()

    async def _live(self) -> str:
        """Returns why it ended."""
        try:
            async with Workspace.open() as workspace:
                self._socket = str(workspace.root / "socket")
                ways = [asyncio.create_task(self._run(workspace)), asyncio.create_task(self._watch())]
                try:
                    done, _ = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
                    return done.pop().result()
                finally:
                    for task in ways:
                        task.cancel()
                    await asyncio.wait(ways)
        except CallError as error:
            return str(error)

    async def _run(self, workspace: Workspace) -> str:
        return how_it_failed(await self._bridge.run(workspace, socket=self._socket))

    async def _watch(self) -> str:
        limit_s = _START_TIMEOUT_S
        try:
            while not (problem := (await self._health(limit_s)).get("error")):
                if not self._ready.done():
                    self._ready.set_result(None)
                await asyncio.sleep(_CHECK_EVERY_S)
                limit_s = _SILENCE_S
        except TimeoutError:
            return f"it gave no answer for {limit_s:g} s"
        return str(problem)

    async def _health(self, limit_s: float) -> dict[str, Any]:
        async with RunningTimeout(limit_s):
            while True:
                with contextlib.suppress(OSError, ValueError):  # it is starting, or ending
                    return await self._exchange({})
                await asyncio.sleep(_POLL_S)
