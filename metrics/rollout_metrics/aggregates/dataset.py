"""Sums up rows of tasks or of rollouts in one pass, in bounded memory."""

import json
from typing import Any

import numpy as np

from rollout_metrics.aggregates.keys import Keys
from rollout_metrics.aggregates.passes import Passes

FORMAT_VERSION = 1
# Each statistic of a request, and NeMo Gym's name for it.
REQUEST_FIGURES = {
    "tools": "Number of tools",
    "words": "Json-dumped number of words (proxy for token count)",
    "turns": "Number of turns",
    "temperature": "Temperature",
}
# In NeMo Gym's rows, the request's statistics stand for these. Tools' schemas would add hundreds of keys.
_SUMMED_UP = {"responses_create_params": ("input", "tools", "temperature"), "response": ("tools",)}

_PLACEHOLDERS = ("reward", "advantage")


class Aggregates:
    """The running statistics of a file, to which rows are added one at a time."""

    def __init__(self) -> None:
        self._examples = 0
        self._requests, self._keys, self._passes = Keys(), Keys(), Passes()

    def add(self, row: dict[str, Any], request: dict[str, Any] | None) -> None:
        """`request` is what the row asks of the model, as the body of a call to the Responses API."""
        self._examples += 1
        row = _without_placeholders(row)
        if request is not None:
            self._requests.add(_statistics_of(request))
        self._keys.add(_other_keys(row))
        self._passes.add(row, request)

    def report(self) -> dict[str, Any]:
        requests = self._requests.report()
        return {
            "format_version": FORMAT_VERSION,
            "examples": self._examples,
            "requests": {name: requests.get(name, {}).get("numbers") for name in REQUEST_FIGURES},
            "pass_at_k": self._passes.report(),
            "keys": self._keys.report(),
            "has_pooled_keys": self._keys.has_pooled,
        }


def _without_placeholders(row: dict[str, Any]) -> dict[str, Any]:
    """A group with a teacher and no reward has zeros in the place of rewards, and so have its samples."""
    completions, metrics = row.get("completions"), row.get("metrics")
    if row.get("teacher") and isinstance(completions, list):
        if all(isinstance(item, dict) and item.get("rewards") == {} for item in completions):
            return row | {"completions": list(map(_without_reward, completions))}
    elif row.get("teacher_log_probs") and isinstance(metrics, dict) and "reward_mean" not in metrics:
        return _without_reward(row) | {"metrics": _without_reward(metrics)}
    return row


def _without_reward(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _PLACEHOLDERS}


def _statistics_of(request: dict[str, Any]) -> dict[str, Any]:
    """As NeMo Gym defines them: a turn is a user's message, and a request with none is left out."""
    items, tools, temperature = request.get("input"), request.get("tools"), request.get("temperature")
    turns = int(isinstance(items, str))
    if isinstance(items, list):
        turns = sum(isinstance(item, dict) and item.get("role") == "user" for item in items)
    return {
        "tools": len(tools) if isinstance(tools, list) else None,
        "words": _count_words(json.dumps(request)),
        "turns": turns or None,
        "temperature": temperature if isinstance(temperature, int | float) else None,
    }


def _count_words(dumped: str) -> int:
    """`len(dumped.split())`, without an object for each word. JSON escapes all blanks but the space."""
    is_space = np.frombuffer(dumped.encode(), np.uint8) == ord(" ")
    return 1 + int(np.count_nonzero(is_space[:-1] > is_space[1:]))


def _other_keys(row: dict[str, Any]) -> dict[str, Any]:
    for column, left_out in _SUMMED_UP.items():
        if isinstance(table := row.get(column), dict):
            row = {**row, column: {name: value for name, value in table.items() if name not in left_out}}
            if not row[column]:
                del row[column]
    return row
