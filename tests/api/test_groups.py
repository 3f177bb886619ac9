import asyncio
from urllib.parse import quote

import msgspec
import numpy as np
import pytest

from rollout_schemas import RolloutGroup, from_json, from_msgpack, to_samples
from rollout_schemas.replies import SampleList
from tests.support.fake_server import hang, tool_call
from tests.support.harness import ADD, assert_exact, target, until

MSGPACK = {"Accept": "application/msgpack"}


async def test_the_same_id_and_body_give_the_same_group_with_its_status_now(worker, server):
    first = await worker.http.post(
        "/v1/groups", json={"group_id": "g", "prompt": "hi", "n": 2, "data": {"a": 1, "b": 2}}
    )
    await worker.reaches("g", "ready")
    again = await worker.http.post(
        "/v1/groups", json={"data": {"b": 2, "a": 1}, "n": 2, "prompt": "hi", "group_id": "g"}
    )

    assert (first.status_code, first.json()) == (202, {"group_id": "g", "status": "queued"})
    assert (again.status_code, again.json()) == (202, {"group_id": "g", "status": "ready"})
    assert len(server.asks) == 2


async def test_the_same_id_with_another_body_is_a_conflict(worker):
    body = {"group_id": "g", "prompt": "hi", "n": 2}
    await worker.http.post("/v1/groups", json=body)

    for change in [
        {"prompt": "ho"}, {"n": 3}, {"data": {"a": 1}}, {"task_id": "t"}, {"max_turns": 2},
        {"sampling": {"max_tokens": 5}}, {"tools": []},
    ]:  # fmt: skip
        response = await worker.http.post("/v1/groups", json=body | change)
        assert (response.status_code, response.json()["error"]["field"]) == (409, "group_id")


async def test_many_callers_with_one_id_make_one_group(worker, server):
    await asyncio.gather(*(worker.submit(group_id="g") for _ in range(20)))
    await worker.reaches("g", "ready")
    assert len(server.asks) == 2


async def test_only_the_prompt_is_required(worker):
    group = (await worker.http.post("/v1/groups?wait=true", json={"prompt": "hi"})).json()

    assert group["prompt"] == [{"role": "user", "content": "hi"}]
    assert [completion["reward"] for completion in group["completions"]] == list(range(8))
    assert group["metrics"]["reward_mean"] == 3.5
    figures = {"reward_std", "generation_tok_per_s", "scoring_time_ms", "wait_scoring_ms", "buffer_qsize"}
    assert figures <= group["metrics"].keys()


async def test_a_list_is_answered_with_a_list_in_its_order(worker):
    bodies = [{"group_id": name, "prompt": name, "n": 1} for name in "cabc"]
    accepted = await worker.http.post("/v1/groups", json=bodies)
    finished = await worker.http.post("/v1/groups?wait=true", json=bodies)

    assert accepted.json() == [{"group_id": name, "status": "queued"} for name in "cabc"]
    assert [(group["group_id"], group["status"]) for group in finished.json()] == [
        (name, "delivered") for name in "cabc"
    ]
    assert (await worker.http.post("/v1/groups", json=[])).json() == []


@pytest.mark.parametrize(
    ("second", "status", "field"),
    [({"prompt": "hi", "n": 0}, 422, "1.n"), ({"prompt": "other", "group_id": "a"}, 409, "group_id")],
)
async def test_a_list_with_one_bad_item_is_refused_whole(worker, second, status, field):
    response = await worker.http.post("/v1/groups", json=[{"prompt": "hi", "group_id": "a"}, second])

    assert (response.status_code, response.json()["error"]["field"]) == (status, field)
    assert (await worker.http.get("/v1/groups/a")).status_code == 404


@pytest.mark.parametrize("good_count", [0, 1, 63, 70])
@pytest.mark.parametrize("fields", [("tools", "n"), ("n", "tools")], ids="-then-".join)
async def test_a_list_with_several_bad_items_is_refused_for_the_first(worker, good_count, fields):
    """The schema refuses this `n`, and only the config can refuse these `tools`."""
    bad = {"n": 0, "tools": ["absent"]}
    items = [{"prompt": "hi"}] * good_count + [{"prompt": "hi", field: bad[field]} for field in fields]
    error = (await worker.http.post("/v1/groups", json=items)).json()["error"]

    assert error["field"] == f"{good_count}.{fields[0]}"
    assert error["message"].startswith(f"item {good_count}: ")


async def test_a_group_that_was_waited_for_is_delivered_never_leased_and_readable_again(worker):
    poll = asyncio.create_task(worker.client.lease(wait_s=60))
    group = await worker.roll_out(group_id="mine")
    await worker.submit(group_id="anyone's")

    assert group.status == "delivered"
    assert [item.group_id for item in (await poll).groups] == ["anyone's"]
    assert await worker.client.group("mine") == group == await worker.roll_out(group_id="mine")


async def test_a_caller_who_leaves_finds_its_group_when_it_asks_again(worker, server):
    gate = asyncio.Event()

    async def script(_):
        await gate.wait()
        return "hello"

    server.script = script
    caller = asyncio.create_task(worker.roll_out(group_id="g"))
    await until(lambda: server.open_requests == 2)
    caller.cancel()
    gate.set()

    assert (await worker.roll_out(group_id="g")).status == "delivered"
    assert len(server.asks) == 2


async def test_cancelling_a_queued_or_running_group_closes_its_calls_and_frees_its_slots(
    start_worker, server
):
    server.script = lambda ask: hang() if "stuck" in ask.text else "hello"
    worker = await start_worker(server={"max_inflight": 2})
    running, queued, last = [await worker.submit(prompt) for prompt in ("stuck", "never", "last")]
    waiting = asyncio.create_task(worker.roll_out("stuck", group_id=running))
    await until(lambda: server.open_requests == 2)

    assert (await worker.client.group(running)).completions == []
    never_run, stopped = await worker.client.cancel(queued), await worker.client.cancel(running)
    assert (never_run.status, never_run.completions) == ("cancelled", [])
    assert (stopped.status, stopped.reason) == ("cancelled", "cancelled by request")
    assert [(item.stop_reason, item.reward) for item in stopped.completions] == [("cancelled", None)] * 2
    assert await waiting == stopped
    await worker.reaches(last, "ready")
    await until(lambda: server.dropped_requests == 2)
    assert not any("never" in ask.text for ask in server.asks)


async def test_a_group_can_be_cancelled_while_it_is_scored(start_worker, server, tmp_path):
    code = f"""
    import asyncio, pathlib
    async def stuck(**_):
        pathlib.Path({str(tmp_path / "scoring")!r}).touch()
        await asyncio.sleep(1)
        return [1.0, 0.0]
    """
    worker = await start_worker(code=code, rewards={"stuck": target("stuck")})
    group_id = await worker.submit()
    await until((tmp_path / "scoring").exists)

    assert (await worker.client.cancel(group_id)).status == "cancelled"
    assert await worker.metric("rollout_settled_tokens_total", fate="cancelled") == server.served_tokens


async def test_a_cancelled_ready_or_leased_group_is_not_delivered(worker):
    leased = await worker.submit()
    lease = await worker.client.lease()
    ready = await worker.submit()
    await worker.reaches(ready, "ready")

    for group_id in (leased, ready):
        assert (await worker.client.cancel(group_id)).status == "cancelled"
        assert await worker.client.samples(group_id) == []
    assert (await worker.client.ack(lease)).group_ids == []
    assert (await worker.client.lease(wait_s=0)).lease_id is None
    assert await worker.metric("rollout_groups_total") == 2


async def test_cancelling_a_final_group_changes_nothing(worker):
    group = await worker.roll_out()
    assert await worker.client.cancel(group.group_id) == group


async def test_groups_cancelled_at_any_moment_all_end_cancelled_and_counted_once(start_worker, server):
    worker = await start_worker(server={"max_inflight": 8})

    async def submit_and_cancel(number):
        group_id = await worker.submit()
        await asyncio.sleep(number % 10 / 500)
        return await asyncio.gather(worker.client.cancel(group_id), worker.client.cancel(group_id))

    pairs = await asyncio.gather(*map(submit_and_cancel, range(30)))
    assert {group.status for pair in pairs for group in pair} == {"cancelled"}
    stats = await worker.client.stats()
    assert (stats["settled_groups"]["cancelled"], stats["held_tokens"], stats["inflight"]) == (30, 0, 0)
    assert stats["settled_tokens"]["cancelled"] == stats["generated_tokens"][server.label]


async def test_samples_are_the_exact_tokens_with_their_figures(start_worker, server):
    server.script = lambda ask: tool_call("add", a=2, b=3) if ask.turn == 0 else "It is 5."
    worker = await start_worker(tools=ADD)
    group = await worker.roll_out()
    samples = from_json((await worker.http.get(f"/v1/groups/{group.group_id}/samples")).content, SampleList)

    assert samples.samples == to_samples(group) == await worker.client.samples(group.group_id)
    assert_exact(samples.samples, server)
    expected = {"reward": 1, "rewards/position": 1, "rollout/num_turns": 2, "tools/add/failure_total": 0}
    assert expected.items() <= samples.samples[1].metrics.items()


async def test_beyond_the_pending_limit_comes_429_until_a_group_settles(start_worker):
    worker = await start_worker(server={"max_pending_groups": 2})
    await worker.submit(group_id="a")
    two_more = await worker.http.post("/v1/groups", json=[{"prompt": "hi"}] * 2)
    await worker.submit(group_id="b")
    one_more = await worker.http.post("/v1/groups", json={"prompt": "hi"})

    for response in (two_more, one_more):
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert "server.max_pending_groups" in response.json()["error"]["message"]
    assert await worker.submit(group_id="a") == "a"
    await worker.client.ack(await worker.client.lease())
    assert await worker.submit(group_id="c") == "c"


@pytest.mark.parametrize("group_id", ["plain", "naïve 組 🙂", "a?b#c%2Fd&e+f\\g", " samples "])
async def test_json_and_msgpack_give_the_same_records(start_worker, server, group_id):
    wide = [2**63, 2**64, -(2**63) - 1, 10**40]
    data = {"wide": wide, "odd \u2028\x00": "\ufeff\U0010ffff\u202e\x00é", "deep": [{"x": [None, 1e-320]}]}
    server.script = lambda ask: tool_call("add", a=10**30, b=1) if ask.turn == 0 else "größer 🙂"
    worker = await start_worker(tools=ADD)
    await worker.submit(group_id=group_id, task_id="t\x00\n🙂", data=data)
    (leased,) = (await worker.client.lease()).groups
    path = f"/v1/groups/{quote(group_id, safe='')}"
    as_json, as_msgpack = await worker.http.get(path), await worker.http.get(path, headers=MSGPACK)

    assert as_msgpack.headers["content-type"] == "application/msgpack"
    assert (
        leased == from_json(as_json.content, RolloutGroup) == from_msgpack(as_msgpack.content, RolloutGroup)
    )
    assert (leased.group_id, leased.task_id, leased.data) == (group_id, "t\x00\n🙂", data)
    assert as_json.json()["data"] == data
    assert leased.completions[0].turns[0].tool_calls[0].arguments == {"a": 10**30, "b": 1}
    raw, plain = (
        group["completions"][0]["turns"][0]
        for group in (msgspec.msgpack.decode(as_msgpack.content), as_json.json())
    )
    assert np.frombuffer(raw["generation_ids"], "<i4").tolist() == plain["generation_ids"]
    assert np.frombuffer(raw["generation_logprobs"], "<f4").tolist() == plain["generation_logprobs"]


async def test_what_does_not_exist_is_an_error_in_the_usual_form(worker):
    for method, path, status, code in [
        ("GET", "/v1/groups/none", 404, "not_found"),
        ("DELETE", "/v1/groups/%ff%00", 404, "not_found"),
        ("GET", "/v1/groups/none/samples", 404, "not_found"),
        ("POST", "/v1/leases/none/ack", 404, "not_found"),
        ("GET", "/v2/groups", 404, "not_found"),
        ("PUT", "/v1/groups", 405, "method_not_allowed"),
    ]:
        response = await worker.http.request(method, path, headers=MSGPACK)
        error = response.json()["error"]
        assert (response.status_code, error["code"], error["field"]) == (status, code, None)
