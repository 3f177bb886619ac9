"""Several rewards that judge one thing, joined into one value."""

import math
import statistics
from collections.abc import Mapping

from rollout_worker.config.scoring import EnsembleConfig


def member_values(ensemble: EnsembleConfig, rewards: Mapping[str, float | None]) -> dict[str, float]:
    """A member that failed, or does not apply, is missing."""
    return {name: value for name in ensemble.members if (value := rewards.get(name)) is not None}


def join(
    ensemble: EnsembleConfig,
    raw: Mapping[str, float],
    scaled: Mapping[str, float],
    weights: Mapping[str, float],
) -> float:
    """`scaled` has the members of `raw`, after any normaliser."""
    if ensemble.method == "majority_vote":  # on raw values, for which the threshold is meant
        return float(2 * sum(value >= ensemble.vote_threshold for value in raw.values()) > len(raw))
    low, high = min(scaled.values()), max(scaled.values())
    if ensemble.method == "min" or low == high:  # members that agree give their value, with no rounding
        return low
    if ensemble.method == "median":
        return statistics.median(scaled.values())
    total = math.fsum(weights[name] for name in scaled)
    return math.fsum(weights[name] / total * value for name, value in scaled.items())
