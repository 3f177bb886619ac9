"""`rollout-worker init`: writes files to start from."""

import shlex
from importlib import resources
from pathlib import Path

from rollout_worker.errors import SetupError

_FILES = ("worker.toml", "rewards.py", "tasks.jsonl")


def write_starter(folder: Path) -> None:
    if taken := [str(folder / name) for name in _FILES if (folder / name).exists()]:
        raise SetupError(f"nothing was written, because this exists already: {', '.join(taken)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes(
                resources.files("rollout_worker").joinpath("starter", name).read_bytes()
            )
    except OSError as error:
        raise SetupError(f"{folder} cannot be written: {error.strerror}") from None
    tasks, config = (shlex.quote(str(folder / name)) for name in ("tasks.jsonl", "worker.toml"))
    print(f"Wrote {', '.join(_FILES)}. Next:\n  rollout-worker run {tasks} --config {config}")
