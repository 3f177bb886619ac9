import asyncio
import json
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.curriculum import measure
from rollout_worker.backoff import Backoff
from rollout_worker.errors import SetupError
from tests.support.fake_server import hang, http_error
from tests.support.harness import ADD, target, until, worker_here, worker_process, write_config

# A task's rewards are `level` and `level + gap`.
CODE = """
async def graded(level, gap, **_):
    return [float(level[index] + index * gap[index]) for index in range(len(level))]
"""


def write_tasks(path, count, **columns):
    """A column is a value, or a function of the task's number."""
    with path.open("w") as file:
        for task in range(count):
            row = {"prompt": f"task {task}.", "task_id": str(task), "level": task, "gap": 1}
            row |= {key: value(task) if callable(value) else value for key, value in columns.items()}
            print(json.dumps({key: value for key, value in row.items() if value is not None}), file=file)


@pytest.fixture
def configure(tmp_path, server):
    def write(count=None, staleness=4, feed=None, columns=None, folder=tmp_path, **sections):
        defaults = {
            "tasks": {"main": {"path": "tasks.jsonl", "n": 2}},
            "feed": {"shuffle": False, "groups_per_step": 4} | (feed or {}),
            "delivery": {"max_staleness": staleness},
            "rewards": {"graded": target("graded")},
        }
        path = write_config(folder, [server], CODE, **defaults | sections)
        if count:
            write_tasks(folder / "tasks.jsonl", count, **columns or {})
        return path

    return write


@pytest.fixture
def start(stack, configure):
    return lambda *args, **options: stack.enter_async_context(worker_here(configure(*args, **options)))


def numbers(groups):
    return [int(group.task_id) for group in groups]


def task_of(ask):
    return int(re.search(r"task (\d+)\.", ask.text)[1])


async def take(worker, count):
    lease = await worker.client.lease(count, min_groups=count)
    await worker.client.ack(lease)
    return lease.groups


async def take_all(worker, at_a_time=4):
    groups = []
    while not (lease := await worker.client.lease(at_a_time, min_groups=at_a_time)).done:
        await worker.client.ack(lease)
        groups += lease.groups
    return groups


async def feed_stats(worker):
    return (await worker.client.stats())["feed"]


async def outcomes(worker):
    return +Counter((await feed_stats(worker))["files"]["main"]["outcomes"])


async def shows(worker, name, value, **labels):
    async def check():
        return await worker.metric(name, **labels) == value

    await until(check)


async def test_five_tasks_asked_for_four_at_a_time_give_four_then_one_then_an_end(start):
    worker = await start(5)
    await shows(worker, "rollout_buffer_groups", 5)
    replies = []
    for _ in range(3):
        lease = await worker.client.lease(4, min_groups=4, wait_s=3600)
        await worker.client.ack(lease)
        replies.append((numbers(lease.groups), lease.done))
    assert replies == [([0, 1, 2, 3], False), ([4], False), ([], True)]
    assert await worker.metric("rollout_feed_ended") == await worker.metric("rollout_feed_epoch") == 1
    assert await worker.metric("rollout_feed_outcomes", file="main", outcome="delivered") == 5


async def test_a_released_lease_is_offered_again_before_the_end(start):
    worker = await start(2)
    lease = await worker.client.lease(2, min_groups=2)
    assert not (await worker.client.lease(wait_s=0)).done
    await worker.client.release(lease)
    assert numbers(await take_all(worker)) == [0, 1]


async def test_a_filtered_or_failed_group_gives_its_capacity_to_another(start, server):
    server.script = lambda ask: http_error(400) if task_of(ask) == 1 else "hello"
    columns, scoring = {"gap": lambda task: int(task > 2)}, {"drop_zero_variance": True}
    worker = await start(5, 0, {"groups_per_step": 1}, columns, scoring=scoring)
    assert numbers(await take_all(worker, 1)) == [3, 4]
    assert await outcomes(worker) == {"filtered": 2, "failed": 1, "delivered": 2}


async def test_a_filter_that_drops_everything_shows_as_starved_until_a_group_is_ready(start, server, caplog):
    gate = asyncio.Event()

    async def script(ask):
        if task_of(ask) == 30:
            await gate.wait()
        return "hello"

    server.script = script
    columns = {"level": 0, "gap": lambda task: int(task == 30)}
    worker = await start(31, columns=columns, scoring={"drop_zero_variance": True})
    await shows(worker, "rollout_groups_total", 30, status="filtered")
    stats = await worker.client.stats()
    assert (stats["feed"]["starved"], stats["recent_groups"]["reward_mean"]) == (True, 0)
    assert await worker.metric("rollout_feed_starved") == 1
    assert caplog.text.count("the task feed is starved") == 1
    assert "(16 filtered)" in caplog.text
    gate.set()
    assert numbers(await take_all(worker)) == [30]
    assert await worker.metric("rollout_feed_starved") == 0


async def test_the_feed_holds_back_once_groups_keep_failing(start, server, monkeypatch):
    monkeypatch.setattr("rollout_worker.feed.supply._BACKOFF", Backoff(3600, 3600, jitter=0))
    server.script = lambda _: http_error(400)
    worker = await start(3, 0, {"epochs": "endless", "groups_per_step": 1})
    await shows(worker, "rollout_feed_starved", 1)
    await worker.roll_out(data={"level": 0, "gap": 0})
    assert (await feed_stats(worker))["files"]["main"]["drawn"] == 16


async def test_the_feed_fills_up_again_when_failures_stop(start, server):
    server.script = lambda _: http_error(400)
    worker = await start(3, 0, {"epochs": "endless"})
    await shows(worker, "rollout_feed_starved", 1)
    server.script = "hello"
    await shows(worker, "rollout_buffer_groups", 4)


async def test_a_trainer_that_resumes_at_version_50_has_12_groups_started_ahead(start):
    worker = await start(300, 2)
    await worker.client.set_policy(50)
    lease = await worker.client.lease(12, min_groups=12)
    assert sorted(numbers(lease.groups)) == list(range(12))
    assert {sample.model_version for sample in lease.samples()} == {50}
    assert (await feed_stats(worker))["files"]["main"]["drawn"] == 12
    await worker.client.ack(lease)
    await shows(worker, "rollout_buffer_groups", 12)
    assert (await feed_stats(worker))["files"]["main"]["drawn"] == 24


async def test_a_task_that_keeps_going_stale_gets_four_groups_and_is_then_given_up(start, caplog):
    worker = await start(1, 0)
    for version, group_id in enumerate(["feed:main:0", "feed:main:0:2", "feed:main:0:3", "feed:main:0:4"], 1):
        await shows(worker, "rollout_buffer_groups", 1)
        await worker.client.set_policy(version)
        lease = await worker.client.lease(wait_s=0)
        assert ((await worker.client.group(group_id)).status, lease.done) == ("stale", version == 4)
    assert await outcomes(worker) == {"reissued": 3, "stale": 1}
    assert "went stale on try 4" in caplog.text


async def test_rollbacks_use_up_none_of_a_tasks_four_tries_even_across_a_restart(configure):
    async def announce(worker, *versions):
        for version in versions:
            await shows(worker, "rollout_buffer_groups", 1)
            await worker.client.set_policy(version)
            lease = await worker.client.lease(wait_s=0)
            if lease.groups:  # the next group was quicker than this call
                await worker.client.release(lease)

    async with worker_here(configure(1, 0)) as worker:
        await announce(worker, 9, 8, 7, 6)
    async with worker_here(configure(1, 0)) as worker:
        await announce(worker, 7, 8)
        assert await outcomes(worker) == {"reissued": 6}
        await announce(worker, 9)
        assert await outcomes(worker) == {"reissued": 6, "stale": 1}
        assert (await worker.client.group("feed:main:0:7")).status == "stale"


async def test_posted_groups_share_the_servers_limit_and_cannot_take_a_tasks_place(start):
    worker = await start(4, 0, {"groups_per_step": 1}, server={"max_pending_groups": 2}, curriculum={})
    await shows(worker, "rollout_buffer_groups", 1)
    await worker.submit(group_id="feed:main:1", task_id="99", data={"level": 0, "gap": 1})
    assert sorted(numbers(await take_all(worker, 1))) == [0, 1, 2, 3, 99]
    assert (await worker.client.stats())["curriculum"]["files"]["main"]["rated_groups"] == 4


async def test_the_feed_stays_within_max_pending_groups(start):
    worker = await start(9, server={"max_pending_groups": 3})
    await shows(worker, "rollout_buffer_groups", 3)
    assert (await feed_stats(worker))["files"]["main"]["drawn"] == 3
    assert sorted(numbers(await take_all(worker, 3))) == list(range(9))


async def test_files_are_mixed_by_weight_and_rows_win_over_their_files_defaults(start, tmp_path):
    write_tasks(tmp_path / "a.jsonl", 6, n=lambda task: 3 if task == 0 else None)
    write_tasks(tmp_path / "b.jsonl", 4, prompt=None, question="why?")
    tasks = {
        "a": {"path": "a.jsonl", "weight": 3, "n": 2},
        "b": {"path": "b.jsonl", "prompt_column": "question", "n": 1, "rewards": ["position"]},
    }
    worker = await start(tasks=tasks, rewards={name: target(name) for name in ("graded", "position")})
    groups = await take(worker, 10)
    assert "".join(group.group_id.split(":")[1] for group in groups) == "aabaaababb"
    assert [len(group.completions) for group in groups[:3]] == [3, 2, 1]
    assert (groups[2].prompt[0]["content"], groups[2].completions[0].rewards) == ("why?", {"position": 0})


async def test_the_seed_decides_the_order_and_each_epoch_has_its_own(start, tmp_path):
    orders = []
    for number, seed in enumerate([1, 1, 2]):
        worker = await start(
            8, feed={"shuffle": True, "seed": seed, "epochs": 2}, folder=tmp_path / str(number)
        )
        orders.append(numbers(await take(worker, 16)))
    assert orders[0] == orders[1] != orders[2]
    assert orders[0][:8] != orders[0][8:]
    assert sorted(orders[0][:8]) == sorted(orders[0][8:]) == list(range(8))


async def test_a_row_that_cannot_be_admitted_is_named_at_start_up(start):
    with pytest.raises(SetupError, match=r"tasks\.main: .*tasks\.jsonl:3: tools: 'ad' .* did you mean 'add'"):
        await start(4, columns={"tools": lambda task: ["ad" if task == 2 else "add"]}, tools=ADD)


async def test_such_a_row_beyond_those_checked_is_named_and_skipped(start, monkeypatch, caplog):
    monkeypatch.setattr("rollout_worker.feed.files.rows_to_check", lambda _count: [0, 1])
    worker = await start(4, columns={"tools": lambda task: ["ad"] if task == 2 else []})
    assert sorted(numbers(await take_all(worker))) == [0, 1, 3]
    assert await outcomes(worker) == {"delivered": 3, "refused": 1}
    assert re.search(r"a task is skipped: .*tasks\.jsonl:3: tools: 'ad'", caplog.text)


async def test_a_changed_file_is_refused_until_it_gets_another_name(configure):
    async with worker_here(configure(2)) as worker:
        await take_all(worker)
    with pytest.raises(SetupError, match=r"tasks\.jsonl have changed since 2 were drawn.*another name"):
        async with worker_here(configure(3)):
            pass
    async with worker_here(configure(tasks={"second": {"path": "tasks.jsonl", "n": 2}})) as worker:
        assert sorted(numbers(await take_all(worker))) == [0, 1, 2]


async def test_an_ended_feed_stays_ended_until_it_is_given_more_epochs(configure):
    for epochs, tasks in [(1, [0, 1]), (1, []), (2, [0, 1])]:
        async with worker_here(configure(2, feed={"epochs": epochs})) as worker:
            assert sorted(numbers(await take_all(worker))) == tasks


@pytest.mark.parametrize("epochs", [0, "forever", 1.5, True])
async def test_a_bad_number_of_epochs_is_explained(start, epochs):
    with pytest.raises(SetupError, match=r'feed\.epochs: (must be .* or "endless"|cannot be true)'):
        await start(1, feed={"epochs": epochs})


async def test_after_kill_9_what_was_not_acknowledged_is_delivered_and_nothing_else(configure, server):
    server.script = lambda ask: hang() if task_of(ask) in (2, 5, 6, 7) else "hello"
    # With one attempt, the running groups are suspects at once.
    path = configure(10, 0, {"groups_per_step": 5}, server={"max_attempts": 1})
    async with worker_process(path) as worker:
        await shows(worker, "rollout_buffer_groups", 4)
        assert numbers(await take(worker, 3)) == [0, 1, 3]
        await until(lambda: server.open_requests == 8)
    server.script = "hello"
    async with worker_here(path) as worker:
        assert sorted(numbers(await take_all(worker))) == [2, 4, 5, 6, 7, 8, 9]
        assert await outcomes(worker) == {"delivered": 10}


@pytest.mark.parametrize("strategy", ["uniform", "easy_first"])
async def test_a_killed_run_ends_with_an_unbroken_runs_tasks_and_ratings(configure, tmp_path, strategy):
    def config(name):
        feed = {"shuffle": True, "epochs": 3}
        return configure(15, 1, feed, folder=tmp_path / name, curriculum={"strategy": strategy})

    async with worker_here(config("unbroken")) as worker:
        expected, expected_stats = await take_all(worker), await worker.client.stats()
    async with worker_process(config("killed")) as worker:
        groups = [group for _ in range(5) for group in await take(worker, 4)]
    async with worker_here(config("killed")) as worker:
        groups += await take_all(worker)
        stats = await worker.client.stats()

    assert Counter(numbers(groups)) == Counter(numbers(expected)) == dict.fromkeys(range(15), 3)
    assert {group.group_id for group in groups} == {group.group_id for group in expected}
    assert (stats["feed"], stats["curriculum"]) == (expected_stats["feed"], expected_stats["curriculum"])
    assert stats["curriculum"]["files"]["main"]["rated_groups"] == 45


async def test_bins_and_strategy_show_in_metrics_and_stats_by_raw_reward(start):
    rewards, scoring = {"graded": target("graded", normalize="zscore")}, {"normalize_warmup": 2}
    worker = await start(100, curriculum={}, rewards=rewards, scoring=scoring)
    await take_all(worker, 20)
    bins = (await worker.client.stats())["curriculum"]["files"]["main"]["bins"]
    assert bins[0] == {"tasks": 20, "highest_reward": 99.5, "lowest_reward": 80.5}
    assert [item.value for item in await worker.series("rollout_curriculum_bin_tasks")] == [20] * 5
    assert await worker.metric("rollout_curriculum_bin_lowest_reward", bin="4") == 0.5
    assert await worker.metric("rollout_curriculum_strategy", strategy="uniform") == 1


async def test_an_empty_bin_has_no_lowest_reward(start):
    worker = await start(10, columns={"level": 3}, curriculum={})
    await take_all(worker)
    assert [item.value for item in await worker.series("rollout_curriculum_bin_lowest_reward")] == [3.5]
    assert len(await worker.series("rollout_curriculum_bin_tasks")) == 5


async def test_easy_first_sorts_the_second_epoch_by_the_first(start):
    worker = await start(5, 0, {"epochs": 2, "groups_per_step": 1}, curriculum={"strategy": "easy_first"})
    assert numbers(await take_all(worker, 1)) == [0, 1, 2, 3, 4, 4, 3, 2, 1, 0]


async def test_competence_based_keeps_to_the_easiest_tasks_that_it_knows(configure):
    async with worker_here(configure(20, curriculum={})) as worker:
        await take_all(worker)
    curriculum = {"strategy": "competence_based", "competence_steps": 200}
    async with worker_here(configure(feed={"epochs": 3}, curriculum=curriculum)) as worker:
        assert set(numbers(await take_all(worker))) == {15, 16, 17, 18, 19}
        assert await worker.metric("rollout_curriculum_competence") == pytest.approx(0.274030, abs=1e-6)


async def test_frontier_spends_at_most_half_of_uniforms_tokens_on_zero_variance_groups(tmp_path):
    uniform, frontier = [await measure(tmp_path / name, name, 16, 10, 0) for name in ("uniform", "frontier")]
    assert uniform["tokens"] == frontier["tokens"] == 16 * 10 * 8 * 2
    assert frontier["zero_variance_tokens"] <= uniform["zero_variance_tokens"] / 2


async def test_the_manuals_trainer_loop_runs_to_the_end(start):
    worker = await start(20, 1, {"groups_per_step": 8})
    page = (Path(__file__).parents[2] / "docs/guides/feed.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("http://127.0.0.1:8100", worker.url)
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    assert sum(int(line.split()[-2]) for line in output.splitlines()) == 20 * 2
