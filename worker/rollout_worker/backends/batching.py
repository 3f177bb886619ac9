"""Has the replies of slow calls read together.

With thousands of slow calls open, replies come one by one. Each would wake the process, and find the
processor's caches cold. So the event loop stops watching those connections, and they are looked at in rounds.
"""

import asyncio
import itertools
import selectors
import time

import aiohttp
from aiohttp.connector import Connection

# With fewer calls open, too few replies come between two rounds to make a batch.
_LEAST_OPEN_CALLS = 1024
_ROUND_S = 0.2
# A call is left to the rounds only once the wait for one is small beside its own time.
_SLOW_CALL_S = 5.0


class ReplyBatches:
    def __init__(self) -> None:
        self._watched_since: dict[asyncio.Transport, float] = {}  # by the event loop; the oldest is first
        self._parked_fds: dict[asyncio.Transport, int] = {}
        self._selector = selectors.DefaultSelector()
        self._timer: asyncio.Handle | None = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for transport in list(self._parked_fds):
            self._unpark(transport)
        self._selector.close()

    def response_class(self) -> type[aiohttp.ClientResponse]:
        """For the session whose calls are to be batched."""
        batches = self

        class Response(aiohttp.ClientResponse):
            async def start(self, connection: Connection) -> aiohttp.ClientResponse:
                transport = connection.transport
                # Under TLS the event loop goes on emptying a paused socket, so a round would miss the reply.
                if transport is None or self.url.scheme == "https":
                    return await super().start(connection)
                batches._add(transport)
                try:
                    return await super().start(connection)
                finally:
                    batches._remove(transport)

        return Response

    def _add(self, transport: asyncio.Transport) -> None:
        self._watched_since[transport] = time.monotonic()
        if self._timer is None:
            self._plan_round()

    def _remove(self, transport: asyncio.Transport) -> None:
        self._watched_since.pop(transport, None)
        if transport in self._parked_fds:
            self._unpark(transport)

    def _is_crowded(self) -> bool:
        return len(self._watched_since) + len(self._parked_fds) >= _LEAST_OPEN_CALLS

    def _plan_round(self) -> None:
        is_needed = self._parked_fds or self._is_crowded()
        self._timer = asyncio.get_running_loop().call_later(_ROUND_S, self._round) if is_needed else None

    def _round(self) -> None:
        self._plan_round()
        if self._is_crowded():
            latest = time.monotonic() - _SLOW_CALL_S
            slow = itertools.takewhile(lambda call: call[1] <= latest, self._watched_since.items())
            for transport, _ in list(slow):
                self._park(transport)
        for key, _ in self._selector.select(0):
            self._unpark(key.data)

    def _park(self, transport: asyncio.Transport) -> None:
        del self._watched_since[transport]
        if not transport.is_closing():
            fd = transport.get_extra_info("socket").fileno()
            self._selector.register(fd, selectors.EVENT_READ, transport)
            self._parked_fds[transport] = fd
            transport.pause_reading()

    def _unpark(self, transport: asyncio.Transport) -> None:
        self._selector.unregister(self._parked_fds.pop(transport))
        if not transport.is_closing():
            transport.resume_reading()
