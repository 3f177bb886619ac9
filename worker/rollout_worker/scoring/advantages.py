"""Advantages within one group."""

import math
from collections.abc import Sequence
from typing import Literal

Estimator = Literal["grpo", "dr_grpo", "rloo", "none"]

_GRPO_EPSILON = 1e-4


def mean_and_std(rewards: Sequence[float]) -> tuple[float, float]:
    """The sample standard deviation. Equal rewards give that reward and 0 exactly, with no rounding."""
    if min(rewards) == max(rewards):
        return rewards[0], 0.0
    mean = math.fsum(rewards) / len(rewards)
    return mean, math.sqrt(math.fsum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - 1))


def advantages(rewards: Sequence[float | None], estimator: Estimator) -> list[float | None]:
    """A reward of None stays out of the baseline, and gets no advantage."""
    scored = [reward for reward in rewards if reward is not None]
    if estimator == "none" or not scored:
        return [None] * len(rewards)
    mean, std = mean_and_std(scored)
    if estimator == "grpo":
        scale = 1 / (std + _GRPO_EPSILON)
    elif estimator == "rloo":
        scale = len(scored) / max(1, len(scored) - 1)  # makes it the distance from the others' mean
    else:
        scale = 1
    return [None if reward is None else (reward - mean) * scale for reward in rewards]
