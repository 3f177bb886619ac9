"""A request's body that is never whole in memory."""

import asyncio
from collections.abc import Callable, Iterable

from aiohttp.abc import AbstractStreamWriter
from aiohttp.payload import Payload

_BYTES_IN_A_TURN = 2**15


class StreamedBody(Payload):
    """JSON of a known size, whose pieces are asked for as the connection takes them. It can be sent again."""

    _size: int  # a `Payload` may have none

    def __init__(self, pieces: Callable[[], Iterable[bytes]], size_bytes: int) -> None:
        super().__init__(pieces, content_type="application/json")
        self._size = size_bytes

    def __len__(self) -> int:
        return self._size

    async def write(self, writer: AbstractStreamWriter) -> None:
        written = 0
        for piece in self._value():
            await writer.write(piece)
            written += len(piece)
            if written >= _BYTES_IN_A_TURN:  # the writer only waits for a peer that is behind
                written = 0
                await asyncio.sleep(0)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._value()).decode(encoding, errors)
