"""A seeded run of a real worker process among everything that goes wrong, checked against the promises.

The seed fixes which faults are drawn, though not how they interleave. The driver keeps no tokens: the
server's answer follows from its prompt, so a sample can be checked by itself however long the run is.
"""

import asyncio
import contextlib
import random
import socket
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

from rollout_schemas.records import FINAL_STATUSES
from rollout_worker.client import AsyncClient, WorkerError
from tests.support.fake_server import FakeServer, Say, hang, http_error, logprob_of, tool_call
from tests.support.harness import ADD, target, until, worker_process, write_config
from tests.support.tokenizer import EOS, decode, encode

GROUP_SIZE = 4
AHEAD_GROUPS = 48
MAX_STALENESS = 3
KEEP_SETTLED_MB = 4
# The write-ahead log, the free pages that are kept, leases, and groups that are pending or just settled.
DISK_ALLOWANCE_MB = 24
MAX_GROWTH_MB = 5
# This share of the groups runs after the last kill, so that one process lives long enough to show a leak.
CALM_SHARE = 0.5
CODE = """
def length(completion_ids, luck, **_):
    if luck[0] < 0.02:
        raise RuntimeError("planted failure")
    return [len(ids) + index / 2 for index, ids in enumerate(completion_ids)]
"""
OPENING = encode("<|im_start|>assistant\n")


def script_for(ids):
    """All that the model says in the turn that `ids` are in, and how much of it they hold already."""
    start = len(ids) - ids[::-1].index(OPENING[0]) - 1 + len(OPENING)
    prompt = decode(ids[:start])
    number = sum(ids[:start]) % 1000
    if prompt.count("<|im_start|>assistant") == 1 and number % 3:
        text = tool_call("add", a=number, b=1)
    else:
        text = f"The value is {number}. " * (1 + number % 8)
    return [*encode(text), EOS], len(ids) - start


def check_sample(sample):
    """Promise 1: the mask covers what the server said after exactly these ids, with its logprobs."""
    ids, mask = sample.input_ids.tolist(), sample.completion_mask.tolist()
    expected_mask = [0] * len(ids)
    for start in range(len(OPENING), len(ids)):
        if ids[start - len(OPENING) : start] == OPENING:
            said, _ = script_for(ids[:start])
            assert ids[start : start + len(said)] == said, sample
            expected_mask[start : start + len(said)] = [1] * len(said)
    assert mask == expected_mask and any(mask), sample
    logprobs = [logprob_of(index, token) if mask[index] else 0.0 for index, token in enumerate(ids)]
    assert sample.old_log_probs.tolist() == logprobs, sample


@dataclass
class Report:
    events: Counter = field(default_factory=Counter)
    statuses: Counter = field(default_factory=Counter)
    tokens: dict = field(default_factory=dict)  # of the last process, once it is idle
    stretches: list = field(default_factory=list)  # for each process: (groups settled, MB in memory), often
    peak_disk_mb: float = 0.0
    duration_s: float = 0.0

    def calm_memory_mb(self):
        """The last process's memory in each quarter of its groups. The first quarter is its warm-up."""
        points = self.stretches[-1]
        first, last = points[0][0], points[-1][0]
        quarters = [[], [], [], []]
        for settled, memory_mb in points:
            quarters[4 * (settled - first) // (last - first + 1)].append(memory_mb)
        return [statistics.median(quarter) for quarter in quarters if quarter]


class Chaos:
    def __init__(self, folder, groups, kills, seed):
        self.folder, self.groups, self.kills, self.seed = folder, groups, kills, seed
        self.report = Report()
        self.final = {}
        self.acked = set()
        self.open_ids = set()
        self.version = 0
        self.server_dice = self.dice("server")

    def dice(self, purpose):
        return random.Random(f"{self.seed} {purpose}")

    async def run(self):
        """Raises `AssertionError`, perhaps in an `ExceptionGroup`, where a promise is broken."""
        started_at = time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            self.servers = [await FakeServer(self.answer).start() for _ in range(2)]
            for server in self.servers:
                stack.push_async_callback(server.stop)
            port = free_port()
            path = write_config(
                self.folder,
                self.servers,
                CODE,
                server={"port": port, "max_inflight": 64, "keep_settled_mb": KEEP_SETTLED_MB},
                rollout={"request_timeout_s": 2},
                tools=ADD,
                rewards={"length": target("length")},
                scoring={"processes": 1},
                delivery={"max_staleness": MAX_STALENESS},
            )
            client = AsyncClient(f"http://127.0.0.1:{port}", retry_s=200)
            self.client = await stack.enter_async_context(client)
            async with asyncio.TaskGroup() as tasks:
                others = [tasks.create_task(job) for job in (self.submit(), self.train(), self.audit())]
                await self.supervise(path, others)
        self.report.statuses.update(self.final.values())
        self.report.duration_s = time.monotonic() - started_at
        self.check_bounds()
        return self.report

    async def answer(self, ask):
        said, done = script_for(ask.ids)
        rest, luck = said[done:], self.server_dice.random()
        await asyncio.sleep(self.server_dice.random() / 50)
        for share, fault, make in (
            (0.002, "hangs", hang),
            (0.01, "server errors", lambda: http_error(500)),
            (0.012, "refusals", lambda: http_error(400)),
            (0.014, "busy answers", lambda: http_error(503)),
            (0.017, "dropped connections", lambda: ask.request.transport.abort() or hang()),
            (0.06, "aborts", lambda: Say(rest[: len(rest) // 2], "abort")),
        ):
            if luck < share:
                self.report.events[fault] += 1
                outcome = make()
                return await outcome if asyncio.iscoroutine(outcome) else outcome
        return Say(rest)

    async def supervise(self, path, others):
        dice, rough_groups = self.dice("kills"), int(self.groups * (1 - CALM_SHARE))
        for goal in sorted(dice.sample(range(1, rough_groups), self.kills)):
            async with worker_process(path) as worker:
                await self.watch(worker, goal)
                await asyncio.sleep(dice.random() / 2)
                children = psutil.Process(worker.process.pid).children(recursive=True)
            self.report.events["kills"] += 1
            await until(lambda children=children: not any(map(is_alive, children)))
            assert "Traceback" not in worker.log(), worker.log()
        async with worker_process(path) as worker:
            await self.watch(worker, self.groups)
            for task in others:
                task.cancel()
            await self.check_idle(worker)
            assert "Traceback" not in worker.log(), worker.log()

    async def watch(self, worker, goal):
        process, points = psutil.Process(worker.process.pid), []
        self.report.stretches.append(points)
        progress_at = time.monotonic()
        while not points or len(self.final) < goal:
            if points and len(self.final) > points[-1][0]:
                progress_at = time.monotonic()
            assert time.monotonic() - progress_at < 120, f"nothing settles: {self.open_ids}"
            points.append((len(self.final), process.memory_info().rss / 2**20))
            disk_mb = sum(file.stat().st_size for file in (self.folder / "rollout-data").iterdir()) / 2**20
            self.report.peak_disk_mb = max(self.report.peak_disk_mb, disk_mb)
            for server in self.servers:
                server.asks.clear()
                server.served.clear()
            await asyncio.sleep(0.05)

    async def submit(self):
        dice = self.dice("requests")
        async with asyncio.TaskGroup() as tasks:
            for number in range(self.groups):
                await until(lambda number=number: number - len(self.final) < AHEAD_GROUPS, timeout_s=600)
                group_id, luck = f"group-{number}", dice.random()
                request = {"group_id": group_id, "prompt": f"Task {number}", "n": GROUP_SIZE}
                request["data"] = {"luck": dice.random()}
                if luck < 0.05:
                    tasks.create_task(self.wait_for(request))
                    continue
                await self.client.submit(request)
                if luck > 0.95:
                    tasks.create_task(self.cancel(group_id, dice.random() / 4))
                else:
                    self.open_ids.add(group_id)

    async def wait_for(self, request):
        group = await self.client.roll_out(request)
        self.report.events["groups waited for"] += 1
        for sample in await self.client.samples(group.group_id):
            check_sample(sample)
        self.settle(group.group_id, group.status)

    async def cancel(self, group_id, delay_s):
        await asyncio.sleep(delay_s)
        self.report.events["cancellations"] += 1
        self.settle(group_id, (await self.client.cancel(group_id)).status)

    async def train(self):
        dice, step = self.dice("trainer"), 0
        while True:
            lease = await self.client.lease(8, min_groups=4, wait_s=0.2, ttl_s=1)
            if lease.lease_id is None:
                continue
            lent = {group.group_id for group in lease.groups}
            assert not lent & self.acked, f"offered again after an ack: {lent & self.acked}"
            for sample in lease.samples():
                check_sample(sample)
                assert 0 <= self.version - sample.model_version <= MAX_STALENESS
                self.report.events["samples checked"] += 1
            luck, step = dice.random(), step + 1
            try:
                if luck < 0.08:
                    self.report.events["leases abandoned"] += 1
                elif luck < 0.12:
                    await self.client.release(lease)
                else:
                    for group_id in (await self.client.ack(lease, step=step)).group_ids:
                        self.acked.add(group_id)
                        self.settle(group_id, "delivered")
            except WorkerError as error:
                raise AssertionError("the only trainer cannot lose a lease to another") from error
            if step % 8 == 0:
                self.version += 1
                await self.client.set_policy(self.version)
                self.report.events["policy versions"] += 1

    async def audit(self):
        """Finds the groups that end by themselves, and reads settled ones again until they are pruned."""
        dice = self.dice("audit")
        while True:
            await asyncio.sleep(0.3)
            for group_id in sorted(self.open_ids):
                if group_id not in self.final:
                    group = await self.client.group(group_id)
                    if group.status in FINAL_STATUSES:
                        self.settle(group_id, group.status)
            self.open_ids -= self.final.keys()
            recent = list(self.final)[-200:]
            await self.read_again(dice.sample(recent, min(5, len(recent))))

    async def read_again(self, group_ids):
        for group_id in group_ids:
            try:
                self.settle(group_id, (await self.client.group(group_id)).status)
            except WorkerError as error:
                assert error.status == 404, error

    def settle(self, group_id, status):
        assert status in FINAL_STATUSES, (group_id, status)
        assert self.final.setdefault(group_id, status) == status, (group_id, self.final[group_id], status)

    async def check_idle(self, worker):
        await self.read_again(list(self.final)[-1000:])
        delivered = {group_id for group_id, status in self.final.items() if status == "delivered"}
        assert self.acked <= delivered
        assert (await self.client.lease(wait_s=0)).lease_id is None
        stats = await self.client.stats()
        assert (sum(stats["pending_groups"].values()), stats["held_tokens"], stats["inflight"]) == (0, 0, 0)
        generated = await worker.metric("rollout_generated_tokens_total")
        assert generated == await worker.metric("rollout_settled_tokens_total") > 0, stats
        self.report.tokens = {"generated": stats["generated_tokens"], "settled": stats["settled_tokens"]}

    def check_bounds(self):
        assert self.final.keys() == {f"group-{number}" for number in range(self.groups)}
        assert self.report.peak_disk_mb < KEEP_SETTLED_MB + DISK_ALLOWANCE_MB, self.report.peak_disk_mb
        _, *warm_mb = self.report.calm_memory_mb()
        assert warm_mb[-1] - warm_mb[0] < MAX_GROWTH_MB, warm_mb


def is_alive(process):
    """An orphan that nobody has reaped is dead all the same."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port():
    """One below the range that the system gives to connections, so that it stays free between restarts."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")
