"""Combines each completion's raw rewards, and decides whether the group can be trained on."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from rollout_schemas.records import RolloutCompletion
from rollout_worker.plugins.outcomes import MAX_REWARD, Score
from rollout_worker.scoring.advantages import Estimator, advantages, mean_and_std


def combine_rewards(
    completion: RolloutCompletion, scores: Mapping[str, Score], weights: Mapping[str, float]
) -> None:
    """Set `rewards`, and either `reward` or `error`. A sum with a failed part is no reward."""
    completion.rewards = {name: None if isinstance(score, str) else score for name, score in scores.items()}
    failures = [f"reward {name}: {score}" for name, score in scores.items() if isinstance(score, str)]
    parts = [weights[name] * value for name, value in completion.rewards.items() if value is not None]
    if failures:
        completion.error = "; ".join(failures)
    elif not parts:
        completion.error = "no reward applies: each returned None"
    elif not sum(map(abs, parts)) <= MAX_REWARD:
        completion.error = "the weighted sum of the rewards is too large"
    else:
        completion.reward = completion.raw_reward = math.fsum(parts)


def failure_of(completions: Sequence[RolloutCompletion]) -> str | None:
    """Why the group has too few scored completions to give a baseline, if it has."""
    scored = sum(completion.reward is not None for completion in completions)
    if scored >= min(2, len(completions)):
        return None
    causes = Counter(item.error or item.stop_reason for item in completions if item.reward is None)
    return f"{scored} of {len(completions)} completions were scored: {causes.most_common(1)[0][0]}"


def set_advantages(completions: Sequence[RolloutCompletion], estimator: Estimator) -> None:
    values = advantages([completion.reward for completion in completions], estimator)
    for completion, advantage in zip(completions, values, strict=True):
        completion.advantage = advantage


def reward_figures(completions: Sequence[RolloutCompletion]) -> dict[str, float | None]:
    rewards = [completion.reward for completion in completions if completion.reward is not None]
    mean, std = mean_and_std(rewards) if rewards else (None, None)
    return {
        "reward_mean": mean,
        "reward_std": std,
        "zero_variance": float(std == 0) if len(rewards) > 1 else None,
        "num_scored": len(rewards),
    }
