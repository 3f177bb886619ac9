"""A group as one line of the list. Token arrays are skipped, not decoded."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

import msgspec

from rollout_schemas.records import (
    UNKNOWN_TOOL,
    Message,
    PolicySpan,
    Purpose,
    Status,
    StopReason,
    ToolFailure,
)
from rollout_worker.scoring.advantages import mean_and_std
from rollout_worker.store.group_index import FailedPart, Summary
from rollout_worker.viewer.transcripts import excerpt

Metrics = dict[str, float | None]

_STOP_REASONS: tuple[StopReason, ...] = get_args(StopReason)
_MAX_SHOWN_REWARDS = 64
_MAX_FAILED_PARTS = 64
_MAX_FAILURE_CHARS = 500


class CallOutline(msgspec.Struct, gc=False):
    """A `ToolCallRecord` without its arguments, which the turn's messages hold too."""

    name: str
    result: str
    failed: bool
    failure: ToolFailure | None = None


class TurnOutline(msgspec.Struct, gc=False):
    """A `TurnRecord` without its token arrays."""

    messages: list[Message]
    policy_spans: list[PolicySpan]
    tool_calls: list[CallOutline] = []
    attempts: int | None = None
    prompt_messages: list[Message] | None = None


class CompletionOutline(msgspec.Struct, gc=False):
    """The fields of a `RolloutCompletion` that the list shows or searches."""

    turns: list[TurnOutline]
    stop_reason: StopReason
    reward: float | None = None
    raw_reward: float | None = None
    rewards: dict[str, float | None] = {}
    error: str | None = None
    reward_errors: dict[str, str] = {}
    agent_result: Any = None


class GroupOutline(msgspec.Struct, kw_only=True):
    """The fields of a `RolloutGroup` that the list shows or searches."""

    format_version: int = 1
    group_id: str
    task_id: str | None
    status: Status
    reason: str | None
    prompt: list[Message]
    data: dict[str, Any]
    environment: str | None = None
    agent: str | None = None
    teacher: str | None = None
    purpose: Purpose = "train"
    completions: list[CompletionOutline]
    metrics: Metrics


def summary_of(group: GroupOutline) -> Summary:
    completions, metrics = group.completions, group.metrics
    turns = [turn for completion in completions for turn in completion.turns]
    spans = [span for turn in turns for span in turn.policy_spans]
    stops = Counter(completion.stop_reason for completion in completions)
    unscored = Counter(completion.stop_reason for completion in completions if completion.reward is None)
    rewards = [_raw_reward(completion, group) for completion in completions]
    scored = [reward for reward in rewards if reward is not None]
    mean, spread = mean_and_std(scored) if scored else (None, None)
    failures = dict.fromkeys(part for item in completions for part in _failed_parts(item, group))
    return Summary(
        group_id=group.group_id,
        task_id=group.task_id,
        status=group.status,
        reason=group.reason,
        prompt=excerpt(group.prompt),
        completions=len(completions),
        reward=mean,
        spread=spread,
        rewards=msgspec.json.encode(rewards[:_MAX_SHOWN_REWARDS]).decode(),
        stops=msgspec.json.encode(dict(stops)).decode(),
        unscored=msgspec.json.encode(dict(unscored)).decode(),
        failures=msgspec.json.encode(list(failures)[:_MAX_FAILED_PARTS]).decode(),
        worst_stop=max(map(_STOP_REASONS.index, stops), default=None),
        oldest_version=min((span.version for span in spans), default=None),
        newest_version=max((span.version for span in spans), default=None),
        disagreement=metrics.get("disagreement_max"),
        tokens=int(metrics.get("generated_tokens") or sum(span.end - span.start for span in spans)),
        purpose=group.purpose,
    )


def _raw_reward(completion: CompletionOutline, group: GroupOutline) -> float | None:
    if group.teacher and not completion.rewards:
        return None  # its 0 is a placeholder
    if completion.reward is None or completion.raw_reward is None:
        return completion.reward
    return completion.raw_reward


def _failed_parts(completion: CompletionOutline, group: GroupOutline) -> Iterator[FailedPart]:
    environment = group.environment
    yield from (FailedPart("reward", name) for name in completion.reward_errors)
    if environment in completion.reward_errors:
        yield FailedPart("environment", environment)
    for turn in completion.turns:
        if (turn.attempts or 1) > max(1, len(turn.policy_spans)):  # a change of weights takes a call too
            yield FailedPart("server", "")
        for call in turn.tool_calls:
            if call.failed:
                name = UNKNOWN_TOOL if call.failure == "unknown_tool" else call.name
                yield FailedPart("tool", name[:_MAX_FAILURE_CHARS] or UNKNOWN_TOOL)
    if group.teacher and (completion.error or "").startswith(f"teacher {group.teacher}: "):
        yield FailedPart("teacher", group.teacher)
    error = completion.error if completion.stop_reason in ("error", "timeout") else None
    if error and error.startswith("environment "):
        yield FailedPart("environment", environment)
    elif error and error.startswith(f"agent {group.agent}: "):
        yield FailedPart("agent", group.agent)
    elif error and not error.startswith("tool "):  # that one has its call
        yield FailedPart("server", None, error[:_MAX_FAILURE_CHARS])


def raw_reward_of(metrics: Metrics) -> float | None:
    """A normaliser would flatten the trend."""
    return metrics.get("raw_reward_mean", metrics.get("reward_mean"))


def searchable_text(group: GroupOutline) -> str:
    turns = [turn for item in group.completions for turn in item.turns]
    messages = [message for turn in turns for message in (*(turn.prompt_messages or ()), *turn.messages)]
    said = [
        [message.get(key) for key in ("content", "reasoning_content")]
        + [call.get("function") for call in message.get("tool_calls") or () if isinstance(call, dict)]
        for message in (*group.prompt, *messages)
    ]
    errors = [
        [item.error, item.agent_result, [f"{name}: {error}" for name, error in item.reward_errors.items()]]
        + [call.result for turn in item.turns for call in turn.tool_calls if call.failed]
        for item in group.completions
    ]
    texts = _texts([group.group_id, group.task_id, group.reason, group.data, said, errors])
    return "\n".join(dict.fromkeys(texts))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
