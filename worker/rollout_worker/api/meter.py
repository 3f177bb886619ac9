"""Measures the trainer's calls as they pass through the server, and compresses their replies."""

import time
from collections.abc import Callable
from concurrent.futures import Executor
from urllib.parse import parse_qs

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout_metrics.calls import Payload
from rollout_worker.api.compression import accepts_gzip, compressed

ROUTES = ("submit", "wait", "score", "lease", "ack", "read", "samples")
_SCOPE_KEY = "rollout_worker.reading"
# The server takes one piece of any size at once. With several, a slow reader's time is seen.
_PIECE_BYTES = 2**20


class Reading:
    """What is known of one call. Its duration leaves out the time for which it waited for groups."""

    def __init__(self, route: str | None) -> None:
        self.route = route
        self.payload = Payload()
        self.groups = 0
        self.status = 500
        self._started_at = self._body_ended_at = time.perf_counter()
        self._waited_s = 0.0
        self._has_body = False

    @staticmethod
    def of(scope: Scope) -> "Reading | None":
        return scope.get(_SCOPE_KEY)

    @property
    def duration_s(self) -> float:
        return time.perf_counter() - self._started_at - self._waited_s

    def has_groups(self) -> None:
        """The reply is about to be made. Only the first call counts."""
        if self.route == "wait" and not self._waited_s:
            self._waited_until_now()

    async def receive(self, receive: Receive) -> Message:
        # A long poll looks whether its caller has left each time that it wakes, and then goes to the store.
        if self._has_body:
            self._waited_until_now()
        message = await receive()
        if message["type"] == "http.request" and not self._has_body:
            self.payload.request_wire_bytes += len(message.get("body", b""))
            self.payload.request_bytes = self.payload.request_wire_bytes  # until it is inflated
            self._has_body = not message.get("more_body")
            self._body_ended_at = time.perf_counter()
        return message

    def _waited_until_now(self) -> None:
        self._waited_s = time.perf_counter() - self._body_ended_at


class Meter:
    """With `compressors`, replies are compressed on those threads."""

    def __init__(self, app: ASGIApp, record: Callable[[Reading], None], compressors: Executor | None) -> None:
        self._app, self._record, self._compressors = app, record, compressors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reading = scope[_SCOPE_KEY] = Reading(_route_of(scope))
        start: Message | None = None

        async def send_measured(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                start, reading.status = message, message["status"]
                reading.has_groups()
                return
            body, has_more = message.get("body", b""), message.get("more_body", False)
            reading.payload.reply_bytes += len(body)
            if start:
                if self._compressors and not has_more:
                    body = await compressed(
                        start, body, accepts_gzip(Headers(scope=scope)), self._compressors
                    )
                await send(start)
                start = None
            reading.payload.reply_wire_bytes += len(body)
            for offset in range(0, len(body) or 1, _PIECE_BYTES):
                end = offset + _PIECE_BYTES
                await send({**message, "body": body[offset:end], "more_body": has_more or end < len(body)})

        try:
            await self._app(scope, lambda: reading.receive(receive), send_measured)
        finally:
            self._record(reading)


def _route_of(scope: Scope) -> str | None:
    match scope["method"], scope["path"].split("/")[1:]:
        case "POST", ["v1", "groups"]:
            flag = parse_qs(scope["query_string"].decode("latin-1")).get("wait", [""])[-1]
            return "wait" if flag.lower() in ("true", "1") else "submit"
        case "POST", ["run"]:
            return "wait"
        case "POST", ["v1", "score"]:
            return "score"
        case "POST", ["v1", "leases"]:
            return "lease"
        case "POST", ["v1", "leases", _, "ack"]:
            return "ack"
        case "GET", ["v1", "groups", _]:
            return "read"
        case "GET", ["v1", "groups", _, "samples"]:
            return "samples"
    return None
