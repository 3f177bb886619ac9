import psutil

from tests.support.harness import until, worker_process, write_config

MB = 2**20


async def test_over_5000_groups_memory_is_flat_and_the_disk_bounded(tmp_path, server):
    request = {"prompt": "hi", "n": 1, "data": {"filler": "x" * 8000}}
    async with worker_process(write_config(tmp_path, [server], server={"keep_settled_mb": 2})) as worker:
        process, memory_mb = psutil.Process(worker.process.pid), []
        for _ in range(100):
            await worker.client.submit_many([request] * 50)
            await worker.client.ack(await worker.client.lease(50, min_groups=50))
            memory_mb.append(process.memory_info().rss / MB)

        assert await worker.metric("rollout_groups_total", status="delivered") == 5000
        # Keeping the requests alone would take 20 MB over this stretch.
        assert min(memory_mb[-20:]) - min(memory_mb[30:50]) < 3
        # What is kept, 8 MB of free pages, and a write-ahead log of at most 16 MB.
        await until(lambda: sum(path.stat().st_size for path in tmp_path.glob("rollout-data/*")) < 28 * MB)
