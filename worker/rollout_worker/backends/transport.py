"""HTTP to one model server. Every way in which that can fail becomes a `BackendError`."""

import errno
import re
from typing import Any

import aiohttp
import msgspec
import yarl

from rollout_metrics.calls import Payload
from rollout_worker.backends.exchange import NOT_FOR_TRAINING, BackendError, FailureKind
from rollout_worker.backends.responses import VLLM_ONLY_FIELDS
from rollout_worker.config import BackendConfig
from rollout_worker.http_calls import complaint_in, retry_after_s
from rollout_worker.logs import Redactor

_CONNECT_TIMEOUT_S = 20
_PROBE_TIMEOUT_S = 10
_MAX_RETRY_AFTER_S = 600
_CONTEXT_ERROR = re.compile(
    r"context[ _](length|window|size)|maximum (model|allowed) length|longer than the max|KV memory budget",
    re.IGNORECASE,
)


class Transport:
    def __init__(
        self, session: aiohttp.ClientSession, config: BackendConfig, timeout_s: float, redact: Redactor
    ) -> None:
        self._session = session
        self.redact = redact
        self._base_url = config.url
        self._urls: dict[str, yarl.URL] = {}
        self._timeout = aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_TIMEOUT_S)
        self._headers = {"Content-Type": "application/json"}
        if config.api_key:
            self._headers["Authorization"] = f"Bearer {config.api_key.get_secret_value()}"

    async def post(self, path: str, body: bytes, sizes: Payload | None = None) -> bytes:
        """Cancelling this closes the connection, which stops the server's work. A reply fills in `sizes`."""
        return await self._request("POST", path, body, self._timeout, sizes)

    async def get_json(self, path: str) -> Any:
        """For small questions about the server. An answer that is not JSON is None."""
        payload = await self._request("GET", path, None, aiohttp.ClientTimeout(total=_PROBE_TIMEOUT_S))
        try:
            return msgspec.json.decode(payload)
        except (ValueError, msgspec.MsgspecError):
            return None

    async def _request(
        self,
        method: str,
        path: str,
        body: bytes | None,
        timeout: aiohttp.ClientTimeout,
        sizes: Payload | None = None,
    ) -> bytes:
        url = self._urls.get(path) or self._urls.setdefault(path, yarl.URL(self._base_url + path))
        try:
            async with self._session.request(
                method, url, data=body, headers=self._headers, timeout=timeout, allow_redirects=False
            ) as response:
                payload = await response.read()
        except aiohttp.ConnectionTimeoutError:
            raise BackendError(
                "connection", f"no connection within {_CONNECT_TIMEOUT_S} s", was_sent=False
            ) from None
        except TimeoutError:
            raise BackendError("timeout", f"no answer within {timeout.total:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
                raise BackendError(
                    "connection", "out of file descriptors: raise `ulimit -n`, or lower server.max_inflight"
                ) from None
            raise BackendError(
                "connection",
                self.redact(str(error) or type(error).__name__),
                was_sent=not isinstance(error, aiohttp.ClientConnectorError),
            ) from None
        if sizes is not None:
            sizes.request_bytes = sizes.request_wire_bytes = len(body or b"")
            sizes.reply_bytes, sizes.reply_wire_bytes = len(payload), _wire_bytes(response) or len(payload)
        if response.status == 200:
            return payload
        message = self.redact(complaint_in(payload))[:500]
        if response.status == 400 and "prompt must be a string" in message:
            raise BackendError("protocol", f"it takes no token ids ({message}), {NOT_FOR_TRAINING}")
        raise BackendError(
            _failure_kind(response.status, message),
            f"HTTP {response.status}: {message}",
            status=response.status,
            retry_after_s=min(retry_after_s(response), _MAX_RETRY_AFTER_S),
        )


def _wire_bytes(response: aiohttp.ClientResponse) -> int | None:
    """aiohttp inflates a reply unseen. Only from 3.13 does it count the bytes of a chunked one."""
    return response.content_length or getattr(response.content, "total_raw_bytes", None)


def _failure_kind(status: int, message: str) -> FailureKind:
    if status == 503:
        return "unavailable"
    if status == 429:
        return "rate_limited"
    if status >= 500 or status == 408:
        return "server_error"
    if status == 400 and _CONTEXT_ERROR.search(message):
        return "context_limit"
    calls_it_unknown = re.search("unknown|unrecogni|unsupported|unexpected|extra", message, re.IGNORECASE)
    if status in (400, 422) and calls_it_unknown and any(field in message for field in VLLM_ONLY_FIELDS):
        return "wrong_dialect"
    return "rejected"
