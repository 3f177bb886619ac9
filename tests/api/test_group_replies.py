import asyncio
import json
import socket
import tracemalloc

import httpx
import pytest

from rollout_schemas import RolloutGroup, from_msgpack, to_json, to_samples
from rollout_schemas.replies import Lease, SampleList
from rollout_worker.client import WorkerError
from tests.support.harness import until
from tests.support.large_groups import execute, large_group

MSGPACK = {"Accept": "application/msgpack"}


def as_json(value):
    return json.loads(to_json(value))


async def send(stack, worker, path, body):
    """Make a call on a connection of its own, and read nothing of the reply."""
    url, content = httpx.URL(worker.url), json.dumps(body)
    client = stack.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect((url.host, url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAccept: application/msgpack\r\n"
    client.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return client


async def has_ready(worker, count):
    async def holds():
        return await worker.metric("rollout_buffer_groups") == count

    await until(holds)


@pytest.mark.parametrize("compresses", [False, True])
async def test_streamed_replies_hold_what_is_stored(start_worker, compresses):
    worker = await start_worker(traffic={"compress_replies": compresses})
    groups = [
        await large_group(worker, "small", tokens=5),
        await large_group(worker, "large", n=3, turns=3, tokens=500, text_bytes=2**18),
        await large_group(worker, "medium", tokens=50, text_bytes=2**17),
        await large_group(worker, "last", tokens=5),
    ]
    large = groups[1]
    assert await worker.client.group("large") == large
    assert (await worker.http.get("/v1/groups/large")).json() == as_json(large)
    assert await worker.client.samples("large") == to_samples(large)
    samples = await worker.http.get("/v1/groups/large/samples")
    assert samples.json() == as_json(SampleList(to_samples(large)))

    for group in groups:
        group.status = "leased"
    reply = await worker.http.post("/v1/leases", json={"max_groups": 4})
    assert "content-length" not in reply.headers
    assert ("content-encoding" in reply.headers) == compresses
    assert reply.json()["groups"] == as_json(groups)
    await worker.http.post(f"/v1/leases/{reply.json()['lease_id']}/release")
    lease = await worker.client.lease(4)
    assert lease.groups == groups
    await worker.client.release(lease)

    for group in groups:
        group.status = "delivered"
    requests = [{"prompt": "hi", "n": len(group.completions), "group_id": group.group_id} for group in groups]
    assert await worker.client.roll_out_many(requests) == groups


@pytest.mark.parametrize("headers", [MSGPACK, {}], ids=["msgpack", "json"])
async def test_a_lease_is_never_whole_in_memory(worker, headers):
    for index in range(9):  # buffers take up to 9 MB, whatever the lease's size
        await large_group(worker, f"g{index}", n=16, tokens=50, text_bytes=2**18)
    tracemalloc.start()
    try:
        async with worker.http.stream("POST", "/v1/leases", json={"max_groups": 9}, headers=headers) as reply:
            size_bytes = sum([len(piece) async for piece in reply.aiter_raw()])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size_bytes > 36e6
    assert peak_bytes < size_bytes / 3


async def test_a_lease_whose_caller_leaves_in_mid_reply_gives_its_groups_back(worker, stack):
    group = await large_group(worker, "a", n=16, tokens=80_000)
    client = await send(stack, worker, "/v1/leases", {})
    await has_ready(worker, 0)
    client.close()
    await has_ready(worker, 1)
    assert (await worker.client.lease()).groups[0].completions == group.completions


async def test_a_client_that_stops_reading_meets_the_send_deadline(worker, stack, monkeypatch, caplog):
    await large_group(worker, "a", n=16, tokens=80_000)
    monkeypatch.setattr("rollout_worker.http_server.connection.SEND_TIMEOUT_S", 0.2)
    await send(stack, worker, "/v1/leases", {})
    await until(lambda: "it read nothing for 0.2 s" in caplog.text)
    await has_ready(worker, 1)


async def test_beyond_the_limit_on_unread_replies_the_stalest_is_dropped(worker, stack, monkeypatch, caplog):
    for group_id in "ab":
        await large_group(worker, group_id, n=16, tokens=80_000)
    monkeypatch.setattr("rollout_worker.http_server.connection.MAX_UNSENT_BYTES", 1)
    for _ in range(2):
        await send(stack, worker, "/v1/leases", {})
    await until(lambda: "of replies were unread" in caplog.text)
    await has_ready(worker, 1)


async def test_abandoned_long_polls_stop_being_counted_and_take_nothing(worker, stack):
    async def waiting(count):
        return await worker.metric("rollout_waiting_leases") == count

    clients = [await send(stack, worker, "/v1/leases", {"wait_s": 300}) for _ in range(200)]
    await until(lambda: waiting(200))
    for client in clients:
        client.close()
    await until(lambda: waiting(0))
    group_id = await worker.submit()
    assert [group.group_id for group in (await worker.client.lease()).groups] == [group_id]


async def test_a_list_that_can_never_be_accepted_is_too_large(worker):
    reply = await worker.http.post("/v1/groups", json=[{"prompt": "hi"}] * 100_000)
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large")
    assert "retry-after" not in reply.headers


@pytest.mark.parametrize("text_bytes", [0, 2**21])
@pytest.mark.parametrize(
    ("damage", "headers"), [("specs SET spec", MSGPACK), ("results SET completions", {})]
)
async def test_a_damaged_group_fails_and_the_lease_goes_on_without_it(worker, damage, headers, text_bytes):
    await large_group(worker, "damaged", tokens=5, text_bytes=text_bytes)
    await large_group(worker, "sound", tokens=5)
    execute(worker, f"UPDATE {damage} = x'91c1' WHERE seq = (SELECT min(seq) FROM groups)")
    reply = await worker.http.post("/v1/leases", json={"max_groups": 2}, headers=headers)
    groups = as_json(from_msgpack(reply.content, Lease)) if headers else reply.json()
    assert [group["group_id"] for group in groups["groups"]] == ["sound"]
    damaged = await worker.client.group("damaged")
    assert damaged.status == "failed"
    assert "damaged" in damaged.reason


@pytest.mark.parametrize("tokens", [5, 200_000])
async def test_damage_spoils_only_one_msgpack_lease(worker, tokens):
    await large_group(worker, "damaged", tokens=tokens)
    await large_group(worker, "sound", tokens=5)
    execute(worker, "UPDATE results SET completions = x'91c1' WHERE seq = (SELECT min(seq) FROM groups)")
    with pytest.raises(WorkerError, match="cannot be read"):
        await worker.client.lease(2, ttl_s=0.1)
    await has_ready(worker, 2)

    assert [group.group_id for group in (await worker.client.lease(2)).groups] == ["sound"]
    assert (await worker.client.group("damaged")).status == "failed"


async def test_a_group_is_not_pruned_while_it_is_being_sent(start_worker, monkeypatch):
    monkeypatch.setattr("rollout_worker.store.lifecycle._PRUNE_AFTER_S", 0)
    worker = await start_worker(server={"keep_settled_mb": 0})
    group = await large_group(worker, "a", n=16, tokens=80_000)

    def is_pruned(group_id):  # not through the API, where each read would keep the group
        return not execute(worker, "SELECT 1 FROM groups WHERE group_id = ?", group_id)

    async with worker.http.stream("GET", "/v1/groups/a", headers=MSGPACK) as reply:
        await worker.client.ack(await worker.client.lease())
        await worker.submit(group_id="later")
        await worker.http.delete("/v1/groups/later")
        await until(lambda: is_pruned("later"))
        assert from_msgpack(await reply.aread(), RolloutGroup) == group
    await until(lambda: is_pruned("a"))


async def test_a_lease_does_not_expire_while_it_is_being_sent(worker, stack):
    await large_group(worker, "a", n=16, tokens=80_000)
    await send(stack, worker, "/v1/leases", {"ttl_s": 0.5})
    await has_ready(worker, 0)
    await asyncio.sleep(0.7)
    assert not (await worker.client.lease(wait_s=0)).groups
