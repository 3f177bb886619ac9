"""`rollout-worker stats`: a file's aggregates, as a table or as JSON."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console

from rollout_schemas import to_json
from rollout_worker.commands.stats_tables import tables_of
from rollout_worker.errors import SetupError
from rollout_worker.nemo_gym.dataset_metrics import in_gym_form
from rollout_worker.store.database import FILE_NAME
from rollout_worker.store.reading import finished_groups
from rollout_worker.tasks.aggregating import aggregate_file, aggregate_rows

# In a pipe, each key keeps to one line, for grep.
_UNFOLDED_WIDTH = 1000


def show_stats(path: Path, as_json: bool, prompt_column: str | None = None) -> None:
    report = _aggregate(path, prompt_column)
    if prompt_column and report["examples"] and not report["requests"]["words"]:
        raise SetupError(f"{path}: no row has a prompt in the column {prompt_column!r}")
    if as_json:
        print(json.dumps(in_gym_form(report), indent=4))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = _UNFOLDED_WIDTH
        for table in tables_of(report, console):
            console.print(table)


def _aggregate(path: Path, prompt_column: str | None) -> dict[str, Any]:
    """A data folder stands for its stored groups. The JSONL files in it are the run log's."""
    if path.name == FILE_NAME or (path / FILE_NAME).is_file():
        return aggregate_rows((json.loads(to_json(group)) for group in finished_groups(path)), prompt_column)
    return aggregate_file(path, prompt_column)
