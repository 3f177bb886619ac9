"""Time a lease and its ack over HTTP, with few and with many groups in the store."""

import itertools
import json
import time
from statistics import median

from benchmarks import harness, service
from benchmarks.workloads import GROUP_SIZE
from rollout_worker.client import Client

SIZES = (500, 50_000)
BATCH, TIMED = 500, 100
ROUNDS = 3


def fill(client: Client, requests, count: int) -> None:
    client.submit_many(itertools.islice(requests, count))
    while client.stats()["pending_groups"]["ready"] < count:
        time.sleep(0.05)


def lease_and_ack_ms(client: Client, requests) -> float:
    fill(client, requests, TIMED)
    times_s = []
    for _ in range(TIMED):
        started_at = time.perf_counter()
        client.ack(client.lease())
        times_s.append(time.perf_counter() - started_at)
    return 1000 * median(times_s)


def main() -> None:
    """Two workers are timed in turn. Their groups have one rollout each, so that none is pruned."""
    args = harness.parse_args(__doc__, {"W1": GROUP_SIZE})
    requests = ({**request, "prompt": "Say something.", "n": 1} for request in service.requests(args))
    with (
        harness.simulator(args) as url,
        service.running(args, url) as few,
        service.running(args, url) as many,
    ):
        clients = dict(zip(SIZES, (Client(few.url), Client(many.url)), strict=True))
        for size, client in clients.items():
            for batch in range(size // BATCH):
                named = (
                    {**request, "group_id": f"{hash((batch, i)):x}"} for i, request in enumerate(requests)
                )
                fill(client, named, BATCH)
                client.ack(client.lease(BATCH))
        rounds = [
            {size: lease_and_ack_ms(client, requests) for size, client in clients.items()}
            for _ in range(ROUNDS)
        ]
        for client in clients.values():
            client.group(f"{hash((0, 0)):x}")  # the first is still stored
    print(json.dumps({f"ms_with_{size}": median(times[size] for times in rounds) for size in SIZES}))


if __name__ == "__main__":
    main()
