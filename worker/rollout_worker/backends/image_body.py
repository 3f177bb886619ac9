"""The body of a call with images. They are encoded as it is sent, so a call in flight holds no copy."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from rollout_worker.image_spool import part_of, size_of
from rollout_worker.images import format_of
from rollout_worker.streamed_body import StreamedBody

_PIECE_BYTES = 3 * 2**14  # a multiple of 3, so that base64 pads only an image's last piece
_SIGNATURE_BYTES = 16


def body_with_images(
    fields: Mapping[str, Any], hashes: Sequence[str], images: Mapping[str, bytes]
) -> StreamedBody:
    """`fields`, of which there is at least one, and the images as `content_parts`."""
    head = msgspec.json.encode(fields)[:-1] + b',"content_parts":['
    openings = [
        b'%s{"type":"image_url","url":"data:image/%s;base64,'
        % (b"," if number else b"", str(format_of(part_of(images, sha256, 0, _SIGNATURE_BYTES))).encode())
        for number, sha256 in enumerate(hashes)
    ]
    sizes = [size_of(images, sha256) for sha256 in hashes]

    def pieces() -> Iterator[bytes]:
        yield head
        for opening, sha256, size in zip(openings, hashes, sizes, strict=True):
            yield opening
            for start in range(0, size, _PIECE_BYTES):
                yield base64.b64encode(part_of(images, sha256, start, _PIECE_BYTES))
            yield b'"}'
        yield b"]}"

    encoded_bytes = sum(4 * ((size + 2) // 3) + len(b'"}') for size in sizes)
    return StreamedBody(pieces, len(head) + sum(map(len, openings)) + encoded_bytes + len(b"]}"))
