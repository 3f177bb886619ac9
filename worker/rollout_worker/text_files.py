"""Opens users' text files however an editor or a shell saved them."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, TypeAlias

from rollout_worker.errors import SetupError

Bytes: TypeAlias = io.BufferedReader | gzip.GzipFile

_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's mark begins as UTF-16's does. With no mark, a zero byte beside the first letter gives UTF-16 away.
_ENCODINGS = (
    (re.escape(codecs.BOM_UTF32_LE) + b"|" + codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE + b"|" + codecs.BOM_UTF16_BE, "utf-16"),
    (rb"[^\0]\0", "utf-16-le"),
    (rb"\0[^\0]", "utf-16-be"),
)


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32; gzipped or not; any line ending."""
    with open_bytes(path) as raw, as_text(raw, path) as text:
        yield text


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Bytes]:
    """Unpacks gzip. It never seeks, so that a pipe can be read too."""
    try:
        with _unpacked(path) as raw:
            yield raw
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def as_text(raw: Bytes, path: Path) -> Iterator[TextIO]:
    start = raw.peek(4)
    encoding = next((name for pattern, name in _ENCODINGS if re.match(pattern, start)), "utf-8-sig")
    try:
        with io.TextIOWrapper(raw, encoding) as text:
            yield text
    except UnicodeError:
        place = f"{path}:{_first_bad_line(path, encoding)}" if path.is_file() else path
        raise SetupError(
            f"{place}: not {encoding[:6].upper().rstrip('-')} text; save the file as UTF-8"
        ) from None


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Bytes]:
    with path.open("rb") as file:
        if file.peek(2).startswith(_GZIP_MAGIC):
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        else:
            yield file


def _first_bad_line(path: Path, encoding: str) -> int:
    """A decoder works in blocks, so its error does not tell the line."""
    with _unpacked(path) as raw, io.TextIOWrapper(raw, encoding, errors="replace") as lines:
        return next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1)
