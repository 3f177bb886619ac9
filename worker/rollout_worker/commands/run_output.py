"""The output of `run`: groups in the tasks' order, with no harm to an earlier run's.

A group is on disk from the moment that it finishes. One that is ahead of its turn waits in a file of its
own, so it takes no memory and outlasts `kill -9`.
"""

import contextlib
import errno
import fcntl
import glob
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

from rollout_worker.errors import SetupError
from rollout_worker.image_files import PARTIAL_ENDING


class RunOutput:
    """Writes to `out`, or, if that holds earlier results, to `partial` until `replace_earlier`."""

    def __init__(self, out: Path) -> None:
        self.partial: Path | None = None
        self._path = Path(os.path.realpath(out))
        self._next = 0
        self._waiting: dict[int, Path] = {}
        self._waiting_folder: Path | None = None
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            self._is_stream = is_stream(out)
            has_results = not self._is_stream and _has_results(self._path)
            self._file = self._open_partial() if has_results else out.open("wb")
            if not self._is_stream:
                with contextlib.suppress(SetupError):  # only `--resume` must have the file to itself
                    lock(self._file, out)
        except OSError as error:
            raise SetupError(f"--out {out} cannot be written: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """After an early end, the groups that were waiting are written too, or else stay in their files."""
        with contextlib.suppress(OSError), self._file:
            for number in sorted(self._waiting):
                self._write_waiting(number)
        if self._waiting_folder:
            with contextlib.suppress(OSError):
                self._waiting_folder.rmdir()
        if self.partial and not self.partial.stat().st_size:
            self.partial.unlink()
            self.partial = None

    @property
    def count(self) -> int:
        """How many groups it has been given."""
        return self._next + len(self._waiting)

    def lacks(self, number: int) -> bool:
        return number >= self._next and number not in self._waiting

    def add(self, number: int, line: bytes) -> None:
        """`number` is the task's place in the file, from 0."""
        if number != self._next:
            path = self._folder_to_wait_in() / f"{number + 1:09}.jsonl"
            path.write_bytes(line)
            self._waiting[number] = path
            return
        self._write(line)
        self._next += 1
        while self._next in self._waiting:
            self._write_waiting(self._next)
            self._next += 1

    def replace_earlier(self) -> None:
        if not self.partial:
            return
        try:
            os.fsync(self._file.fileno())
            for folder in waiting_folders(self._path):  # they belong to the results that are replaced
                shutil.rmtree(folder)
            self.partial.replace(self._path)
        except OSError as error:
            raise SetupError(f"--out {self._path} cannot be replaced: {error.strerror}") from None
        self.partial = None

    def _write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()

    def _write_waiting(self, number: int) -> None:
        self._write(self._waiting[number].read_bytes())
        self._waiting.pop(number).unlink()

    def _open_partial(self) -> BinaryIO:
        """What an interrupted run left is an earlier result too, so its name is not used again."""
        if self._path.exists() and not os.access(self._path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        suffixes = itertools.chain([".partial"], (f".{count}.partial" for count in itertools.count(2)))
        while True:
            self.partial = self._path.with_name(self._path.name + next(suffixes))
            with contextlib.suppress(FileExistsError):
                file = self.partial.open("xb")
                break
        with contextlib.suppress(OSError):  # some file systems have no modes
            shutil.copymode(self._path, self.partial)
        return file

    def _folder_to_wait_in(self) -> Path:
        if not self._waiting_folder:
            path = self.partial or self._path
            beside = path.parent if not self._is_stream and os.access(path.parent, os.W_OK) else None
            self._waiting_folder = Path(tempfile.mkdtemp(prefix=f"{path.name}.waiting-", dir=beside))
        return self._waiting_folder


def partial_files(out: Path) -> list[Path]:
    """What runs left that were to replace `out`."""
    paths = sorted(out.parent.glob(f"{glob.escape(out.name)}.*partial"))
    return [path for path in paths if PARTIAL_ENDING.fullmatch(path.name.removeprefix(out.name))]


def waiting_folders(out: Path) -> list[Path]:
    """The folders in which a killed run left groups that were on their way to `out`."""
    return [path for path in out.parent.glob(f"{glob.escape(out.name)}.waiting-*") if path.is_dir()]


def lock(file: BinaryIO, out: Path) -> None:
    """Marks the file as in use until it is closed. Raises `SetupError` if another run has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"another run is still writing to {out}") from None
    except OSError:
        pass  # some file systems have no locks


def _has_results(out: Path) -> bool:
    return (out.exists() and out.stat().st_size > 0) or bool(waiting_folders(out))


def is_stream(out: Path) -> bool:
    """`/dev/stdout` is one even where the shell has pointed it at a file."""
    names_descriptor = os.path.realpath(out.parent) in ("/dev", os.path.realpath("/dev/fd"))
    return names_descriptor or (out.exists() and not out.is_file())
