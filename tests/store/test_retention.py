from tests.support.harness import until, worker_here, write_config

MB = 2**20


def large(number):
    return {"group_id": f"g{number}", "prompt": "hi", "n": 1, "data": {"filler": "x" * (MB // 4)}}


def size_mb(folder, pattern="*"):
    return sum(path.stat().st_size for path in (folder / "rollout-data").glob(pattern)) / MB


async def is_gone(worker, number):
    return (await worker.http.get(f"/v1/groups/g{number}")).status_code == 404


async def test_the_groups_that_settled_first_are_pruned_and_pending_ones_never(start_worker):
    worker = await start_worker(server={"keep_settled_mb": 1.1})
    await worker.client.submit(large(0))
    for number in range(1, 11):
        await worker.client.roll_out(large(number))
    await until(lambda: is_gone(worker, 6))

    assert [number for number in range(11) if not await is_gone(worker, number)] == [0, 7, 8, 9, 10]
    assert (await worker.client.lease()).groups[0].data == large(0)["data"]


async def test_the_room_that_a_backlog_took_goes_back_to_the_disk(tmp_path, server):
    path = write_config(tmp_path, [server], server={"keep_settled_mb": 2})
    async with worker_here(path) as worker:
        for number in range(160):
            await worker.client.submit(large(number))
        assert size_mb(tmp_path) > 40
        await worker.client.ack(await worker.client.lease(160, min_groups=160))

        # What is kept, and 8 MB of free pages for the next groups.
        await until(lambda: size_mb(tmp_path, "*.sqlite3") < 2 + 8 + 1)
        assert size_mb(tmp_path, "*-wal") <= 16
        assert (await worker.client.group("g159")).data == large(159)["data"]
