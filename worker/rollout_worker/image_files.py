"""The folder beside a file of groups or samples that holds their images, each named by its hash."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from rollout_worker.images import SHA256, format_of

# `run` writes to a file with this ending until it may replace an earlier run's.
PARTIAL_ENDING = re.compile(r"(\.\d+)?\.partial$")
_ENDINGS = ("png", "jpeg", "gif", "webp")


def folder_beside(file: Path) -> Path:
    """An unfinished run's file shares the folder of the name that it is to get."""
    return file.with_name(f"{PARTIAL_ENDING.sub('', file.name)}.images")


def write_images(folder: Path, images: Mapping[str, bytes]) -> None:
    """A file that is there is whole, also after a crash. No image makes no folder."""
    for sha256, content in images.items():
        if not (path := folder / f"{sha256}.{format_of(content)}").exists():
            folder.mkdir(exist_ok=True)
            unfinished = folder / f".{sha256}.{os.getpid()}"
            unfinished.write_bytes(content)
            unfinished.replace(path)


def read_image(folder: Path, sha256: str) -> bytes:
    """Raises `FileNotFoundError`."""
    for ending in _ENDINGS if SHA256.fullmatch(sha256) else ():
        if (path := folder / f"{sha256}.{ending}").is_file():
            return path.read_bytes()
    raise FileNotFoundError(f"{folder} does not hold the image {sha256[:64]}")
