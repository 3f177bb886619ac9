"""Reads stored groups for a hand-over, in bounded memory, and fails those that turn out damaged."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from rollout_schemas import RolloutCompletion, RolloutGroup
from rollout_schemas.records import FINAL_STATUSES, TurnRecord
from rollout_worker.errors import Refusal
from rollout_worker.store import leases, outgoing
from rollout_worker.store.database import Database, Transaction, Transition
from rollout_worker.store.outgoing import DamagedGroup, GroupRef
from rollout_worker.store.pieces import turns_and_completions, with_whole_prompts
from rollout_worker.turnstile import Turnstile

logger = logging.getLogger(__name__)

# Groups that take no more than this in the store, together, are read at once.
WHOLE_BYTES = 2 * 2**20
PIECE_BYTES = 2**19


class LoadedGroup(NamedTuple):
    """A group in memory. Its record has completions if they were to be decoded, or have short prompts."""

    record: RolloutGroup
    stored_completions: bytes | None


def batches(groups: Sequence[GroupRef]) -> Iterator[list[GroupRef]]:
    """Runs of groups that fit in one piece. A larger group comes alone."""
    batch: list[GroupRef] = []
    size_bytes = 0
    for group in groups:
        if batch and size_bytes + group.size_bytes > PIECE_BYTES:
            yield batch
            batch, size_bytes = [], 0
        batch.append(group)
        size_bytes += group.size_bytes
    if batch:
        yield batch


class GroupReader:
    """Any read may raise `DamagedGroup`. A group that is held is not pruned, whatever its status becomes."""

    def __init__(self, store: Database) -> None:
        self._store = store
        # By holder. Only the store's thread uses it, in ways that a repeated operation does not upset.
        self._holds: dict[object, set[str]] = {}
        self._decoding = Turnstile()
        store.observers.append(self._observe)

    async def locate(self, group_id: str) -> GroupRef:
        return await self._store.run(outgoing.locate, group_id)

    async def load(self, groups: Sequence[GroupRef], decodes: bool) -> list[LoadedGroup]:
        loaded = []
        for group, stored in zip(groups, await self._store.run(outgoing.load, groups), strict=True):
            with outgoing.reading(group):
                as_stored = None if group.has_short_prompts else stored.completions
                is_decoded = decodes or group.has_short_prompts or group.is_leased_again
                record = (stored if is_decoded else stored._replace(completions=None)).decoded()
                loaded.append(LoadedGroup(record, as_stored))
        return loaded

    async def head(self, group: GroupRef) -> tuple[RolloutGroup, int]:
        """The group without its completions, and their stored size in bytes."""
        stored, size_bytes = await self._store.run(outgoing.load_head, group)
        with outgoing.reading(group):
            return stored.decoded(), size_bytes

    async def pieces(self, group: GroupRef, size_bytes: int) -> AsyncIterator[bytes]:
        """The completions as msgpack, with whole prompts."""
        pieces = self._stored_pieces(group, size_bytes)
        if group.has_short_prompts and size_bytes:
            pieces = self._in_turn(with_whole_prompts(pieces))
        with outgoing.reading(group):
            async for piece in pieces:
                yield piece

    async def _stored_pieces(self, group: GroupRef, size_bytes: int) -> AsyncIterator[bytes]:
        for offset in range(0, size_bytes, PIECE_BYTES):
            yield await self._store.run(outgoing.load_piece, group, offset, PIECE_BYTES)

    async def parts(self, group: GroupRef, size_bytes: int) -> AsyncIterator[TurnRecord | RolloutCompletion]:
        """Each completion's turns, and then that completion with `turns` empty."""
        if size_bytes:
            with outgoing.reading(group):
                async for part in turns_and_completions(self._in_turn(self.pieces(group, size_bytes))):
                    yield part

    async def check(self, batch: Sequence[GroupRef], decodes: bool) -> None:
        """Read one of `batches` for damage: in its completions too, if they are to be decoded."""
        if batch[0].size_bytes <= PIECE_BYTES:
            await self.load(batch, decodes)
            return
        _, size_bytes = await self.head(batch[0])
        if decodes or batch[0].is_leased_again:
            async for _ in self.parts(batch[0], size_bytes):
                pass

    async def fail(self, damage: DamagedGroup) -> bool:
        """Fail the group, unless it has not finished or has another final status. Return whether it is."""
        logger.error("%s", damage)
        try:
            return await self._store.run(leases.fail_damaged, damage.group, damage.reason, clears=True)
        except Refusal:  # pages that SQLite cannot read, it cannot delete either
            return await self._store.run(leases.fail_damaged, damage.group, damage.reason, clears=False)

    async def hold(self, holder: object, group_ids: Sequence[str]) -> None:
        def hold(txn: Transaction) -> None:
            self._holds.setdefault(holder, set()).update(group_ids)
            outgoing.hold(txn, group_ids)

        with contextlib.suppress(Refusal):  # a store that cannot be written can still be read
            await self._store.run(hold)

    async def let_go(self, holder: object) -> None:
        """End this holder's holds, and any that a crash or a failed write has left behind."""

        def let_go(txn: Transaction) -> None:
            self._holds.pop(holder, None)
            outgoing.let_go(txn, [group_id for group_id in outgoing.held(txn) if not self._is_held(group_id)])

        with contextlib.suppress(Refusal):
            await self._store.run(let_go)

    async def _in_turn(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for piece in pieces:
            await self._decoding.wait()
            yield piece

    def _is_held(self, group_id: str) -> bool:
        return any(group_id in group_ids for group_ids in self._holds.values())

    def _observe(self, txn: Transaction, transition: Transition) -> None:
        if transition.new in FINAL_STATUSES and self._is_held(transition.group_id):
            outgoing.hold(txn, [transition.group_id])
