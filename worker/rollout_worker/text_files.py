"""Opens users' text files however an editor or a shell saved them."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from rollout_worker.errors import SetupError

_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with its mark; gzipped or not; any line ending."""
    try:
        with _open_bytes(path) as raw:
            is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            raw.seek(0)
            yield io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeError:
        raise SetupError(f"{path}:{_first_bad_line(path)}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP_MAGIC
    return cast(IO[bytes], gzip.open(path)) if is_gzipped else path.open("rb")


def _first_bad_line(path: Path) -> int:
    with _open_bytes(path) as raw:
        for number, line in enumerate(raw, 1):
            try:
                line.decode()
            except UnicodeError:
                return number
    return 1
