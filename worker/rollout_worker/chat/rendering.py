"""A rendered conversation, kept so that the next rendering shields and encodes only what has changed.

A tokenizer splits text at its control tokens before it does anything else, so the ids before one do not
depend on what follows.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rollout_schemas.records import Int32Array, Message
from rollout_worker.chat.tokenizer import ChatTokenizer


def _shared_chars(old: str, new: str) -> int:
    """The length of their common beginning."""
    least, most = 0, min(len(old), len(new))
    while least < most:
        middle = (least + most + 1) // 2
        least, most = (middle, most) if new.startswith(old[least:middle], least) else (least, middle - 1)
    return least


class Encoding(NamedTuple):
    """A text and its ids. `cuts` are the places of its control tokens, each in the text and in the ids."""

    text: str = ""
    ids: Int32Array = np.empty(0, np.int32)
    cuts: Sequence[tuple[int, int]] = ()

    def changed_to(
        self, text: str, tokenizer: ChatTokenizer, encode: Callable[[str], Int32Array]
    ) -> "Encoding":
        """`encode` gets the text from the last control token before the first change."""
        # With room for the longest control string, so that no other is found at the cut.
        latest = _shared_chars(self.text, text) - tokenizer.longest_control_chars
        unchanged = self.cuts[: bisect.bisect(self.cuts, latest, key=lambda cut: cut[0])]
        *cuts, (char_start, id_start) = unchanged or [(0, 0)]
        ids = encode(text[char_start:])
        in_text = [match.start() for match in tokenizer.control_pattern.finditer(text, char_start)]
        in_ids = (tokenizer.control_places(ids) + id_start).tolist()
        if len(in_text) == len(in_ids):  # plain text can give the unknown token, which is a control token too
            cuts += zip(in_text, in_ids, strict=True)
        return Encoding(text, np.concatenate([self.ids[:id_start], ids]), cuts)


class Rendering(NamedTuple):
    """`packed` is the messages as msgpack, where `1` is not `true`, and no later change reaches them."""

    packed: Sequence[bytes] = ()
    packed_tools: bytes = b""
    shielded: Sequence[Message] = ()
    encoding: Encoding = Encoding()
    compared_count: int = 0  # its messages when a `Window` was last compared with the whole

    def same_count(self, packed: Sequence[bytes]) -> int:
        """How many of these messages it begins with."""
        pairs = enumerate(zip(self.packed, packed, strict=False))
        return next((index for index, (old, new) in pairs if old != new), min(len(self.packed), len(packed)))
