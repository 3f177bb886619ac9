import asyncio
import math

import numpy as np
import pytest

from rollout_worker.scoring.normalizer import RunningStats
from tests.support.given_rewards import given_rewards, scored
from tests.support.harness import until, worker_process, write_config


def test_it_matches_numpy_on_a_million_values_with_a_large_offset_and_takes_no_nan():
    values = np.random.default_rng(0).normal(1e9, 1, 1_000_000)
    stats = RunningStats()
    stats.add([math.nan, *values.tolist(), math.inf])
    assert (stats.count, stats.low, stats.high) == (len(values), values.min(), values.max())
    assert stats.mean == pytest.approx(values.mean(), abs=1e-4)
    assert stats.std == pytest.approx(values.std(ddof=1), rel=1e-6)


async def test_each_reward_is_scaled_before_the_sum_once_it_is_warm(start_worker):
    config = given_rewards("abc")
    config["rewards"]["a"] |= {"normalize": "zscore", "weight": 2}
    config["rewards"]["b"] |= {"normalize": "minmax"}
    worker = await start_worker(**config, scoring={"normalize_warmup": 4, "advantage": "dr_grpo"})
    cold = await scored(worker, a=[100, 300], b=[0, 10], c=[1, 1])
    warm = await scored(worker, a=[200, 600, "nan"], b=[5, 20, 1000], c=[1, 0, 0])

    assert [(item.reward, item.normalized_rewards) for item in cold.completions] == [(201, {}), (611, {})]
    std = np.std([100, 300, 200, 600], ddof=1)
    first, second, unscored = warm.completions
    assert (first.rewards, first.raw_reward, unscored.reward) == ({"a": 200, "b": 5, "c": 1}, 406, None)
    assert first.normalized_rewards == pytest.approx({"a": -100 / std, "b": 0.25})
    assert (first.reward, second.reward) == pytest.approx((-200 / std + 1.25, 600 / std + 1))
    assert second.advantage == pytest.approx((second.reward - first.reward) / 2)
    expected = {"method": "minmax", "is_warm": True, "count": 4, "min": 0, "max": 20}
    assert expected.items() <= (await worker.client.stats())["normalizer"]["b"].items()
    assert await worker.metric("rollout_normalizer", reward="a", statistic="mean") == 300


async def test_an_outlier_is_clipped_and_no_spread_gives_zero(start_worker):
    worker = await start_worker(
        **given_rewards("a", normalize="zscore"), scoring={"normalize_warmup": 0, "normalize_clip": 2}
    )
    assert [item.reward for item in (await scored(worker, a=[0.7] * 30)).completions] == [0] * 30
    assert (await scored(worker, a=[0.7, 1e6])).completions[1].reward == 2
    assert (await scored(worker, a=[5, "fail"])).status == "failed"
    assert (await worker.client.stats())["normalizer"]["a"]["count"] == 32


async def test_a_run_that_is_killed_ends_with_the_state_of_an_unbroken_one(tmp_path, server):
    async def script(ask):
        await asyncio.sleep(0.02)
        return "hello"

    server.script = script
    config = given_rewards("ab", normalize="zscore") | {"ensembles": {"both": {"members": ["a", "b"]}}}
    config |= {"server": {"max_inflight": 4}, "scoring": {"drop_zero_variance": True}, "health": {}}
    requests = [{"prompt": "hi", "n": 2, "data": {"a": [0, i % 7], "b": [0, i % 7 * i]}} for i in range(60)]

    async def settled(worker):
        stats = await worker.client.stats()
        return stats if stats["pending_groups"]["queued"] + stats["pending_groups"]["running"] == 0 else None

    async def run(name, kill_at):
        path = write_config(tmp_path / name, [server], **config)
        for number, ready in enumerate([*kill_at, None]):
            async with worker_process(path) as worker:
                if number == 0:
                    await worker.client.submit_many(requests)
                if ready is None:
                    return await until(lambda: settled(worker))
                while await worker.metric("rollout_buffer_groups") < ready:
                    await asyncio.sleep(0.005)
        return None

    unbroken, killed = await run("unbroken", []), await run("killed", [10, 30])
    assert killed["normalizer"]["a"]["count"] == 120
    for name in "ab":
        assert killed["normalizer"][name] == pytest.approx(unbroken["normalizer"][name])
    assert killed["filter"] == pytest.approx(unbroken["filter"])
    assert (killed["ensembles"]["both"]["completions"], killed["health"]["groups"]) == (120, 60)
