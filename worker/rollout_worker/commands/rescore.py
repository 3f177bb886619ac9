"""`rollout-worker rescore`: applies a config's rewards to stored rollouts, and shows what would change."""

import asyncio
import contextlib
import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rollout_schemas import RolloutCompletion, RolloutGroup, to_json, to_msgpack
from rollout_worker.commands.out_file import copy_images, replacing, spare_source
from rollout_worker.config import Config
from rollout_worker.failures import Failure
from rollout_worker.isolation.outcomes import Score, TurnScores, redacted
from rollout_worker.logs import Redactor
from rollout_worker.rewards.calling import run_rewards
from rollout_worker.rewards.loading import needs_token_ids
from rollout_worker.rollout.user_code import UserCode, load_user_code
from rollout_worker.scoring.group_metrics import reward_metrics
from rollout_worker.scoring.scorer import Scorer, scorable_of
from rollout_worker.store.reading import finished_groups

_FLIPS_SHOWN = 20
_MAX_BATCH_BYTES = 32 * 2**20


async def rescore(config: Config, source: Path, out_path: Path | None) -> None:
    """The source is never changed. A normaliser starts afresh, and sees the groups in their stored order."""
    if out_path:
        spare_source(source, out_path)
    config = config.model_copy(update={"mcp": {}})  # no tool is run
    groups, user_code = finished_groups(source), load_user_code(config)
    scorer, changes = Scorer(config), _Changes()
    async with user_code.running():
        with replacing(out_path) if out_path else contextlib.nullcontext() as out:
            while batch := _next_batch(groups, config.scoring.concurrency):
                all_scores = await asyncio.gather(*(_raw_scores(group, config, user_code) for group in batch))
                for group, scores in zip(batch, all_scores, strict=True):
                    before = [(item.reward, item.advantage) for item in group.completions]
                    if scores:
                        await _apply(group, scores, scorer, config)
                    changes.add(group, before)
                    if out and out_path:
                        copy_images(group, source, out_path)
                        out.write(to_json(group) + b"\n")
    changes.show()


def _next_batch(groups: Iterator[RolloutGroup], max_groups: int) -> list[RolloutGroup]:
    batch, size_bytes = [], 0
    for group in itertools.islice(groups, max_groups):
        batch.append(group)
        size_bytes += len(to_msgpack(group))
        if size_bytes >= _MAX_BATCH_BYTES:
            break
    return batch


async def _raw_scores(
    group: RolloutGroup, config: Config, user_code: UserCode
) -> dict[int, dict[str, Score]]:
    scorable = scorable_of(group.completions, needs_teacher=bool(group.teacher))
    if not scorable or not any(item.rewards for item in group.completions):  # it was stopped before scoring
        return {}
    # An environment's instance or an agent is gone, so the reward that it gave stands.
    kept = [name for name in (group.environment, group.agent) if name]
    scores = {
        index: {name: _stored_score(item, name) for name in kept if name in item.rewards}
        for index, item in scorable.items()
    }
    for turn in (turn for item in scorable.values() for turn in item.turns):
        turn.reward, turn.rewards, turn.advantage = None, {}, None  # as rewards first saw them
    columns = await run_rewards(user_code.rewards.by_name, group.prompt, group.data, list(scorable.values()))
    for name, reward in config.rewards.items():
        if group.eval_only and needs_token_ids(reward):
            columns[name] = [Failure("missing_data", "the group has no token ids")] * len(scorable)
    redact = Redactor(config.secrets)
    for row, index in enumerate(scorable):
        for name, column in columns.items():
            scores[index][name] = redacted(column[row], redact)
    return scores


def _stored_score(completion: RolloutCompletion, name: str) -> Score:
    """A record keeps a failure's message, and not its kind."""
    if name in completion.reward_errors:
        return Failure("raised", completion.reward_errors[name])
    total, by_turn = completion.rewards[name], tuple(turn.rewards.get(name) for turn in completion.path)
    return total if total is None or set(by_turn) == {None} else TurnScores(total, by_turn)


async def _apply(
    group: RolloutGroup, scores: dict[int, dict[str, Score]], scorer: Scorer, config: Config
) -> None:
    for index in scores:
        _forget_scores(group.completions[index])
    is_eval = group.purpose == "eval"
    failure = await scorer.score(group.completions, scores, is_eval)
    kept = {
        key: value for key, value in group.metrics.items() if not key.startswith(("health/", "disagreement"))
    }
    group.metrics = kept | reward_metrics(group.completions, scorer.solving, scorer.credit.is_by_turn)
    if group.status not in ("stale", "cancelled"):
        if failure:
            group.status, group.reason = "failed", failure
        elif group.metrics["zero_variance"] and config.scoring.drop_zero_variance and not is_eval:
            group.status, group.reason = "filtered", "all its rewards are equal"
        elif group.status in ("failed", "filtered"):
            group.status, group.reason = "ready", None


def _forget_scores(completion: RolloutCompletion) -> None:
    completion.reward = completion.raw_reward = completion.advantage = completion.disagreement = None
    completion.error, completion.normalized_rewards = None, {}


class _Changes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._flips: list[tuple[float, list[str]]] = []
        self._error: str | None = None

    def add(self, group: RolloutGroup, before: list[tuple[float | None, float | None]]) -> None:
        self._counts["groups"] += 1
        for index, (item, (reward, old)) in enumerate(zip(group.completions, before, strict=True)):
            new = item.advantage
            self._counts.update(completions=1, changed=item.reward != reward)
            if item.reward is None and reward is not None:
                self._counts["unscored"] += 1
                self._error = self._error or item.error
            if old is None or new is None:
                continue
            self._counts["to or from 0"] += (old == 0) != (new == 0)
            if min(old, new) < 0 < max(old, new):
                self._counts["flipped"] += 1
                shifts = f"{reward:.3g} → {item.reward:.3g}", f"{old:+.3g} → {new:+.3g}"
                self._flips.append(
                    (abs(new - old), [group.group_id, group.task_id or "", str(index), *shifts])
                )
        self._flips = heapq.nlargest(_FLIPS_SHOWN, self._flips)

    def show(self) -> None:
        counts, console = self._counts, Console(highlight=False, markup=False)
        if self._flips:
            table = Table(
                "Group", "Task", "Completion", "Reward", "Advantage", title="Largest changes of sign"
            )
            table.columns[0].overflow = table.columns[1].overflow = "fold"
            for _, cells in self._flips:
                table.add_row(*(Text(cell if cell.isprintable() else repr(cell)) for cell in cells))
            console.print(table)
        print(f"{counts['changed']} of {counts['completions']} rewards change, in {counts['groups']} groups.")
        print(f"{counts['flipped']} advantages change sign, and {counts['to or from 0']} go to or from 0.")
        if counts["unscored"]:
            print(f"{counts['unscored']} completions are now unscored, for example: {self._error!r}")
