"""pass@k over a file of rollouts: our groups, or a row for each rollout, as NeMo Gym writes them."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rollout_metrics.aggregates.strings import fingerprint

MAX_TASKS = 250_000
_MAX_K = 1024
_SOLVED_AT = 1.0


def pass_at_k(scored: int, solved: int, k: int) -> float:
    """The chance that `k` of these rollouts, drawn without replacement, hold a solved one."""
    return 1 - math.comb(scored - solved, k) / math.comb(scored, k)


def usual_ks(most: int) -> list[int]:
    """The values of k to report for tasks of up to `most` scored rollouts: powers of two, and `most`."""
    most = min(_MAX_K, most)
    return sorted({2**power for power in range(most.bit_length())} | {most} - {0})


def mean_passes(outcomes: Mapping[tuple[int, int], int]) -> Iterator[tuple[int, float, int]]:
    """Each usual k, the mean pass@k of the tasks that have k scored rollouts, and how many those are.

    `outcomes` counts the tasks by their scored and solved rollouts.
    """
    for k in usual_ks(max((scored for scored, _ in outcomes), default=0)):
        able = {counts: tasks for counts, tasks in outcomes.items() if counts[0] >= k}
        passed = math.fsum(pass_at_k(*counts, k) * tasks for counts, tasks in able.items())
        yield k, passed / sum(able.values()), sum(able.values())


class Passes:
    """Counts each task's solved rollouts, for pass@k.

    A task's rollouts may be anywhere in the file.

    Beyond `MAX_TASKS`, only tasks whose hash is under a bound are followed: an even sample of them, each
    with all of its rollouts.
    """

    def __init__(self) -> None:
        self._tasks: dict[int, tuple[int, int]] = {}  # how many were scored, and how many solved
        self._halvings = 0
        self._scored = self._unscored = 0

    def add(self, row: dict[str, Any], request: dict[str, Any] | None) -> None:
        completions = row.get("completions")
        if isinstance(completions, list) and all(_is_rollout(item) for item in completions):
            rollouts = completions
        elif _is_rollout(row):
            rollouts = [row]
        else:
            return
        rewards = [reward for reward in map(_reward_of, rollouts) if reward is not None]
        self._unscored += len(rollouts) - len(rewards)
        self.count(self._task_of(row, request), len(rewards), count_solved(row.get("metrics"), rewards))

    def count(self, identity: object, scored: int, solved: int) -> None:
        """Add rollouts to a task's. `identity` is any JSON value that tells it from other tasks."""
        if not scored:
            return
        self._scored += scored
        task = int.from_bytes(fingerprint(json.dumps(identity, sort_keys=True)))
        if task < 2**64 >> self._halvings:
            scored_before, solved_before = self._tasks.get(task, (0, 0))
            self._tasks[task] = scored_before + scored, solved_before + solved
        if len(self._tasks) > MAX_TASKS:
            self._halvings += 1
            bound = 2**64 >> self._halvings
            self._tasks = {task: counts for task, counts in self._tasks.items() if task < bound}

    def report(self) -> dict[str, Any] | None:
        if not (self._scored or self._unscored):
            return None
        values = [
            {"k": k, "pass": mean, "tasks": tasks << self._halvings}
            for k, mean, tasks in mean_passes(Counter(self._tasks.values()))
        ]
        return {
            "tasks": len(self._tasks) << self._halvings,
            "scored": self._scored,
            "unscored": self._unscored,
            "is_estimate": self._halvings > 0,
            "values": values,
        }

    def _task_of(self, row: dict[str, Any], request: dict[str, Any] | None) -> object:
        if row.get("_ng_task_index") is not None:
            return row["_ng_task_index"], row.get("agent_ref")
        # Not the whole request, in which each repeat may have a seed of its own.
        asked = [request.get(name) for name in ("input", "instructions", "tools")] if request else None
        if asked or row.get("task_id") is not None:
            return row.get("task_id"), asked, row.get("data")
        return row.get("group_id") or self._scored  # a row that names no task is one by itself


def _is_rollout(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("reward", ""), int | float | None)


def _reward_of(rollout: dict[str, Any]) -> float | None:
    """NeMo Gym marks a rollout that could not be scored with `mask_sample`, and gives it a reward too."""
    reward, raw = rollout["reward"], rollout.get("raw_reward")
    if reward is None or rollout.get("mask_sample") or not -math.inf < reward < math.inf:
        return None
    return raw if isinstance(raw, int | float) else reward


def count_solved(metrics: object, rewards: Sequence[float]) -> int:
    """A group's own count comes first, because it was made by the run's own definition of solved."""
    if isinstance(metrics, dict) and metrics.get("num_scored") == len(rewards):
        solved = metrics.get("num_solved")
        if isinstance(solved, int | float) and 0 <= solved <= len(rewards):
            return int(solved)
    return sum(reward >= _SOLVED_AT for reward in rewards)
