import asyncio
import json
import time
from types import SimpleNamespace

import pytest

from rollout_worker.client import WorkerError
from tests.support.fake_server import http_error


def ids_of(lease):
    return [group.group_id for group in lease.groups]


async def make_ready(worker, *group_ids):
    for group_id in group_ids:
        await worker.reaches(await worker.submit(group_id=group_id), "ready")


async def status_of_refusal(call):
    with pytest.raises(WorkerError) as caught:
        await call
    return caught.value.status


async def test_with_nothing_ready_the_lease_id_is_null(worker):
    for body in (None, {}, {"wait_s": 0.05}):
        assert (await worker.http.post("/v1/leases", json=body)).json() == {
            "lease_id": None,
            "groups": [],
            "done": False,
        }


async def test_groups_are_lent_in_the_order_of_acceptance_not_of_finishing(worker, server):
    gate = asyncio.Event()

    async def script(ask):
        if "slow" in ask.text:
            await gate.wait()
        return "hello"

    server.script = script
    await worker.submit("slow", group_id="first")
    await make_ready(worker, "second", "third")
    gate.set()
    await worker.reaches("first", "ready")

    lease = await worker.client.lease(2)
    assert ids_of(lease) == ["first", "second"]
    assert [group.status for group in lease.groups] == ["leased"] * 2
    assert ids_of(await worker.client.lease(2)) == ["third"]


async def test_a_long_poll_waits_for_min_groups(worker):
    poll = asyncio.create_task(worker.client.lease(5, min_groups=3, wait_s=200))
    await make_ready(worker, "a", "b")
    assert not poll.done()
    await worker.submit(group_id="c")
    assert ids_of(await poll) == ["a", "b", "c"]


async def test_a_poll_that_runs_out_takes_what_there_is(worker):
    await make_ready(worker, "a")
    assert ids_of(await worker.client.lease(4, min_groups=4, wait_s=0.05)) == ["a"]


async def test_many_pollers_get_each_group_once(worker):
    polls = [asyncio.create_task(worker.client.lease(wait_s=200)) for _ in range(12)]
    accepted = await worker.client.submit_many([{"prompt": "hi", "n": 1}] * 12)
    lent = [group_id for lease in await asyncio.gather(*polls) for group_id in ids_of(lease)]
    assert sorted(lent) == sorted(item.group_id for item in accepted)


async def test_a_poller_that_has_left_takes_nothing(worker):
    body = json.dumps({"wait_s": 200})
    reader, writer = await asyncio.open_connection("127.0.0.1", worker.http.base_url.port)
    writer.write(f"POST /v1/leases HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    await worker.roll_out()  # by its end, the poll has arrived
    writer.write_eof()
    assert await reader.read() == b""
    writer.close()

    await make_ready(worker, "a")
    assert ids_of(await worker.client.lease(wait_s=0)) == ["a"]


async def test_a_failed_group_is_never_lent(worker, server):
    server.script = lambda _: http_error(400)
    group = await worker.reaches(await worker.submit(), "failed")

    assert "planted failure" in group.reason
    assert (await worker.client.lease(wait_s=0)).lease_id is None


async def test_an_ack_can_be_repeated_and_ends_the_lease(worker):
    await make_ready(worker, "a", "b")
    lease = await worker.client.lease(2)
    first = await worker.client.ack(lease, step=7)
    without_body = await worker.http.post(f"/v1/leases/{lease.lease_id}/ack")

    assert first.group_ids == without_body.json()["group_ids"] == ["a", "b"]
    assert await worker.metric("rollout_groups_total", status="delivered") == 2
    assert await status_of_refusal(worker.client.renew(lease)) == 409
    assert await status_of_refusal(worker.client.release(lease)) == 409
    assert (await worker.client.lease(wait_s=0)).lease_id is None


async def test_an_expired_leases_groups_wake_a_poller_and_the_lease_is_lost(worker):
    await make_ready(worker, "a", "b")
    expired = await worker.client.lease(2, ttl_s=0.05)
    second = await worker.client.lease(1, wait_s=200)

    assert ids_of(second) == ["a"]
    for action in (worker.client.ack, worker.client.renew, worker.client.release):
        assert await status_of_refusal(action(expired)) == 409
    assert (await worker.client.group("b")).status == "ready"
    assert (await worker.client.ack(second)).group_ids == ["a"]
    assert await worker.metric("rollout_delivery_wait_seconds_count") == 2


async def test_an_expired_lease_is_lost_to_a_caller_who_waits_for_its_group(worker):
    await make_ready(worker, "a")
    expired = await worker.client.lease(ttl_s=0.01)
    await worker.reaches("a", "ready")

    assert (await worker.roll_out(group_id="a")).status == "delivered"
    assert await status_of_refusal(worker.client.ack(expired)) == 409


async def test_a_late_ack_counts_if_nobody_else_took_the_groups(worker):
    await make_ready(worker, "a")
    lease = await worker.client.lease(ttl_s=0.01)
    await worker.reaches("a", "ready")

    assert (await worker.client.ack(lease)).group_ids == ["a"]
    assert (await worker.client.group("a")).status == "delivered"


async def test_a_renewal_starts_the_ttl_again(worker, monkeypatch):
    clock = SimpleNamespace(now=time.time())
    monkeypatch.setattr("rollout_worker.store.database.time", SimpleNamespace(time=lambda: clock.now))
    await make_ready(worker, "a")
    lease = await worker.client.lease(ttl_s=100)

    clock.now += 99
    assert (await worker.client.renew(lease)).group_ids == ["a"]
    clock.now += 99
    assert (await worker.client.lease(wait_s=0)).lease_id is None
    clock.now += 2
    assert ids_of(await worker.client.lease(wait_s=0)) == ["a"]


async def test_released_groups_are_offered_again_in_their_old_place(worker):
    await make_ready(worker, "a", "b")
    lease = await worker.client.lease()

    assert (await worker.client.release(lease)).group_ids == ["a"]
    assert await status_of_refusal(worker.client.ack(lease)) == 409
    assert await status_of_refusal(worker.client.renew(lease)) == 409
    assert ids_of(await worker.client.lease(2)) == ["a", "b"]
    assert (await worker.client.release(lease)).group_ids == []
    assert (await worker.client.group("a")).status == "leased"


async def test_a_release_can_be_repeated_after_its_group_went_to_a_caller(worker):
    await make_ready(worker, "a")
    lease = await worker.client.lease()
    await worker.client.release(lease)
    await worker.roll_out(group_id="a")

    assert (await worker.client.release(lease)).group_ids == []
