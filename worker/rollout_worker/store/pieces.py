"""Reads a large group's stored completions a turn at a time, so that the whole blob is never in memory."""

from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgpack

from rollout_schemas import RolloutCompletion, from_msgpack, to_msgpack
from rollout_schemas.records import TurnRecord
from rollout_worker.shared_prompts import WholePrompts

T = TypeVar("T")

_TURNS_KEY, _EMPTY_ARRAY = b"\xa5turns", b"\x90"


def array_header(length: int) -> bytes:
    return b"\xdd" + length.to_bytes(4)


async def turns_and_completions(
    pieces: AsyncIterator[bytes],
) -> AsyncIterator[TurnRecord | RolloutCompletion]:
    """Each completion's turns, and then that completion with `turns` empty. Damage raises `ValueError`."""
    reader = _MsgpackReader(pieces)
    for _ in range(await reader.enter_array()):
        fields = await reader.enter_map()
        others = [b"\xdf" + fields.to_bytes(4)]
        for _ in range(fields):
            key = await reader.value()
            if key == _TURNS_KEY:
                for _ in range(await reader.enter_array()):
                    yield from_msgpack(await reader.value(), TurnRecord)
            others += key, _EMPTY_ARRAY if key == _TURNS_KEY else await reader.value()
        yield from_msgpack(b"".join(others), RolloutCompletion)
    await reader.end()


async def with_whole_prompts(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The same completions, with each prompt made whole. Damage raises `ValueError`."""
    reader = _MsgpackReader(pieces)
    yield array_header(completions := await reader.enter_array())
    for _ in range(completions):
        fields = await reader.enter_map()
        yield b"\xdf" + fields.to_bytes(4)
        for _ in range(fields):
            key = await reader.value()
            if key != _TURNS_KEY:
                yield key + await reader.value()
                continue
            turns, prompts = await reader.enter_array(), WholePrompts()
            yield key + array_header(turns)
            for _ in range(turns):
                yield to_msgpack(prompts.in_turn(from_msgpack(await reader.value(), TurnRecord)))
    await reader.end()


class _MsgpackReader:
    """Finds where values end. msgspec decodes them, but only from a buffer that holds exactly one."""

    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces, self._unpacker = pieces, msgpack.Unpacker(max_buffer_size=0)
        self._unread = bytearray()  # the unpacker keeps no bytes that it has skipped

    async def enter_array(self) -> int:
        return int((await self._read(self._unpacker.read_array_header))[0])

    async def enter_map(self) -> int:
        return int((await self._read(self._unpacker.read_map_header))[0])

    async def value(self) -> bytes:
        return (await self._read(self._unpacker.skip))[1]

    async def end(self) -> None:
        more = await anext(self._pieces, b"")
        if self._unread or more:
            raise ValueError("bytes follow its end")

    async def _read(self, step: Callable[[], T]) -> tuple[T, bytes]:
        """What `step` returns, and the bytes that it passed."""
        start = self._unpacker.tell()
        while True:
            try:
                found = step()
                break
            except msgpack.OutOfData:
                if not (piece := await anext(self._pieces, b"")):
                    raise ValueError("it ends early") from None
                self._unpacker.feed(piece)
                self._unread += piece
        size_bytes = self._unpacker.tell() - start
        passed = bytes(memoryview(self._unread)[:size_bytes])
        del self._unread[:size_bytes]
        return found, passed
