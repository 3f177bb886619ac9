"""Reads request bodies, within limits on their size and time."""

import io

from starlette.requests import ClientDisconnect, Request

from rollout_worker.clock import RunningTimeout
from rollout_worker.errors import Refusal
from rollout_worker.http_server.compression import Inflater

MAX_BODY_BYTES = 32 * 2**20
MAX_ARRIVING_BYTES = 4 * MAX_BODY_BYTES
_SMALL_BODY_BYTES = 64 * 2**10
_BODY_TIMEOUT_S = 120


class BodyReader:
    """Reads an application's bodies, and bounds the bytes of all that are still arriving.

    Only bytes that have come count, so a sender cannot reserve room. A small body, such as an ack's or a
    lease's, is always read. A large one is refused at once: half-read ones would wait for each other.
    """

    def __init__(self) -> None:
        self._arriving_bytes = 0

    async def read(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        # Unlike a bytearray, this becomes bytes without a copy.
        body, wire_bytes, inflater = io.BytesIO(), 0, Inflater.of(request.headers)
        try:
            async with RunningTimeout(_BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    wire_bytes += len(chunk)
                    chunk = inflater.inflate(chunk, MAX_BODY_BYTES - body.tell()) if inflater else chunk
                    self._arriving_bytes += body.write(chunk)
                    _check_size(max(body.tell(), wire_bytes))
                    self._check_room(body.tell())
            if inflater and wire_bytes:
                inflater.finish()
            return body.getvalue()
        except (TimeoutError, ClientDisconnect):
            raise Refusal("request_timeout", "the body did not arrive in time") from None
        finally:
            self._arriving_bytes -= body.tell()
            body.close()  # a refusal's traceback would keep it

    def _check_room(self, size_bytes: int) -> None:
        if size_bytes > _SMALL_BODY_BYTES and self._arriving_bytes > MAX_ARRIVING_BYTES:
            raise Refusal(
                "unavailable",
                f"over {MAX_ARRIVING_BYTES // 2**20} MiB of bodies are arriving at once; send this one again",
            )


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise Refusal("too_large", f"the body is over {MAX_BODY_BYTES // 2**20} MiB")
