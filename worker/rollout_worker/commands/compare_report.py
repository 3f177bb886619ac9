"""The difference between two runs, over the tasks that both have scored."""

import heapq
from collections import Counter
from pathlib import Path
from typing import Any

from rollout_metrics.aggregates.passes import pass_at_k, usual_ks
from rollout_metrics.task_mean import TaskMean
from rollout_worker.store.paired_tasks import RunTotals, TaskTotals, paired_tasks

FORMAT_VERSION = 1
_EXAMPLES = 3
_SAME_WITHIN = 1e-9  # sums of the same rewards in another order differ in their last digits
_NOTES = ("only_a", "only_b", "unscored", "different_task", "changed_prompt", "several_prompts")


class _Measure:
    """One figure of each paired task, in both runs."""

    def __init__(self) -> None:
        self._a, self._b, self._difference, self._step = TaskMean(), TaskMean(), TaskMean(), TaskMean()

    def add(self, a: float, b: float, step: float) -> None:
        self._a.add(a)
        self._b.add(b)
        self._difference.add(b - a)
        self._step.add(step)

    def report(self, widest: float = 1.0) -> dict[str, Any]:
        """`widest` is the largest difference that the figure's range allows."""
        difference = self._difference
        interval = difference.interval(self._step.mean)
        return {
            "tasks": difference.tasks,
            "a": self._a.mean,
            "b": self._b.mean,
            "difference": difference.mean,
            "interval": interval and (max(interval[0], -widest), min(interval[1], widest)),
        }


class _Comparison:
    def __init__(self, a: RunTotals, b: RunTotals, top: int) -> None:
        self._runs, self._top = (a, b), top
        self._reward = _Measure()
        self._passes: dict[int, _Measure] = {}
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {name: [] for name in _NOTES}
        self._changes: list[tuple[float, TaskTotals, TaskTotals]] = []

    def add(self, a: TaskTotals | None, b: TaskTotals | None) -> None:
        if a and b:
            if a.prompt != b.prompt and a.answer != b.answer:
                self._note("different_task", a)
            elif a.scored and b.scored:
                self._add_pair(a, b)
            else:
                self._note("unscored", a)
        elif alone := a or b:
            self._note("only_a" if a else "only_b", alone)

    def _add_pair(self, a: TaskTotals, b: TaskTotals) -> None:
        if max(a.prompt_count, b.prompt_count) > 1:
            self._note("several_prompts", a)
        elif a.prompt != b.prompt:
            self._note("changed_prompt", a)
        scored = min(a.scored, b.scored)
        span = max(run.highest_reward for run in self._runs) - min(run.lowest_reward for run in self._runs)
        self._reward.add(a.reward, b.reward, span / scored)
        # Powers of two only: another k would be reported for just the tasks of that very size.
        for k in usual_ks(1 << scored.bit_length() - 1):
            chances = pass_at_k(a.scored, a.solved, k), pass_at_k(b.scored, b.solved, k)
            self._passes.setdefault(k, _Measure()).add(*chances, k / scored)
        change = b.reward - a.reward
        if abs(change) <= _SAME_WITHIN * span or not span:
            self._counts["same"] += 1
            return
        self._counts["higher" if change > 0 else "lower"] += 1
        push = heapq.heappush if len(self._changes) < self._top else heapq.heappushpop
        push(self._changes, (abs(change), a, b))

    def _note(self, name: str, task: TaskTotals) -> None:
        self._counts[name] += 1
        self._examples[name] = sorted([*self._examples[name], task.label])[:_EXAMPLES]

    def report(self) -> dict[str, Any]:
        a, b = self._runs
        # A few tasks need not show the whole range, so it is taken to hold 0 and 1.
        widest = max(a.highest_reward, b.highest_reward, 1.0) - min(a.lowest_reward, b.lowest_reward, 0.0)
        moves = {name: self._counts[name] for name in ("higher", "lower", "same")}
        return {
            "format_version": FORMAT_VERSION,
            **{
                name: {"path": str(run.path), "scored": run.scored, "unscored": run.unscored}
                for name, run in (("a", a), ("b", b))
            },
            "reward": self._reward.report(widest) | moves if any(moves.values()) else None,
            "pass_at": {str(k): measure.report() for k, measure in sorted(self._passes.items())},
            "changed_most": [
                {"task": old.label, "a": _of_task(old), "b": _of_task(new)}
                for _, old, new in sorted(self._changes, reverse=True)
            ],
            "notes": {
                name: {"tasks": self._counts[name], "examples": self._examples[name]} for name in _NOTES
            },
            "changed_settings": {
                name: {"a": values, "b": others}
                for name, values in a.settings.items()
                if (others := b.settings.get(name)) and sorted(map(repr, values)) != sorted(map(repr, others))
            },
        }


def compare_runs(path_a: Path, path_b: Path, by_prompt: bool, top: int) -> dict[str, Any]:
    """What `compare --json` prints. Differences are B minus A. Raises `SetupError`."""
    a, b = RunTotals(path_a), RunTotals(path_b)
    comparison = _Comparison(a, b, top)
    for pair in paired_tasks(a, b, by_prompt):
        comparison.add(*pair)
    return comparison.report()


def _of_task(task: TaskTotals) -> dict[str, float]:
    return {"reward": task.reward, "scored": task.scored, "solved": task.solved}
