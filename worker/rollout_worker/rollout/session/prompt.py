"""A prompt's token ids, kept as the JSON that is sent to the server."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import orjson

from rollout_schemas.records import Int32Array
from rollout_worker.backends.vllm_images import ExpandedPrompt
from rollout_worker.chat.format import PROMPT_TAIL_TOKENS
from rollout_worker.shared_prompts import common_count


def _dumps(ids: Int32Array) -> bytes:
    return orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)


class Written(NamedTuple):
    """Ids and their JSON array."""

    ids: Int32Array = np.empty(0, np.int32)
    json: bytes = b"[]"

    def changed_to(self, ids: Int32Array) -> "Written":
        """Only the ids from the first change on are written again."""
        count = common_count(ids[:-1], self.ids[:-1])
        kept_bytes = len(self.json) - len(_dumps(self.ids[count:])) + 1
        return Written(ids, b"".join([memoryview(self.json)[:kept_bytes], _dumps(ids[count:])[1:]]))


class Prompt:
    """The ids so far. They are kept as the JSON array that is sent, so that no turn writes them again.

    With images, the model sees other ids than are sent. Those are in `expanded`, and `size` counts them.
    """

    __slots__ = ("_json", "_unwritten", "expanded", "has_reasoning", "size", "tail")

    def __init__(self, ids: Int32Array, hashes: Sequence[str] = (), json: bytes = b"") -> None:
        """`json` is that of `ids`, if it is at hand."""
        self._json, self._unwritten = bytearray(json or b"[]"), [] if json else [ids]
        self.size, self.tail = len(ids), ids[-PROMPT_TAIL_TOKENS:]
        self.has_reasoning = False
        self.expanded = ExpandedPrompt(ids[:0]) if hashes else None
        if self.expanded:
            self.expanded.add(ids, hashes)

    def add(self, ids: Int32Array, hashes: Sequence[str] = ()) -> None:
        """`hashes` are those of the images whose placeholders are in `ids`."""
        if hashes and not self.expanded:
            self.expanded = ExpandedPrompt(np.array(orjson.loads(self.as_json()), np.int32))
        if self.expanded:
            self.expanded.add(ids, hashes)
        self._unwritten.append(ids)
        self.size += len(ids)

    def add_suffix(self, ids: Int32Array, hashes: Sequence[str] = ()) -> None:
        self.add(ids, hashes)
        self.tail = ids[-PROMPT_TAIL_TOKENS:]

    def as_seen(self, added: Int32Array) -> Int32Array:
        """What the model saw of the ids that were added before the last turn."""
        last = self.expanded and self.expanded.last_expansion
        return last[1] if last and last[0] is added else added

    def as_json(self) -> bytearray:
        for ids in filter(len, self._unwritten):
            self._json[-1:] = b"," if len(self._json) > 2 else b""
            self._json += _dumps(ids)[1:]
        self._unwritten.clear()
        return self._json
