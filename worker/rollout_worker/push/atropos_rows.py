"""A group as Atropos's `ScoredData`."""

import statistics
from collections import Counter
from fractions import Fraction
from typing import Any

import numpy as np

from rollout_schemas import RolloutGroup, RolloutSample, to_samples
from rollout_schemas.conversations import conversation_of
from rollout_worker.push.connection import NotTaken

_CONTEXT_MASK = -100
_CONTEXT_LOGPROB = 1.0
# Trainers shift a row by one token, and something must be left.
_FILLER_TOKENS = 2


def scored_data(group: RolloutGroup, key: str, group_size: int, max_token_len: int) -> dict[str, Any]:
    """Always `group_size` rows: Atropos queues a group of another size, but may never put it in a batch.

    A filler row trains no token. Its score makes the rows' mean that of the rollouts, each counted once.
    """
    samples = to_samples(group)
    _require_fit(samples, group_size, max_token_len)
    rows = [_row(group, sample) for sample in samples]
    counts = Counter(sample.completion_index for sample in samples)
    if group.agent and len(rows) == group_size and len(set(counts.values())) > 1:
        raise NotTaken(
            "unfit",
            f"its rollouts have unequal numbers of samples, which fill all {group_size} rows, so some would "
            "weigh more in the trainer's baseline. Raise push.group_size",
        )
    filler = {
        "tokens": np.resize(samples[0].input_ids, _FILLER_TOKENS),
        "masks": [_CONTEXT_MASK] * _FILLER_TOKENS,
        "inference_logprobs": [_CONTEXT_LOGPROB] * _FILLER_TOKENS,
        "advantages": [0.0] * _FILLER_TOKENS,
        "scores": _filler_score(group, counts, group_size),
        "messages": [],
        "overrides": {"set_advantage_to_zero": True},
    }
    rows += [filler] * (group_size - len(rows))
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in filler}
    if any(sample.advantage is None for sample in samples):
        columns["advantages"] = None
    return columns | {
        "generation_params": group.sampling,
        "group_overrides": {"group_id": group.group_id, "task_id": group.task_id, "idempotency_key": key},
    }


def _filler_score(group: RolloutGroup, sample_counts: Counter[int], group_size: int) -> float:
    """In exact arithmetic, so that equal rewards give that very reward."""
    rewards = {index: Fraction(group.completions[index].reward or 0) for index in sample_counts}
    mean = statistics.mean(rewards.values())
    excess = sum((rewards[index] - mean) * count for index, count in sample_counts.items())
    return float(mean - excess / max(1, group_size - sample_counts.total()))


def _require_fit(samples: list[RolloutSample], group_size: int, max_token_len: int) -> None:
    if not samples:
        raise NotTaken("unfit", "it has no sample to give Atropos")
    if len(samples) > group_size:
        raise NotTaken("unfit", f"it has {len(samples)} samples, and push.group_size is {group_size}")
    longest = max(len(sample.input_ids) for sample in samples)
    if 0 < max_token_len <= longest:  # as Atropos's own environments judge it
        raise NotTaken(
            "unfit", f"a sample has {longest} tokens, and the trainer's max_token_len is {max_token_len}"
        )


def _row(group: RolloutGroup, sample: RolloutSample) -> dict[str, Any]:
    completion, is_sampled = group.completions[sample.completion_index], sample.completion_mask == 1
    prompt, said = conversation_of(group, sample)
    advantages = (
        sample.token_advantages
        if any(turn.advantage is not None for turn in completion.turns)
        else np.where(is_sampled, sample.advantage or 0.0, 0.0)  # not rounded to float32
    )
    return {
        "tokens": sample.input_ids,
        "masks": np.where(is_sampled, sample.input_ids, _CONTEXT_MASK),
        "inference_logprobs": np.where(is_sampled, sample.old_log_probs, _CONTEXT_LOGPROB),
        "advantages": advantages,
        "scores": completion.reward,
        "messages": [message | {"content": message.get("content") or ""} for message in prompt + said],
        "overrides": {"completion_index": sample.completion_index, "model_version": sample.model_version},
    }
