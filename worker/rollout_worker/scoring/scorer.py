"""From a group's raw scores to its rewards and advantages: normalise, join ensembles, sum, compare."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from rollout_schemas.records import TRUNCATING_STOPS, RolloutCompletion
from rollout_worker.config.scoring import EnsembleConfig, ScoredConfig, ScoringConfig
from rollout_worker.failures import CallError, Failure
from rollout_worker.isolation.outcomes import MAX_REWARD, Score, TurnScores, total_of
from rollout_worker.scoring.credit import Credit, writable_path
from rollout_worker.scoring.digests import options_digest, scoring_version
from rollout_worker.scoring.ensembles import join, member_values
from rollout_worker.scoring.normalizer import Normalizer
from rollout_worker.scoring.solving import Solving


class ScorerConfig(Protocol):
    """The sections of the config that a `Scorer` reads."""

    @property
    def scoring(self) -> ScoringConfig: ...
    @property
    def scored(self) -> Mapping[str, ScoredConfig]: ...
    @property
    def ensembles(self) -> Mapping[str, EnsembleConfig]: ...
    @property
    def folder(self) -> Path: ...


def scorable_of(
    completions: Sequence[RolloutCompletion], needs_teacher: bool = False
) -> dict[int, RolloutCompletion]:
    """By index, those in which the model spoke, and that then ended or reached a limit, rather than failed.

    With `needs_teacher`, one without a teacher's logprobs is left out, so that it yields no sample.
    """
    return {
        index: item
        for index, item in enumerate(completions)
        if item.turns
        and item.stop_reason in ("completed", *TRUNCATING_STOPS)
        and not (needs_teacher and item.turns[0].teacher_logprobs is None)
    }


class Scorer:
    """Turns a group's raw scores into its rewards and advantages.

    A failure is never a reward: its completion is unscored, and stays out of the baseline and the normaliser.
    """

    def __init__(self, config: ScorerConfig) -> None:
        scoring, scored = config.scoring, config.scored
        methods = {name: item.normalize for name, item in scored.items() if item.normalize}
        self.normalizer = Normalizer(methods, scoring.normalize_warmup, scoring.normalize_clip)
        for name, stats in self.normalizer.stats.items():
            stats.options = options_digest(scored[name])
        self.version = scoring_version(scoring, scored, config.ensembles)
        self.solving = Solving(scoring, scored, config.ensembles)
        self._ensembles = config.ensembles
        self._members = {member for ensemble in config.ensembles.values() for member in ensemble.members}
        # Stored rollouts can hold the reward of an environment that the config does not name.
        self._weights = defaultdict(lambda: 1.0, {name: item.weight for name, item in scored.items()})
        self._weights |= {name: ensemble.weight for name, ensemble in config.ensembles.items()}
        self.credit = Credit(scoring, self._weights, config.folder)

    async def score(
        self,
        completions: Sequence[RolloutCompletion],
        scores: Mapping[int, Mapping[str, Score]],
        is_eval: bool = False,
    ) -> str | None:
        """Fill the completions in, from `scores` by index. Return why the group fails, if it does.

        An evaluation's rewards stay raw, so that they compare across a run, and it needs no baseline.
        Score one group at a time: if the estimator fails, the normaliser goes back to how it was.
        """
        for index, own in scores.items():
            self._take(completions[index], own)
        stats_before = {}
        if self.normalizer.stats and not is_eval and not failure_of(completions):
            stats_before = self.normalizer.learn(completions)  # first, so that one scale holds for all
            for completion in completions:
                if completion.reward is not None:
                    completion.normalized_rewards = self.normalizer.scaled(completion.rewards)
                    self._sum(completion)
        if failure := failure_of(completions, least=1 if is_eval else 2):
            return failure
        try:
            await self.credit.assign([item for item in completions if item.reward is not None], self._parts)
        except CallError as error:
            self.normalizer.go_back(stats_before)
            return None if is_eval else str(error)
        return None

    def _take(self, completion: RolloutCompletion, scores: Mapping[str, Score]) -> None:
        """A sum with a failed part is no reward. An ensemble is such a part only if it lacks members."""
        completion.scoring_version = self.version
        by_turn = {name: score for name, score in scores.items() if isinstance(score, TurnScores)}
        if by_turn:
            scores = {**scores, **{name: self._record(completion, name, by_turn[name]) for name in by_turn}}
        completion.rewards = {name: total_of(score) for name, score in scores.items()}
        completion.reward_errors = errors = {
            name: score.message for name, score in scores.items() if isinstance(score, Failure)
        }
        failures = [f"reward {name}: {error}" for name, error in errors.items() if name not in self._members]
        for name, ensemble in self._ensembles.items():
            raw = member_values(ensemble, completion.rewards)
            causes = [f"{member}: {errors[member]}" for member in ensemble.members if member in errors]
            if len(raw) >= ensemble.min_members:
                completion.rewards[name] = join(ensemble, raw, raw, self._weights)
            elif raw or causes:
                completion.rewards[name] = None
                lack = f"{len(raw)} members gave a value, and min_members is {ensemble.min_members}"
                failures.append(f"ensemble {name}: {'; '.join([lack, *causes])}")
        if failures:
            completion.error = "; ".join(failures)
        else:
            self._sum(completion)
            completion.raw_reward = completion.reward
        for turn in completion.turns if by_turn and completion.reward is not None else ():
            if names := turn.rewards.keys() - self._members:
                turn.reward = math.fsum(self._weights[name] * turn.rewards[name] for name in names)

    def _record(self, completion: RolloutCompletion, name: str, scores: TurnScores) -> Score:
        """Write a reward's raw values into the turns, or return why they cannot be used."""
        if name in self.normalizer.methods:
            return Failure("bad_result", "gave a value for each turn, so it cannot have `normalize`")
        if abs(self._weights[name]) * sum(abs(value or 0) for value in scores.by_turn) > MAX_REWARD:
            return Failure("bad_result", "its weighted values for the turns are too large")
        for turn, value in zip(writable_path(completion), scores.by_turn, strict=False):
            if value is not None:
                turn.rewards[name] = value
        return scores

    def _parts(self, completion: RolloutCompletion) -> dict[str, float]:
        """The values that count in its sum, before their weights. This also sets its `disagreement`."""
        values = completion.rewards | completion.normalized_rewards
        gaps = []
        for name, ensemble in self._ensembles.items():
            if values.get(name) is not None:
                scaled = member_values(ensemble, values)
                values[name] = join(
                    ensemble, member_values(ensemble, completion.rewards), scaled, self._weights
                )
                gaps += [max(scaled.values()) - min(scaled.values())] if len(scaled) > 1 else []
        completion.disagreement = max(gaps, default=None)
        return {
            name: value
            for name, value in values.items()
            if value is not None and name not in self._members and self._weights[name]
        }

    def _sum(self, completion: RolloutCompletion) -> None:
        parts = [self._weights[name] * value for name, value in self._parts(completion).items()]
        completion.reward = None
        if not parts:
            completion.error = "no reward applies: each returned None, or has weight 0"
        elif not sum(map(abs, parts)) <= MAX_REWARD:
            completion.error = "the weighted sum of the rewards is too large"
        else:
            completion.reward = math.fsum(parts)


def failure_of(completions: Sequence[RolloutCompletion], least: int = 2) -> str | None:
    """Why the group has too few scored completions, if it has. A baseline takes two."""
    scored = sum(completion.reward is not None for completion in completions)
    if scored >= min(least, len(completions)):
        return None
    causes = Counter(item.error or item.stop_reason for item in completions if item.reward is None)
    return f"{scored} of {len(completions)} completions were scored: {causes.most_common(1)[0][0]}"
