"""The short form in which the worker holds and stores a prompt that begins as an earlier one does.

Where a template rewrites history, each turn has a whole prompt, so their sum grows with the square of the
turns. The short form is `[-count, *rest]`: the first `count` ids of the earlier prompt, and then the rest.
No token's id is negative, so it cannot be taken for a whole prompt.

In a completion, the earlier prompt is that of the last turn before it that has `prompt_ids`. Records that
leave the worker, or reach users' code, are made whole first.
"""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from rollout_schemas.records import Int32Array, RolloutCompletion, TurnRecord

_ID_BYTES = 4
# A group with a short prompt cannot be sent as the bytes that were stored, so a small saving is not taken.
_MIN_SHARED_IDS = 1024


def shortened(ids: Int32Array, earlier: Int32Array | None) -> Int32Array:
    """Both are whole. So is the result, if they share little."""
    if earlier is None or (count := common_count(ids, earlier)) < _MIN_SHARED_IDS:
        return ids
    return np.concatenate([[-count], ids[count:]], dtype=np.int32)


def common_count(ids: Int32Array, other: Int32Array) -> int:
    """How many ids two whole prompts begin with alike."""
    size = min(len(ids), len(other))
    differs = ids[:size] != other[:size]
    return first if size and differs[first := int(differs.argmax())] else size


def shared_count(ids: Int32Array | None) -> int:
    """0 for a whole prompt."""
    return 0 if ids is None or not len(ids) else max(-ids.item(0), 0)


def whole_size(ids: Int32Array) -> int:
    count = shared_count(ids)
    return count + len(ids) - 1 if count else len(ids)


def saved_bytes(turns: Iterable[TurnRecord]) -> int:
    """How much larger the turns are when whole."""
    prompts = (turn.prompt_ids for turn in turns if turn.prompt_ids is not None)
    return _ID_BYTES * sum(whole_size(ids) - len(ids) for ids in prompts)


def joined(pieces: Iterable[Int32Array]) -> Int32Array:
    """The pieces in a row. One in short form first cuts the ids before it down to those that it shares."""
    buffer = bytearray()
    for piece in pieces:
        if count := shared_count(piece):
            if len(buffer) < _ID_BYTES * count:
                raise ValueError("a prompt shares more ids than the one before it has")
            del buffer[_ID_BYTES * count :]
        buffer += piece[bool(count) :].tobytes()
    return np.frombuffer(buffer, np.int32)


class WholePrompts:
    """Makes one completion's prompts whole. It must be given each of them, in order."""

    def __init__(self) -> None:
        self._last: Int32Array = np.empty(0, np.int32)

    def of(self, ids: Int32Array) -> Int32Array:
        self._last = joined([self._last, ids]) if shared_count(ids) else ids
        return self._last

    def in_turn(self, turn: TurnRecord) -> TurnRecord:
        """The turn itself is left as it is."""
        if turn.prompt_ids is None or (ids := self.of(turn.prompt_ids)) is turn.prompt_ids:
            return turn
        return msgspec.structs.replace(turn, prompt_ids=ids)


def made_whole(completions: Sequence[RolloutCompletion]) -> list[RolloutCompletion]:
    return [
        msgspec.structs.replace(item, turns=list(map(WholePrompts().in_turn, item.turns)))
        for item in completions
    ]
