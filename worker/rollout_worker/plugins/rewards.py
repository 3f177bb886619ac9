"""Runs reward functions on a group."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from rollout_schemas.records import Message, RolloutCompletion
from rollout_worker.plugins.calls import Call
from rollout_worker.plugins.host import reward_arguments
from rollout_worker.plugins.loading import accepted_keywords, only_accepted
from rollout_worker.plugins.outcomes import PluginFailure, Score, as_scores

# Takes a group's packed arguments; returns a score for each completion.
Reward = Callable[[bytes], Awaitable[list[Score]]]


def async_reward(function: Callable[..., Any], timeout_s: float) -> Reward:
    accepted = accepted_keywords(function)

    async def reward(packed: bytes) -> list[Score]:
        arguments = reward_arguments(packed)
        count = len(arguments["completions"])
        call = Call(
            lambda: function(**only_accepted(arguments, accepted)), lambda got: as_scores(got, count), None
        )
        return await call.result(timeout_s)

    return reward


async def run_rewards(
    rewards: Mapping[str, Reward],
    prompt: list[Message],
    data: dict[str, Any],
    completions: Sequence[RolloutCompletion],
) -> dict[str, list[Score]]:
    """Call each reward once, all at the same time. One that fails as a whole fails for every completion."""
    packed = pickle.dumps({
        **{key: [value] * len(completions) for key, value in data.items()},
        "prompts": [completion.prompt or prompt for completion in completions],
        "completions": [completion.messages for completion in completions],
        "completion_ids": [
            b"".join([turn.generation_ids.tobytes() for turn in item.turns]) for item in completions
        ],
    })  # fmt: skip

    async def run(reward: Reward) -> list[Score]:
        try:
            return await reward(packed)
        except PluginFailure as failure:
            return [str(failure)] * len(completions)

    return dict(zip(rewards, await asyncio.gather(*map(run, rewards.values())), strict=True))
