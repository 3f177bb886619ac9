"""HTTP to one model server. Every way in which that can fail becomes a `BackendError`."""

from typing import Any

import msgspec
import yarl

from rollout_metrics.calls import Payload
from rollout_worker.backends.error_replies import error_of_reply
from rollout_worker.backends.exchange import BackendError
from rollout_worker.config import BackendConfig
from rollout_worker.http_client import HttpClient, HttpError, error_message
from rollout_worker.logs import Redactor
from rollout_worker.streamed_body import StreamedBody
from rollout_worker.turnstile import Turnstile

LARGE_REPLY_BYTES = 2**18  # about 3,500 tokens, and a millisecond or two to read

_CONNECT_TIMEOUT_S = 20
_PROBE_TIMEOUT_S = 10
_SGLANG_PROBE_TIMEOUT_S = 30  # its /health generates a token, and can take 20 s
# A sampled token takes up to about 200 bytes of a reply, and a prompt's token about 7.
_MAX_REPLY_BYTES = 128 * 2**20
_MAX_QUOTE_CHARS = 500


class Transport:
    """The connections to one model server. It sends each request once."""

    def __init__(self, config: BackendConfig, timeout_s: float, redact: Redactor) -> None:
        self._http = HttpClient(redact, config.api_key, connect_timeout_s=_CONNECT_TIMEOUT_S)
        self._url_of = config.url_of
        self._urls: dict[str, yarl.URL] = {}
        self.timeout_s = timeout_s
        self._large_replies = Turnstile()
        self._probe_timeout_s = _SGLANG_PROBE_TIMEOUT_S if config.kind == "sglang" else _PROBE_TIMEOUT_S

    async def close(self) -> None:
        await self._http.close()

    async def post(
        self,
        path: str,
        body: bytes | StreamedBody,
        sizes: Payload | None = None,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        """Cancelling this closes the connection, which stops the server's work. A reply fills in `sizes`."""
        return await self._request("POST", path, body, self.timeout_s, sizes, headers)

    async def post_in_turn(self, path: str, body: bytes) -> bytes:
        """Large replies that arrive together are returned in separate turns of the event loop."""
        reply = await self.post(path, body)
        if len(reply) > LARGE_REPLY_BYTES:
            await self._large_replies.wait()
        return reply

    async def post_probe(self, path: str, body: bytes | StreamedBody) -> bytes:
        return await self._request("POST", path, body, self._probe_timeout_s)

    async def get_json(self, path: str) -> Any:
        """For small questions about the server. An answer that is not JSON is None."""
        payload = await self._request("GET", path, None, self._probe_timeout_s)
        try:
            return msgspec.json.decode(payload)
        except (ValueError, msgspec.MsgspecError, RecursionError):
            return None

    async def _request(
        self,
        method: str,
        path: str,
        body: bytes | StreamedBody | None,
        timeout_s: float,
        sizes: Payload | None = None,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        url = self._urls.get(path) or self._urls.setdefault(path, yarl.URL(self._url_of(path)))
        try:
            reply = await self._http.request(
                method, url, body, timeout_s=timeout_s, max_reply_bytes=_MAX_REPLY_BYTES, headers=headers
            )
        except HttpError as error:
            if error.fault == "timeout":
                raise BackendError("timeout", f"no answer within {timeout_s:g} s") from None
            if error.fault == "too_large":
                raise BackendError("protocol", error.problem) from None
            raise BackendError("connection", error.problem, was_sent=error.fault != "not_connected") from None
        if sizes is not None:
            sizes.request_bytes = sizes.request_wire_bytes = len(body or b"")
            sizes.reply_bytes, sizes.reply_wire_bytes = len(reply.body), reply.wire_bytes
        if reply.status == 200:
            return reply.body
        message = self._http.quote(error_message(reply.body), _MAX_QUOTE_CHARS)
        raise error_of_reply(reply.status, message, reply.retry_after_s, reply.body)
