"""Encodes groups and samples piece by piece. The pieces decode to what the whole record's encoding would."""

import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec

from rollout_schemas import RolloutCompletion, RolloutGroup, RolloutSample, to_json, to_msgpack, to_samples
from rollout_schemas.records import TurnRecord
from rollout_schemas.replies import SampleList
from rollout_worker.service.group_reader import PIECE_BYTES, GroupReader, LoadedGroup, batches
from rollout_worker.service.handover import Handover
from rollout_worker.store.outgoing import GroupRef
from rollout_worker.store.pieces import array_header

# Builds a reply's value around its list of groups.
Envelope = Callable[[list[RolloutGroup]], object]


def for_wire(group: LoadedGroup, as_msgpack: bool) -> RolloutGroup:
    """Only fit to be encoded: as msgpack, the completions are the bytes that were stored."""
    if as_msgpack and group.stored_completions:
        return msgspec.structs.replace(group.record, completions=msgspec.Raw(group.stored_completions))
    return group.record


async def group_pieces(
    handover: Handover, envelope: Envelope | None, as_msgpack: bool
) -> AsyncIterator[bytes]:
    """With no envelope, the reply is the one group itself."""
    before, after = _around_list(envelope, len(handover.groups), as_msgpack) if envelope else (b"", b"")
    yield before
    encode, comma = (to_msgpack, b"") if as_msgpack else (to_json, b",")
    for index, batch in enumerate(batches(handover.groups)):
        yield comma if index else b""
        if batch[0].size_bytes > PIECE_BYTES and batch[0] not in handover.loaded:
            async for piece in (_large_msgpack if as_msgpack else _large_json)(handover, batch[0]):
                yield piece
        else:
            yield comma.join([encode(for_wire(group, as_msgpack)) for group in await _load(handover, batch)])
    yield after


async def sample_pieces(reader: GroupReader, group: GroupRef, as_msgpack: bool) -> AsyncIterator[bytes]:
    count = 0
    if as_msgpack:  # its lists begin with their length
        async for _ in _samples(reader, group):
            count += 1
    before, after = _around_list(SampleList, count, as_msgpack)
    yield before
    comma = b""
    async for sample in _samples(reader, group):
        yield to_msgpack(sample) if as_msgpack else comma + to_json(sample)
        comma = b","
    yield after


async def _load(handover: Handover, batch: list[GroupRef]) -> list[LoadedGroup]:
    missing = [group for group in batch if group not in handover.loaded]
    fresh = dict(zip(missing, await handover.reader.load(missing, handover.decodes), strict=True))
    return [fresh.get(group) or handover.loaded[group] for group in batch]


async def _large_msgpack(handover: Handover, group: GroupRef) -> AsyncIterator[bytes]:
    before, after, size_bytes = await _around_completions(handover.reader, group, to_msgpack)
    yield before if size_bytes else before + array_header(0)
    async for piece in handover.reader.pieces(group, size_bytes):
        yield piece
    yield after


async def _large_json(handover: Handover, group: GroupRef) -> AsyncIterator[bytes]:
    before, after, size_bytes = await _around_completions(handover.reader, group, to_json)
    yield before
    yield b"["
    opening, has_turns = b'{"turns":[', False
    async for part in handover.reader.parts(group, size_bytes):
        if isinstance(part, TurnRecord):
            yield (b"," if has_turns else opening) + to_json(part)
            has_turns = True
        else:
            # `turns` is a completion's first field, and here it is empty.
            yield (b"" if has_turns else opening) + to_json(part).removeprefix(b'{"turns":[')
            opening, has_turns = b',{"turns":[', False
    yield b"]"
    yield after


async def _samples(reader: GroupReader, group: GroupRef) -> AsyncIterator[RolloutSample]:
    head, size_bytes = await reader.head(group)
    turns: list[TurnRecord] = []
    index = 0
    async for part in reader.parts(group, size_bytes):
        if isinstance(part, RolloutCompletion):
            part.turns, head.completions = turns, [part]
            for sample in to_samples(head):
                sample.completion_index = index
                yield sample
            turns, index = [], index + 1
        else:
            turns.append(part)


async def _around_completions(
    reader: GroupReader, group: GroupRef, encode: Callable[[object], bytes]
) -> tuple[bytes, bytes, int]:
    head, size_bytes = await reader.head(group)
    return *_around(lambda gap: msgspec.structs.replace(head, completions=gap), encode), size_bytes


def _around_list(build: Callable[[Any], object], length: int, as_msgpack: bool) -> tuple[bytes, bytes]:
    before, after = _around(build, to_msgpack if as_msgpack else to_json)
    return (before + array_header(length), after) if as_msgpack else (before + b"[", b"]" + after)


def _around(build: Callable[[Any], object], encode: Callable[[object], bytes]) -> tuple[bytes, bytes]:
    """The bytes before and after the value that `build` is given. No user's text can hold the random mark."""
    mark = secrets.token_bytes(16)
    before, _, after = encode(build(msgspec.Raw(mark))).partition(mark)
    return before, after
