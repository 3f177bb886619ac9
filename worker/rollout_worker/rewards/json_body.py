"""A request's JSON, in which a value that many completions share is encoded and held once."""

from collections.abc import Mapping
from typing import Any

import msgspec

from rollout_worker.failures import CallError
from rollout_worker.streamed_body import StreamedBody

_MAX_JOINED_BYTES = 2**20


def encoded(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise CallError(f"the request cannot be written as JSON: {error}", "bad_call") from None


def encoded_columns(columns: Mapping[str, list[Any]]) -> bytes | StreamedBody:
    """The same bytes on the wire as `encoded(columns)`."""
    pieces, by_identity = [b"{"], dict[int, bytes]()
    for number, (name, column) in enumerate(columns.items()):
        pieces.append(b"%s%s:[" % (b"," if number else b"", encoded(name)))
        for row, item in enumerate(column):
            if id(item) not in by_identity:
                by_identity[id(item)] = encoded(item)
            pieces += [b",", by_identity[id(item)]] if row else [by_identity[id(item)]]
        pieces.append(b"]")
    pieces.append(b"}")
    size_bytes = sum(map(len, pieces))
    return b"".join(pieces) if size_bytes <= _MAX_JOINED_BYTES else StreamedBody(lambda: pieces, size_bytes)
