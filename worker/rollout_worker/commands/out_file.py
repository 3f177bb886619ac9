"""The file that a command makes from stored groups."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rollout_worker.errors import SetupError


def spare_source(source: Path, out: Path) -> None:
    """A data folder also holds the run log, so no file in it is overwritten."""
    with contextlib.suppress(OSError):  # what cannot be looked at fails later, with its own reason
        if out.exists() and source.samefile(out.resolve().parent if source.is_dir() else out):
            raise SetupError(f"--out {out} would overwrite the source; choose another")


@contextlib.contextmanager
def replacing(out: Path) -> Iterator[BinaryIO]:
    """An earlier file stays as it was, unless the new one is written to its end."""
    path = Path(os.path.realpath(out))
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"--out {out} is not a file; choose another")
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise SetupError(f"--out {out} cannot be written: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
