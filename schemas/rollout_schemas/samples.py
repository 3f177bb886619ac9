"""Records to training samples."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from rollout_schemas.records import (
    UNKNOWN_TOOL,
    Float32Array,
    Int32Array,
    RolloutCompletion,
    RolloutGroup,
    RolloutSample,
    ToolCallRecord,
    TurnRecord,
)


def to_samples(group: RolloutGroup) -> list[RolloutSample]:
    """Return a sample for each unbroken run of turns in each scored completion.

    Every sampled token of those completions has mask 1 in exactly one sample.
    """
    if group.eval_only or group.status not in ("ready", "leased", "delivered"):
        return []
    samples = []
    for index, completion in enumerate(group.completions):
        if completion.reward is not None:
            runs = sampled_runs(completion.turns)
            samples += [_sample(group, index, run, number, len(runs)) for number, run in enumerate(runs)]
    return samples


def tool_metrics(turns: Iterable[TurnRecord], offered: Collection[str]) -> dict[str, float]:
    """Calls, failures and mean seconds by tool. Names that the model made up share one key."""
    by_name: dict[str, list[ToolCallRecord]] = defaultdict(list)
    for turn in turns:
        for call in turn.tool_calls:
            by_name[call.name if call.name in offered else UNKNOWN_TOOL].append(call)
    metrics: dict[str, float] = {}
    for name, calls in by_name.items():
        metrics[f"tools/{name}/call_total"] = len(calls)
        metrics[f"tools/{name}/failure_total"] = sum(call.failed for call in calls)
        metrics[f"tools/{name}/latency_s"] = sum(call.duration_s for call in calls) / len(calls)
    return metrics


def unbroken_runs(turns: Sequence[TurnRecord]) -> list[range]:
    """The indices of the turns that continue one prompt, for each turn that has a prompt of its own."""
    starts = [index for index, turn in enumerate(turns) if turn.prompt_ids is not None]
    return [range(start, end) for start, end in itertools.pairwise([*starts, len(turns)])]


def sampled_runs(turns: list[TurnRecord]) -> list[range]:
    """Those of `unbroken_runs` that give a sample."""
    return [run for run in unbroken_runs(turns) if any(len(turns[index].generation_ids) for index in run)]


def _sample(group: RolloutGroup, index: int, run: range, number: int, count: int) -> RolloutSample:
    completion = group.completions[index]
    turns = completion.turns[run.start : run.stop]
    prompt_ids = turns[0].prompt_ids
    assert prompt_ids is not None
    # Context and sampled ids alternate. What follows the last sampled token teaches nothing.
    pieces = [prompt_ids, *(ids for turn in turns for ids in (turn.generation_ids, turn.tool_response_ids))]
    pieces.pop()
    lengths = np.array([len(piece) for piece in pieces])
    turn_index: Int32Array = _by_turn(list(run), -1, np.int32, lengths)
    is_sampled = turn_index >= 0
    advantages = [completion.advantage if turn.advantage is None else turn.advantage for turn in turns]
    taught = [turn.teacher_logprobs for turn in turns if turn.teacher_logprobs is not None]
    return RolloutSample(
        group_id=group.group_id,
        completion_index=index,
        input_ids=np.concatenate(pieces),
        completion_mask=is_sampled.astype(np.int32),
        old_log_probs=_by_token([turn.generation_logprobs for turn in turns], is_sampled),
        advantage=completion.advantage,
        model_version=min(span.version for turn in turns for span in turn.policy_spans),
        metrics=_metrics(group, completion, turns),
        sample_index=number,
        sample_count=count,
        images=turns[-1].images,
        turn_index=turn_index,
        token_advantages=None if None in advantages else _by_turn(advantages, 0, np.float32, lengths),
        teacher_log_probs=_by_token(taught, is_sampled) if taught else None,
    )


def _by_turn(values: list[Any], on_context: int, dtype: type[np.generic], lengths: Int32Array) -> Any:
    """Each turn's value on all of its sampled tokens. `lengths` are of context and turns, alternately."""
    return np.array([item for value in values for item in (on_context, value)], dtype).repeat(lengths)


def _by_token(values: list[Float32Array], is_sampled: np.ndarray[Any, Any]) -> Float32Array:
    spread = np.zeros(len(is_sampled), np.float32)
    spread[is_sampled] = np.concatenate(values)
    return spread


def _metrics(group: RolloutGroup, completion: RolloutCompletion, turns: list[TurnRecord]) -> dict[str, float]:
    figures = {
        **{name: value for name, value in group.metrics.items() if not name.startswith(("tools/", "env/"))},
        "reward": completion.reward,
        **{f"rewards/{name}": value for name, value in completion.rewards.items()},
        **{f"env/{name}": value for name, value in completion.metrics.items()},
        "disagreement": completion.disagreement,
        "rollout/truncated": float(completion.truncated),
        "rollout/num_turns": len(completion.turns),
        "rollout/duration_s": completion.total_duration_s,
        **tool_metrics(turns, group.tools),
    }
    return {name: value for name, value in figures.items() if value is not None}
