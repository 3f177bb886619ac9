"""The table that `run` prints at its end."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from rollout_metrics.aggregates.passes import Passes, count_solved
from rollout_schemas import RolloutGroup
from rollout_schemas.conversations import tool_call_counts

_ERRORS_SHOWN = 3
_ERRORS_KEPT = 100
_TOOL_ERROR_CHARS = 200


class RunSummary:
    """Running totals of the groups that `run` has finished."""

    def __init__(self) -> None:
        self._statuses: Counter[str] = Counter()
        self._stops: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._tool_errors: Counter[str] = Counter()
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._passes = Passes()

    @property
    def has_usable_groups(self) -> bool:
        return self._statuses["delivered"] > 0

    def add(self, group: RolloutGroup, is_new: bool = True) -> None:
        """A group from before `--resume` is not new, and counts in all but the speed."""
        self._statuses[group.status] += 1
        if is_new:
            self._note("generated_tokens", group.metrics.get("generated_tokens"))
        rewards = [item.reward for item in group.completions if item.reward is not None]
        task = group.task_id, group.prompt, group.data
        self._passes.count(task, len(rewards), count_solved(group.metrics, rewards))
        for name in ("zero_variance", "scoring_time_ms", "wait_scoring_ms"):
            self._note(name, group.metrics.get(name))
        self._note("solved", group.metrics.get("num_solved"))
        for completion in group.completions:
            self._stops[completion.stop_reason] += 1
            self._note("reward", completion.reward)
            self._note("turns", len(completion.turns))
            self._note("duration_s", completion.total_duration_s)
            for name, value in completion.rewards.items():
                self._note(f"rewards/{name}", value)
            calls, failed_calls = tool_call_counts(completion)
            self._note("tool_calls", calls)
            self._note("tool_failed", failed_calls)
            if group.agent and completion.turns:
                self._note("samples", sum(turn.prompt_ids is not None for turn in completion.turns))
            if completion.error:
                _count_error(self._errors, completion.error)
            for turn in completion.turns:
                for call in turn.tool_calls:
                    if call.failure in ("error", "timeout"):
                        _count_error(self._tool_errors, f"{call.name}: {call.result[:_TOOL_ERROR_CHARS]}")

    def note(self) -> str:
        return f"mean reward {self._mean('reward', '.3f')}"

    def table(self, wall_s: float) -> Table:
        tokens = self._sums["generated_tokens"]
        rows = [
            ("Groups", _tally(self._statuses)),
            ("Rollouts", _tally(self._stops)),
            ("Mean reward", self._mean("reward", ".3f")),
            *(
                (f"  {key.removeprefix('rewards/')}", self._mean(key, ".3f"))
                for key in sorted(self._counts)
                if key.startswith("rewards/")
            ),
            ("Solved", f"{self._sums['solved']:.0f} of {self._counts['reward']} scored rollouts"),
            *self._pass_rows(),
            (
                "Groups with equal rewards",
                f"{self._sums['zero_variance']:.0f} of {self._counts['zero_variance']}",
            ),
            ("Turns a rollout", self._mean("turns", ".1f")),
            *([("Samples a rollout", self._mean("samples", ".1f"))] if self._counts["samples"] else []),
            ("Tool calls", f"{self._sums['tool_calls']:.0f} ({self._sums['tool_failed']:.0f} failed)"),
            *(
                (f"  raised or timed out ({count})", error)
                for error, count in self._tool_errors.most_common(_ERRORS_SHOWN)
            ),
            ("Generated", f"{tokens:,.0f} tokens in {wall_s:.1f} s: {tokens / wall_s:,.0f} tok/s"),
            ("Mean rollout time", f"{self._mean('duration_s', '.2f')} s"),
            ("Mean scoring time", f"{self._mean('scoring_time_ms', '.1f')} ms"),
            ("Mean wait for scoring", f"{self._mean('wait_scoring_ms', '.1f')} ms"),
            *((f"Unscored ({count})", error) for error, count in self._errors.most_common(_ERRORS_SHOWN)),
        ]
        table = Table(show_header=False)
        for name, value in rows:  # as Text, because an error may hold what looks like markup
            table.add_row(Text(name), Text(value if value.isprintable() else repr(value)))
        return table

    def _pass_rows(self) -> Iterator[tuple[str, str]]:
        report = self._passes.report() or {"values": []}
        for item in report["values"]:
            which = f" (the {item['tasks']:,} tasks with {item['k']} or more scored rollouts)"
            yield f"pass@{item['k']}", f"{item['pass']:.3f}" + which * (item["tasks"] < report["tasks"])

    def _note(self, key: str, value: float | None) -> None:
        if value is not None:
            self._sums[key] += value
            self._counts[key] += 1

    def _mean(self, key: str, style: str) -> str:
        return format(self._sums[key] / self._counts[key], style) if self._counts[key] else "-"


def _count_error(counts: Counter[str], error: str) -> None:
    if error in counts or len(counts) < _ERRORS_KEPT:
        counts[error] += 1


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
