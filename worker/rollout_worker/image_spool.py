"""A running group's images, kept on disk. A screenshot a turn in each of 256 slots comes to gigabytes."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from io import BufferedRandom
from pathlib import Path
from typing import NamedTuple

_IN_MEMORY_BYTES = 2**18
# A spool is let go only once its group is stored, so spools must not take the room for that.
_LEAST_FREE_BYTES = 2 * 2**30


class _Place(NamedTuple):
    offset: int
    size_bytes: int


class ImageSpool(MutableMapping[str, bytes]):
    """Files by hash, in an unnamed file in `folder`. The store's thread reads it too.

    The first few small ones stay in memory, as does any that the disk has no room for.
    """

    def __init__(self, images: Mapping[str, bytes], folder: Path) -> None:
        # Another machine of a Ray cluster has no data folder.
        self._folder = folder if folder.is_dir() else Path(tempfile.gettempdir())
        self._kept: dict[str, bytes | _Place] = {}
        self._file: BufferedRandom | None = None
        self._size_bytes = 0
        self.update(images)

    def __setitem__(self, sha256: str, content: bytes) -> None:
        if sha256 not in self._kept:
            offset, self._size_bytes = self._size_bytes, self._size_bytes + len(content)
            is_written = self._size_bytes > _IN_MEMORY_BYTES and self._write(offset, content)
            self._kept[sha256] = _Place(offset, len(content)) if is_written else content

    def __getitem__(self, sha256: str) -> bytes:
        return self.read(sha256, 0, self.size_of(sha256))

    def __delitem__(self, sha256: str) -> None:
        del self._kept[sha256]

    def __contains__(self, sha256: object) -> bool:
        return sha256 in self._kept

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)

    def clear(self) -> None:
        """Gives the room on the disk back now, where the garbage collector might take minutes."""
        self._kept.clear()
        if self._file:
            self._file.close()
        self._file, self._size_bytes = None, 0

    def size_of(self, sha256: str) -> int:
        kept = self._kept[sha256]
        return kept.size_bytes if isinstance(kept, _Place) else len(kept)

    def read(self, sha256: str, start: int, most_bytes: int) -> bytes:
        if not isinstance(kept := self._kept[sha256], _Place):
            return kept[start : start + most_bytes]
        assert self._file
        return os.pread(self._file.fileno(), min(most_bytes, kept.size_bytes - start), kept.offset + start)

    def _write(self, offset: int, content: bytes) -> bool:
        with contextlib.suppress(OSError):
            if shutil.disk_usage(self._folder).free >= _LEAST_FREE_BYTES:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                return os.pwrite(self._file.fileno(), content, offset) == len(content)
        return False


def size_of(images: Mapping[str, bytes], sha256: str) -> int:
    """Without reading it."""
    return images.size_of(sha256) if isinstance(images, ImageSpool) else len(images[sha256])


def part_of(images: Mapping[str, bytes], sha256: str, start: int, most_bytes: int) -> bytes:
    if isinstance(images, ImageSpool):
        return images.read(sha256, start, most_bytes)
    return images[sha256][start : start + most_bytes]
