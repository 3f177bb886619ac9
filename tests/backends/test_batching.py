"""The rounds are taken by hand here, on both event loops: the service runs on uvloop, Ray actors need not."""

import asyncio
import contextlib
import functools
import ssl

import aiohttp
import pytest
import trustme
import uvloop
from aiohttp import web

from rollout_schemas import to_samples
from rollout_worker.backends import batching
from rollout_worker.http_calls import open_session
from tests.support.fake_server import tool_call
from tests.support.harness import ADD, assert_exact, until

CROWD = 3


class Scene:
    """A server that answers each call when it is told to, with the name of the call `size` times over."""

    def __init__(self):
        self.batches = batching.ReplyBatches()
        self.gates, self.requests, self.dropped, self.calls = {}, {}, [], []
        self.authority = trustme.CA()

    @contextlib.asynccontextmanager
    async def running(self):
        app, self.urls = web.Application(), {}
        app.router.add_post("/{name}", self.handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.authority.issue_cert("127.0.0.1").configure_cert(tls)
        for scheme, context in (("http", None), ("https", tls)):
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
            self.urls[scheme] = f"{scheme}://127.0.0.1:{runner.addresses[-1][1]}"
        with contextlib.closing(self.batches):
            async with open_session(self.batches.response_class()) as self.session:
                try:
                    yield self
                finally:
                    for call in self.calls:
                        call.cancel()
                    await asyncio.gather(*self.calls, return_exceptions=True)
                    await runner.cleanup()

    async def handle(self, request):
        name = request.match_info["name"]
        self.requests[name], self.gates[name] = request, asyncio.Event()
        try:
            await self.gates[name].wait()
        except asyncio.CancelledError:
            self.dropped.append(name)
            raise
        return web.Response(text=name * int(request.query["size"]))

    async def call(self, name, size=1, scheme="http"):
        trust = ssl.create_default_context()
        self.authority.configure_trust(trust)

        async def post():
            url = f"{self.urls[scheme]}/{name}?size={size}"
            async with self.session.post(url, data=b"{}", ssl=trust if scheme == "https" else True) as reply:
                return await reply.text()

        self.calls.append(call := asyncio.create_task(post()))
        await until(lambda: name in self.gates)
        return call

    async def crowd(self, count=CROWD):
        return [await self.call(f"other{number}") for number in range(count)]

    async def answer(self, name):
        """Returns after a later call has gone there and back, so the reply has reached the socket."""
        self.gates[name].set()
        later = await self.call(f"after-{name}")
        self.gates[f"after-{name}"].set()
        await later

    def round(self):
        self.batches._round()


def on_both_loops(test):
    @pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
    def wrapper(run, monkeypatch):
        for name, value in {"_LEAST_OPEN_CALLS": CROWD, "_SLOW_CALL_S": 0, "_ROUND_S": 3600}.items():
            monkeypatch.setattr(batching, name, value)

        async def main():
            async with asyncio.timeout(60), Scene().running() as scene:
                await test(scene, functools.partial(monkeypatch.setattr, batching))

        run(main())

    return wrapper


@on_both_loops
async def test_in_a_crowd_slow_replies_are_read_whole_at_the_next_round(scene, _):
    others = await scene.crowd()
    small, large = await scene.call("a"), await scene.call("b", size=5_000_000)
    scene.round()
    await scene.answer("a")
    await scene.answer("b")
    assert not small.done() and not large.done()
    scene.round()
    assert (await small, await large) == ("a", "b" * 5_000_000)
    assert not any(call.done() for call in others)


@on_both_loops
async def test_without_a_crowd_no_reply_waits_for_a_round(scene, _):
    calls = await scene.crowd(CROWD - 1)
    scene.round()
    scene.gates["other0"].set()
    assert await calls[0] == "other0"


@on_both_loops
async def test_the_reply_of_a_quick_call_does_not_wait_for_a_round(scene, configure):
    configure("_SLOW_CALL_S", 3600)
    calls = await scene.crowd()
    scene.round()
    scene.gates["other0"].set()
    assert await calls[0] == "other0"


@on_both_loops
async def test_a_reply_under_tls_does_not_wait_for_a_round(scene, _):
    await scene.crowd()
    call = await scene.call("secret", scheme="https")
    scene.round()
    scene.gates["secret"].set()
    assert await call == "secret"


@on_both_loops
async def test_a_call_that_waits_for_rounds_can_be_cancelled_and_learns_of_a_lost_connection(scene, _):
    cancelled, lost, _ = await scene.crowd()
    scene.round()
    cancelled.cancel()
    await until(lambda: scene.dropped == ["other0"])
    scene.requests["other1"].transport.abort()
    await until(lambda: scene.round() or lost.done())
    assert isinstance(lost.exception(), aiohttp.ClientConnectionError)

    # New connections take the closed ones' file descriptors.
    first, second = await scene.call("a"), await scene.call("b")
    scene.round()
    await scene.answer("a")
    await scene.answer("b")
    scene.round()
    assert (await first, await second) == ("a", "b")


@on_both_loops
async def test_rounds_go_on_by_themselves_until_the_last_of_a_crowd_is_answered(scene, configure):
    configure("_ROUND_S", 0.01)
    calls = await scene.crowd()
    scene.round()
    for number, call in enumerate(calls):
        scene.gates[f"other{number}"].set()
        assert await call == f"other{number}"


async def test_rollouts_whose_replies_are_read_in_rounds_are_exact(start_worker, server, monkeypatch):
    for name, value in {"_LEAST_OPEN_CALLS": 4, "_SLOW_CALL_S": 0, "_ROUND_S": 0.005}.items():
        monkeypatch.setattr(batching, name, value)

    async def script(ask):
        await asyncio.sleep(ask.number % 7 / 200)
        return tool_call("add", a=ask.number, b=1) if ask.turn < 3 else f"done {ask.number}"

    server.script = script
    worker = await start_worker(tools=ADD)
    groups = await worker.client.roll_out_many({"prompt": f"task {i}", "n": 4} for i in range(8))
    assert len(server.asks) == 8 * 4 * 4
    assert_exact([sample for group in groups for sample in to_samples(group)], server)
