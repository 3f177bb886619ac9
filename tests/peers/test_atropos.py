"""The worker as an environment of the real Atropos `run-api`. The tests play the trainer."""

import asyncio
import contextlib
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from aiohttp import web

from tests.support.fake_server import FakeServer, hang, tool_call
from tests.support.given_rewards import given_rewards
from tests.support.harness import ADD, assert_exact, until, worker_process, write_config

pytestmark = pytest.mark.peers

RUN_API = Path(__file__).resolve().parents[2] / ".peers" / "atropos" / "bin" / "run-api"
TEMPLATE = Path(__file__).resolve().parents[1] / "support" / "chatml_tools.jinja"


class Atropos:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None

    def push(self, **settings):
        return {"kind": "atropos", "url": self.url, "group_size": 2, **settings}

    async def start(self):
        command = [RUN_API, "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

        async def answers():
            assert self.process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return await self.ask("GET", "/")

        await until(answers, timeout_s=120)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    async def ask(self, method, path, **body):
        return (await self.http.request(method, path, json=body or None)).raise_for_status().json()

    async def register_trainer(self, batch_size, max_token_len=2048):
        unused = {"wandb_group": "g", "wandb_project": "p", "checkpoint_dir": "none"}
        steps = {"save_checkpoint_interval": 10, "starting_step": 0, "num_steps": 100}
        await self.ask(
            "POST", "/register", batch_size=batch_size, max_token_len=max_token_len, **unused, **steps
        )

    async def start_training(self, batch_size, **options):
        await self.register_trainer(batch_size, **options)
        assert await self.ask("GET", "/batch") == {"batch": None}

    async def register_other(self, group_size):
        other = {"max_token_length": 2048, "desired_name": "other", "weight": 1, "group_size": group_size}
        return (await self.ask("POST", "/register-env", **other))["env_id"]

    async def batch(self):
        async def ask():
            return (await self.ask("GET", "/batch"))["batch"]

        return await until(ask)

    async def queued(self):
        return (await self.ask("GET", "/status"))["queue_size"]


@pytest.fixture(scope="module")
def shared_atropos():
    atropos = Atropos()
    yield atropos
    atropos.kill()


@pytest.fixture
async def atropos(shared_atropos):
    atropos = shared_atropos
    no_reuse = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=atropos.url, timeout=60, trust_env=False, limits=no_reuse) as http:
        atropos.http = http
        if atropos.process:
            await http.get("/reset_data")
        else:
            await atropos.start()
        yield atropos


def samples_in(batch):
    """Back from the conventions of Atropos, which are checked on the way."""
    for group in batch:
        for ids, mask, logprobs in zip(
            *(map(np.array, group[name]) for name in ("tokens", "masks", "inference_logprobs")), strict=True
        ):
            is_sampled = mask != -100
            assert (mask[is_sampled] == ids[is_sampled]).all() and (logprobs[~is_sampled] == 1.0).all()
            yield SimpleNamespace(
                input_ids=ids, completion_mask=is_sampled, old_log_probs=np.where(is_sampled, logprobs, 0.0)
            )


def ids_in(batch):
    return sorted(group["group_overrides"]["group_id"] for group in batch)


def tool_then_answer(ask):
    return f"it is {ask.number}" if ask.turn else tool_call("add", a=ask.number, b=1)


async def push_is(worker, key, words):
    async def check():
        return words in ((await worker.http.get("/v1/stats")).json()["push"][key] or "")

    await until(check)


async def test_batch_serves_multi_turn_groups_with_exact_tokens_masks_and_logprobs(
    atropos, start_worker, server
):
    server.script = tool_then_answer
    worker = await start_worker(push=atropos.push(group_size=4), tools=ADD, sampling={"temperature": 0.7})
    for group_id in "ab":
        await worker.reaches(await worker.submit(n=4, group_id=group_id), "ready")
    await atropos.register_trainer(batch_size=8)
    await push_is(worker, "waiting_for", "has not yet asked")
    batch = await atropos.batch()

    assert ids_in(batch) == ["a", "b"]
    assert_exact(list(samples_in(batch)), server)
    for item in batch:
        group = await worker.reaches(item["group_overrides"]["group_id"], "delivered")
        assert (item["scores"], item["generation_params"]["temperature"]) == ([0, 1, 2, 3], 0.7)
        for row, completion in enumerate(group.completions):
            assert item["advantages"][row] == [completion.advantage * (m != -100) for m in item["masks"][row]]
            assert [m["role"] for m in item["messages"][row]] == ["user", "assistant", "tool", "assistant"]


async def test_groups_with_unscored_rollouts_still_fill_batches_and_move_no_baseline(atropos, start_worker):
    await atropos.start_training(batch_size=8)
    worker = await start_worker(push=atropos.push(group_size=4), **given_rewards(["r"]))
    await worker.submit(n=4, group_id="a", data={"r": [1, 0, "nan", 0.5]})
    await worker.submit(n=4, group_id="b", data={"r": [0.7, "fail", 0.7, 0.7]})
    batch = sorted(await atropos.batch(), key=lambda group: ids_in([group]))

    assert [group["scores"] for group in batch] == [[1, 0, 0.5, 0.5], [0.7] * 4]
    assert [sample.completion_mask.any() for sample in samples_in(batch)] == [True, True, True, False] * 2
    assert [item.get("completion_index") for item in batch[0]["overrides"]] == [0, 1, 3, None]
    assert batch[0]["overrides"][3] == {"set_advantage_to_zero": True}


async def test_a_rollout_whose_history_was_rewritten_gives_a_row_for_each_sample(
    atropos, start_worker, server
):
    server.script = tool_then_answer
    template = TEMPLATE.read_text().replace("'You are helpful.'", "'Messages: ' ~ messages | length")
    await atropos.start_training(batch_size=4)
    worker = await start_worker(
        push=atropos.push(group_size=4), tools=ADD, template=template, scoring={"advantage": "none"}
    )
    await worker.submit()
    (group,) = await atropos.batch()
    assert (group["scores"], group["advantages"]) == ([0, 0, 1, 1], None)
    assert_exact(list(samples_in([group])), server)


async def test_what_atropos_could_never_batch_is_not_sent(atropos, start_worker):
    await atropos.start_training(batch_size=3, max_token_len=100)
    worker = await start_worker(push=atropos.push())
    await push_is(worker, "problem", "batch_size, 3, is no multiple of push.group_size, 2")
    await atropos.http.get("/reset_data")
    await atropos.start_training(batch_size=2, max_token_len=100)

    many = await worker.reaches(await worker.submit(n=3), "failed")
    long = await worker.reaches(await worker.submit("a b " * 100), "failed")
    await worker.submit(group_id="fits")
    assert "it has 3 samples, and push.group_size is 2" in many.reason
    assert "the trainer's max_token_len is 100" in long.reason
    assert ids_in(await atropos.batch()) == ["fits"]


async def test_the_worker_holds_off_at_three_batches_and_held_groups_can_go_stale(atropos, start_worker):
    await atropos.start_training(batch_size=4)
    worker = await start_worker(push=atropos.push(), delivery={"max_staleness": 0})
    for number in range(8):
        await worker.reaches(
            await worker.submit(group_id=str(number)), "delivered" if number < 6 else "ready"
        )
    await push_is(worker, "waiting_for", "is full")
    assert await atropos.queued() == 6

    await worker.client.set_policy(1)
    for group_id in "ab":
        await worker.submit(group_id=group_id)
    served = [group for _ in range(4) for group in await atropos.batch()]
    assert ids_in(served) == [*"012345ab"]
    assert await worker.metric("rollout_groups_total", status="stale") == 2


async def test_the_worker_recovers_when_atropos_restarts(atropos, start_worker, server):
    server.script = tool_then_answer
    await atropos.start_training(batch_size=2)
    worker = await start_worker(push=atropos.push(), tools=ADD)
    await worker.submit(group_id="before")
    served = await atropos.batch()
    await worker.reaches("before", "delivered")

    atropos.kill()
    await push_is(worker, "problem", "no answer")
    await worker.reaches(await worker.submit(group_id="during"), "ready")
    await atropos.start()
    await push_is(worker, "waiting_for", "has not yet asked")
    assert await atropos.queued() == 0
    await atropos.start_training(batch_size=2)
    other = await atropos.register_other(group_size=16)
    served += await atropos.batch()
    await worker.submit(group_id="after")
    served += await atropos.batch()

    assert [ids_in([group]) for group in served] == [["before"], ["during"], ["after"]]
    assert other not in (served[1]["env_id"], served[2]["env_id"])
    assert_exact(list(samples_in(served)), server)
    await worker.reaches("after", "delivered")
    assert await worker.metric("rollout_settled_tokens_total", fate="delivered") == server.served_tokens
    assert await worker.metric("rollout_push_failing") == 0


class LossyProxy(FakeServer):
    """Passes calls on to Atropos. Its script, if it has one, answers in place of /scored_data's reply."""

    atropos = None

    def routes(self):
        return [web.route("*", "/{path}", self.forward)]

    async def forward(self, request):
        headers = {"Content-Type": "application/json"}
        body = await request.read()
        reply = await self.atropos.http.request(request.method, request.path, content=body, headers=headers)
        if request.path == "/scored_data" and self.script:
            with self._counting():
                return await self.script(request)
        return web.Response(status=reply.status_code, body=reply.content)


async def test_a_group_whose_reply_is_lost_is_not_queued_twice_nor_after_kill_9(
    atropos, start_server, server, tmp_path
):
    async def drop(request):
        request.transport.abort()
        await asyncio.sleep(60)

    proxy = await start_server(drop, LossyProxy)
    proxy.atropos = atropos
    await atropos.start_training(batch_size=6)
    other = await atropos.register_other(group_size=2)
    path = write_config(tmp_path, [server], push=atropos.push(url=proxy.url))
    async with worker_process(path) as worker:
        await worker.reaches(await worker.submit(group_id="dropped"), "delivered")
        share = (await atropos.ask("GET", "/status-env", env_id=other))["env_weight"]
        assert share == 0.5, "the registration from before the failure is disconnected"
        await until(lambda: not proxy.open_requests)
        proxy.script = hang
        await worker.submit(group_id="killed")
        await until(lambda: proxy.open_requests)
    proxy.script = None
    async with worker_process(path) as worker:
        await worker.reaches("killed", "delivered")
        await worker.submit(group_id="later")
        assert ids_in(await atropos.batch()) == ["dropped", "killed", "later"]
        assert await atropos.queued() == 0
