"""`rollout-worker stats`: a file's aggregates, as a table or as JSON."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console

from rollout_metrics.aggregates.dataset import REQUEST_FIGURES
from rollout_worker.commands.stats_tables import tables_of
from rollout_worker.errors import SetupError
from rollout_worker.tasks.aggregating import aggregate_file

_GYM_FIGURES = {"mean": "Average", "min": "Min", "max": "Max", "std": "Standard deviation"}
_OWN_NAMES = ("Number of examples", "Details", *REQUEST_FIGURES.values())
# In a pipe, each key keeps to one line, for grep.
_UNFOLDED_WIDTH = 1000


def show_stats(path: Path, as_json: bool, prompt_column: str | None = None) -> None:
    report = aggregate_file(path, prompt_column)
    if prompt_column and report["examples"] and not report["requests"]["words"]:
        raise SetupError(f"{path}: no row has a prompt in the column {prompt_column!r}")
    if as_json:
        print(json.dumps(_in_gym_form(report), indent=4))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = _UNFOLDED_WIDTH
        for table in tables_of(report, console):
            console.print(table)


def _in_gym_form(report: dict[str, Any]) -> dict[str, Any]:
    """Names and rounding are those of NeMo Gym's metrics files, so that entries compare as equal."""
    form = {"Number of examples": report["examples"]}
    form |= {title: _gym_numbers(report["requests"][name]) for name, title in REQUEST_FIGURES.items()}
    for path, key in report["keys"].items():
        entry = _gym_numbers(key["numbers"]) if key["numbers"] else {}
        if strings := key["strings"]:
            entry |= {"unique_count": strings["unique"], "total_count": strings["count"]}
            entry |= {"unique_count_is_estimate": True} if strings["is_estimate"] else {}
        if entry:
            form[f'"{path}"' if path in _OWN_NAMES else path] = entry
    return form | {"Details": report}


def _gym_numbers(numbers: dict[str, Any] | None) -> dict[str, Any]:
    numbers = numbers or {"count": 0} | dict.fromkeys(_GYM_FIGURES, 0.0)
    return {
        "Total # non-null values": numbers["count"],
        **{
            title: round(numbers[name], 2 if abs(numbers[name]) >= 1 else 3)
            for name, title in _GYM_FIGURES.items()
        },
    }
