"""Turns a finished run into what is stored: rewards, advantages, a status and the group's metrics."""

import asyncio
import logging
from collections.abc import Sequence

from rollout_metrics.instruments import WorkerMetrics
from rollout_schemas import to_msgpack
from rollout_schemas.records import Status
from rollout_worker.config.scoring import ScoringConfig
from rollout_worker.executors.packed_turns import bytes_saved_in, encode_completions
from rollout_worker.executors.protocol import GroupRun
from rollout_worker.scoring.group_metrics import GroupMetrics, environment_metrics, reward_metrics
from rollout_worker.scoring.unrewarded import NO_REWARD_METRICS, accept_unrewarded, has_only_a_teacher
from rollout_worker.scoring.versions import Scorers
from rollout_worker.service.extension import Extension
from rollout_worker.store.lifecycle import Result
from rollout_worker.turnstile import Turnstile

logger = logging.getLogger(__name__)

_LARGE_GROUP_TOKENS, _LARGE_GROUP_TURNS = 100_000, 500
_LOGGED_METRICS = ("reward_mean", "reward_std", "generation_tok_per_s", "scoring_time_ms", "wait_scoring_ms")


class ResultBuilder:
    """Scores a finished run, tells the extensions of it, and encodes it for the store."""

    def __init__(
        self,
        settings: ScoringConfig,
        scorers: Scorers,
        metrics: WorkerMetrics,
        extensions: Sequence[Extension],
        max_record_bytes: int,
    ) -> None:
        self._settings, self._scorers = settings, scorers
        self._metrics, self._extensions = metrics, extensions
        self._max_record_bytes = max_record_bytes
        self._one_at_a_time = asyncio.Lock()
        self._large_groups = Turnstile()
        self._unbuilt = 0

    @property
    def is_behind(self) -> bool:
        """Whether so many groups wait for a user's estimator that no more should start."""
        return self._unbuilt >= self._settings.max_queued_groups

    async def build(self, run: GroupRun, buffered_groups: int) -> tuple[Result, GroupMetrics]:
        """One group at a time, because a user's estimator is awaited in the middle."""
        turns = sum(len(completion.turns) for completion in run.completions)
        if run.usage.tokens > _LARGE_GROUP_TOKENS or turns > _LARGE_GROUP_TURNS:
            await self._large_groups.wait()
        self._unbuilt += 1
        try:
            async with self._one_at_a_time:
                return await self._build(run, buffered_groups)
        finally:
            self._unbuilt -= 1

    async def _build(self, run: GroupRun, buffered_groups: int) -> tuple[Result, GroupMetrics]:
        # A run that is stopped from here on has taught the normaliser, so its effects are still stored.
        completions, is_eval, fate = run.completions, run.spec.is_eval, run.fate
        # Before scoring, which the normaliser learns from; and one at a time, to hold no second copy.
        size_bytes = sum(len(encode_completions([completion])) for completion in completions)
        saved_bytes = sum(bytes_saved_in(completion.turns) for completion in completions)
        if size_bytes + saved_bytes > self._max_record_bytes:
            return self._too_large(run, size_bytes + saved_bytes), {}
        scorer = self._scorers.of(run.scoring_version) if run.scores else self._scorers.current
        is_unrewarded = has_only_a_teacher(run.spec, run.scores)
        status: Status
        reason: str | None
        if fate:
            status, reason, _ = fate
        elif is_unrewarded:
            reason = accept_unrewarded(completions, run.scores.keys())
            status = "failed" if reason else "ready"
        else:
            reason = await scorer.score(completions, run.scores, is_eval)
            status = "failed" if reason else "ready"
        for name in (name for completion in completions for name in completion.reward_errors):
            self._metrics.reward_failed(name)

        group_metrics: GroupMetrics = {
            **reward_metrics(completions, scorer.solving, scorer.credit.is_by_turn),
            **(NO_REWARD_METRICS if is_unrewarded else {}),
            **run.teacher_metrics,
            **environment_metrics(completions),
            "generated_tokens": run.usage.tokens,
            "generation_tok_per_s": run.usage.tokens / max(run.generation_s, 1e-6),
            "generation_time_ms": 1000 * run.generation_s,
            "scoring_time_ms": 1000 * run.scoring_s,
            **{f"scoring_time_ms/{name}": 1000 * took_s for name, took_s in run.reward_s.items()},
            "wait_scoring_ms": 1000 * run.scoring_wait_s,
            "buffer_qsize": buffered_groups,
            **run.tool_metrics,
        }
        may_drop = self._settings.drop_zero_variance and not is_eval
        if status == "ready" and group_metrics["zero_variance"] and may_drop:
            status, reason = "filtered", "all its rewards are equal (scoring.drop_zero_variance)"
        effects = (
            []
            if fate
            else [
                extension.scored(run.spec, completions, status, group_metrics)
                for extension in self._extensions
                if extension.sees_evals or not is_eval
            ]
        )
        if run.scores and not is_eval:
            self._metrics.group_scored(group_metrics)
        versions = run.usage.versions()
        oldest_and_newest = (min(versions), max(versions)) if versions else (None, None)
        blobs = to_msgpack(group_metrics), encode_completions(completions)
        result = Result(status, reason, run.usage.tokens, oldest_and_newest, *blobs, [*filter(None, effects)])
        return result._replace(
            cause="outage" if status == "failed" and run.met_outage else None,
            scoring_started_at=run.scoring_started_at,
            images=run.spec.images,
            saved_bytes=saved_bytes,
        ), group_metrics

    def _too_large(self, run: GroupRun, size_bytes: int) -> Result:
        reason = (
            f"its rollouts take {size_bytes / 2**20:.1f} MB, and a group may take "
            f"{self._max_record_bytes / 2**20:.1f} MB in this store; lower n, max_tokens or max_turns"
        )
        return Result.empty(run.fate.status if run.fate else "failed", reason, run.usage.tokens)


def log_group(run: GroupRun, status: Status, reason: str | None, group_metrics: GroupMetrics) -> None:
    """The one line that each group gets."""
    fields = {"group_id": run.spec.group_id, "status": status}
    unscored = next((item.error for item in run.completions if item.error), None)
    logger.log(
        logging.WARNING if status == "failed" else logging.INFO,
        "group finished: %r is %s",
        run.spec.group_id,
        f"{status} ({reason})" if reason else status,
        extra={
            "event": "group finished",
            "fields": {
                **fields,
                **{name: group_metrics.get(name) for name in _LOGGED_METRICS},
                **({"reason": reason} if reason else {"unscored": unscored} if unscored else {}),
            },
        },
    )
