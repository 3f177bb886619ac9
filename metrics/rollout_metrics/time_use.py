"""Where a run's time and tokens go, in the form that `/v1/stats` and the viewer show."""

from collections.abc import Iterable
from typing import Any

from rollout_metrics.bottleneck import judge
from rollout_metrics.usage import Setup, Usage, Watch
from rollout_schemas.records import FINAL_STATUSES, RolloutGroup


def time_use(usage: Usage, watch: Watch | None, setup: Setup) -> dict[str, Any]:
    return {
        "window_s": watch.span_s if watch else None,
        "groups": int(usage.groups),
        "seconds": usage.seconds(),
        "tools": _slowest_first(usage.tool_s, usage.rollouts),
        "rewards": _slowest_first(usage.reward_s, usage.groups),
        "tokens": {status: int(usage.settled_tokens.get(status, 0)) for status in FINAL_STATUSES},
        "bottleneck": judge(usage, watch or Watch(), setup)._asdict(),
    }


def time_use_of(groups: Iterable[RolloutGroup]) -> dict[str, Any]:
    """For stored groups, whose config is not known."""
    usage = Usage()
    for group in groups:
        usage.add(group)
    return time_use(usage, None, Setup())


def _slowest_first(sums_s: dict[str, float], count: float) -> dict[str, float]:
    ranked = sorted(sums_s.items(), key=lambda item: -item[1])
    return {name: total_s / count for name, total_s in ranked if total_s and count}
