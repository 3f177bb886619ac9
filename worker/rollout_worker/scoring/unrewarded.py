"""Settles a group that has a teacher and no reward. It needs no baseline, so one completion is enough."""

from collections.abc import Collection, Mapping, Sequence

from rollout_schemas.records import RolloutCompletion
from rollout_schemas.spec import GroupSpec
from rollout_worker.isolation.outcomes import Score
from rollout_worker.scoring.scorer import failure_of

# Its zeros are no rewards, so they stay out of the run's figures and the filter.
NO_REWARD_METRICS: dict[str, float | None] = dict.fromkeys(("reward_mean", "reward_std", "zero_variance"))


def has_only_a_teacher(spec: GroupSpec, scores: Mapping[int, Mapping[str, Score]]) -> bool:
    """Whether an agent gives a reward shows only in what it returns."""
    if not spec.teacher or spec.rewards or spec.is_eval:
        return False
    return all(score is None for own in scores.values() for score in own.values())


def accept_unrewarded(completions: Sequence[RolloutCompletion], taught: Collection[int]) -> str | None:
    """Let the completions at the indices `taught` yield samples. Return why the group fails, if it does."""
    for index in taught:
        completions[index].reward = completions[index].advantage = 0.0
    return failure_of(completions, least=1)
