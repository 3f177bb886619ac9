"""Reads groups from a data folder or a JSONL file, without disturbing a worker that is using it."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from rollout_schemas import RolloutGroup, from_json
from rollout_schemas.records import FORMAT_VERSION
from rollout_worker.errors import Refusal, SetupError
from rollout_worker.image_files import folder_beside, read_image
from rollout_worker.store import images
from rollout_worker.store.database import FILE_NAME
from rollout_worker.store.groups import StoredGroup, time_columns
from rollout_worker.store.migrations import readable_version
from rollout_worker.text_files import open_text


class _Versioned(Protocol):
    format_version: int


G = TypeVar("G", bound=_Versioned)


def finished_groups(source: Path) -> Iterator[RolloutGroup]:
    if source.is_dir():
        return _in_store(source / FILE_NAME)
    return _in_store(source) if source.name == FILE_NAME else _in_lines(source)


def stored_image(source: Path, sha256: str) -> bytes:
    """From a data folder's store, or from the folder beside a file of groups. Raises `SetupError`."""
    path = source / FILE_NAME if source.is_dir() else source
    try:
        if path.name != FILE_NAME:
            return read_image(folder_beside(path), sha256)
        with contextlib.closing(sqlite3.connect(read_only_uri(path), uri=True)) as connection:
            return images.read(connection, sha256)
    except (OSError, sqlite3.Error, Refusal) as error:
        raise SetupError(f"{source}: {error}") from None


def _in_store(path: Path) -> Iterator[RolloutGroup]:
    """One short read for each group, because a long one would keep the worker's log from being reused."""
    try:
        with contextlib.closing(sqlite3.connect(read_only_uri(path), uri=True)) as connection:
            times = time_columns(readable_version(connection, path))
            seq, (last,) = 0, connection.execute("SELECT max(seq) FROM results").fetchone()
            while rows := connection.execute(
                f"SELECT seq, status, reason, spec, metrics, completions, {times}"
                " FROM results JOIN groups USING (seq) JOIN specs USING (seq)"
                " WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT 1",
                (seq, last),
            ).fetchall():
                seq = rows[0][0]
                yield StoredGroup(*rows[0][1:]).decoded()
    except (sqlite3.Error, msgspec.MsgspecError) as error:
        raise SetupError(f"{path} cannot be read: {error}") from None


def read_only_uri(path: Path) -> str:
    """To share a store, SQLite makes files beside it. It cannot in a read-only copy, and need not."""
    if not path.is_file():
        raise SetupError(f"{path.parent} holds no {path.name}; name a server.data_dir or a JSONL file")
    is_archived = not os.access(path.parent, os.W_OK) and not path.with_name(f"{path.name}-wal").exists()
    return f"{path.absolute().as_uri()}?{'immutable=1' if is_archived else 'mode=ro'}"


def _in_lines(path: Path) -> Iterator[RolloutGroup]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().removeprefix("\ufeff"):
                yield group_in_line(text, RolloutGroup, f"{path}:{number}")


def group_in_line(text: str | bytes, kind: type[G], place: str) -> G:
    """`kind` is `RolloutGroup`, or a struct with some of its fields. Raises `SetupError`."""
    try:
        group = from_json(text, kind)
    except (ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise SetupError(f"{place}: not a group as `run` writes it: {error}") from None
    if group.format_version > FORMAT_VERSION:
        raise SetupError(f"{place}: format version {group.format_version} needs a newer release")
    return group
