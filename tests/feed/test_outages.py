import asyncio
import json

import pytest

from tests.backends.scripts import Gate, failing, unready_reason
from tests.support.fake_server import tool_call
from tests.support.harness import target, until

TASKS = 12


@pytest.mark.parametrize("fault", ["down", "no adapter", "base weights"])
async def test_the_feed_loses_no_task_in_an_outage_longer_than_every_timeout(
    start_worker, server, tmp_path, fault
):
    path = tmp_path / "tasks.jsonl"
    path.write_text("".join(json.dumps({"prompt": "a", "task_id": str(i)}) + "\n" for i in range(TASKS)))
    server.models, server.weights = ["fake", "lora-1"], "1"
    worker = await start_worker(
        tasks={"main": {"path": path, "n": 2}},
        feed={"groups_per_step": 4, "epochs": 1},
        delivery={"max_staleness": 0},
        rollout={"request_timeout_s": 2, "deadline_s": 2, "max_retries": 0},
    )
    groups = []

    async def has_leased(count):
        lease = await worker.client.lease(max_groups=4, wait_s=1)
        if lease.groups:
            groups.extend(lease.groups)
            await worker.client.ack(lease)
        return len(groups) >= count

    await until(lambda: has_leased(4))
    server.script = gate = Gate()
    await worker.client.set_policy(1, model="lora-1")
    await until(lambda: server.open_requests)
    if fault == "down":
        await server.stop()
    elif fault == "no adapter":
        server.models = ["fake"]
        await server.stop()
        await server.start()
    else:
        server.weights = "0"
    gate.open()
    await until(lambda: unready_reason(worker))
    await asyncio.sleep(2.2)
    server.models, server.weights = ["fake", "lora-1"], "1"
    if fault == "down":
        await server.start()
    await until(lambda: has_leased(8))
    server.weights = "2"
    await worker.client.set_policy(2)
    await until(lambda: has_leased(TASKS))

    assert sorted(int(group.task_id) for group in groups) == list(range(TASKS))
    assert await worker.metric("rollout_groups_total", status="failed") == 0


SANDBOX = '''
import pathlib
from rollout_worker import ToolUnavailable

def check(is_needed):
    if is_needed and pathlib.Path(__file__).with_name("down").exists():
        raise ToolUnavailable("the sandbox is down")

async def run(place: str) -> str:
    """Run the tests."""
    check(place == "tool")
    return "passed"

async def passes(prompts, **_):
    check(prompts[0][-1]["content"] == "reward")
    return list(range(len(prompts)))
'''


@pytest.fixture
def start_with_sandbox_down(start_worker, server, tmp_path):
    def start(place, tasks):
        path = tmp_path / "tasks.jsonl"
        path.write_text(
            "".join(json.dumps({"prompt": place, "task_id": str(i)}) + "\n" for i in range(tasks))
        )
        (tmp_path / "down").touch()
        server.script = lambda ask: "Done." if ask.turn else tool_call("run", place=place)
        return start_worker(
            code=SANDBOX,
            tools={"run": target("run")},
            rewards={"passes": target("passes")},
            tasks={"main": {"path": path, "n": 2}},
            feed={"epochs": 1},
        )

    return start


@pytest.mark.parametrize("place", ["tool", "reward"])
async def test_tasks_whose_groups_fail_while_a_sandbox_is_down_come_again(
    start_with_sandbox_down, tmp_path, place, monkeypatch
):
    monkeypatch.setattr("rollout_worker.feed.feed._RETRY_AFTER_S", (0, 3, 3))
    worker, groups = await start_with_sandbox_down(place, 4), []

    async def has_failed_twice_each():
        return await worker.metric("rollout_groups_total", status="failed") >= 8

    await until(has_failed_twice_each)
    (tmp_path / "down").unlink()
    while not (lease := await worker.client.lease(8)).done:
        groups += lease.groups
        await worker.client.ack(lease)

    assert sorted(int(group.task_id) for group in [*groups, *lease.groups]) == list(range(4))


async def test_a_task_waits_before_it_is_tried_again(start_with_sandbox_down, monkeypatch):
    monkeypatch.setattr("rollout_worker.feed.feed._RETRY_AFTER_S", (3600,))
    worker = await start_with_sandbox_down("tool", 1)
    await until(lambda: worker.metric("rollout_groups_total", status="failed"))

    assert not (await worker.client.lease(wait_s=1)).done
    assert await worker.metric("rollout_groups_total", status="failed") == 1


async def test_a_task_that_always_meets_an_outage_is_given_up_and_the_feed_ends(
    start_with_sandbox_down, monkeypatch
):
    monkeypatch.setattr("rollout_worker.feed.feed._RETRY_AFTER_S", (0, 0, 0))
    worker = await start_with_sandbox_down("tool", 1)

    assert (await worker.client.lease()).done
    assert await worker.metric("rollout_groups_total", status="failed") == 4


IMPATIENT_AGENT = """
import asyncio, httpx, pathlib

async def agent(prompt, base_url, api_key):
    async with httpx.AsyncClient(trust_env=False, headers={"x-api-key": api_key}, timeout=60) as http:
        body = {"model": "x", "messages": prompt}
        call = asyncio.create_task(http.post(f"{base_url}/chat/completions", json=body))
        while not (call.done() or pathlib.Path(__file__).with_name("give up").exists()):
            await asyncio.sleep(0.01)
        call.cancel()
    return 1.0
"""


async def test_a_task_comes_again_if_its_agent_hung_up_during_a_pause(
    start_worker, server, tmp_path, monkeypatch
):
    monkeypatch.setattr("rollout_worker.feed.feed._RETRY_AFTER_S", (0, 0, 0))
    (path := tmp_path / "tasks.jsonl").write_text('{"prompt": "hi"}\n')
    server.script = gate = Gate(failing(503))
    tasks = {"main": {"path": path, "n": 1, "agent": "a"}}
    worker = await start_worker(
        code=IMPATIENT_AGENT, agents={"a": target("agent")}, tasks=tasks, feed={"epochs": 1}
    )
    await until(lambda: server.open_requests)
    await worker.client.pause()
    gate.open()
    await until(lambda: worker.metric("rollout_backend_requests_total", outcome="unavailable"))
    (tmp_path / "give up").touch()
    assert "gave up" in (await worker.reaches("feed:main:0", "failed")).reason

    (tmp_path / "give up").unlink()
    server.script = "hello"
    await worker.client.resume()
    await worker.reaches("feed:main:0:2", "ready")
