"""An HTTP connection whose replies have a send deadline, and share one limit on unsent bytes."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rollout_worker.clock import Timer
from rollout_worker.logs import RareWarnings

logger = logging.getLogger(__name__)

# How long a client may leave a reply unread. It starts again whenever the client takes more.
SEND_TIMEOUT_S = 60.0
MAX_UNSENT_BYTES = 256 * 2**20
_WRITE_BYTES = 2**18


class BrokenReply(Exception):
    """A reply cannot be sent whole. `send` raises it; an application may too, to close the connection."""


class UnsentReplies:
    """The bodies that one server's clients have yet to take. Beyond the limit, the stalest is dropped."""

    def __init__(self) -> None:
        self.warnings = RareWarnings(logger)
        self._sizes: dict[Connection, int] = {}  # the least recent progress first
        self._total_bytes = 0

    @contextlib.contextmanager
    def waiting(self, connection: "Connection", size_bytes: int) -> Iterator[None]:
        self._sizes[connection] = size_bytes
        self._total_bytes += size_bytes
        while self._total_bytes > MAX_UNSENT_BYTES and (stalest := next(iter(self._sizes))) is not connection:
            self._total_bytes -= self._sizes.pop(stalest)
            stalest.drop(f"over {MAX_UNSENT_BYTES // 2**20} MiB of replies were unread")
        try:
            yield
        finally:
            self._total_bytes -= self._sizes.pop(connection, 0)


class Connection(HttpToolsProtocol):
    """uvicorn's connection, which by itself waits for a reader for ever and hides that one has left."""

    def __init__(self, unsent: UnsentReplies, **options: Any) -> None:
        super().__init__(**options)
        # uvicorn logs paths whenever its logger has a handler, and a path may hold a key.
        self.access_log = False
        self._unsent = unsent
        self._application: ASGIApp = self.app
        self.app = self._answer
        self._deadline: Timer | None = None
        self._is_lost = asyncio.Event()

    def pause_writing(self) -> None:
        super().pause_writing()
        why = f"it read nothing for {SEND_TIMEOUT_S:g} s"
        self._deadline = Timer(SEND_TIMEOUT_S, lambda: self.drop(why))

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._deadline:
            self._deadline.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()
        self._is_lost.set()

    def drop(self, why: str) -> None:
        self._unsent.warnings.warn("dropped", "a reply to %s was broken off: %s", self.client, why)
        self.transport.abort()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._application(scope, receive, lambda message: self._send(send, message))
        except BrokenReply:
            if not self._is_lost.is_set():
                self.transport.abort()
            await self._is_lost.wait()

    async def _send(self, send: Send, message: Message) -> None:
        """Never raises after the last write: a client may have read all of it, and closed."""
        if message["type"] != "http.response.body":
            await send(message)
            return
        body, has_more = message.get("body", b""), message.get("more_body", False)
        for start in range(0, len(body) or 1, _WRITE_BYTES):
            if self.flow.write_paused:
                with self._unsent.waiting(self, len(body)):
                    await self.flow.drain()
            if self.transport.is_closing():
                raise BrokenReply
            end = start + _WRITE_BYTES
            await send({**message, "body": body[start:end], "more_body": has_more or end < len(body)})
