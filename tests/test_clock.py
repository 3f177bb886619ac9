import asyncio
import socket
import time

import pytest

from rollout_worker.clock import RunningTimeout


async def test_it_raises_at_its_limit_and_not_before():
    started_at = time.monotonic()
    with pytest.raises(TimeoutError):
        async with RunningTimeout(0.1):
            await asyncio.Event().wait()
    assert time.monotonic() - started_at >= 0.1
    assert asyncio.current_task().cancelling() == 0


async def test_a_limit_that_was_left_never_fires_and_none_is_no_limit():
    async with RunningTimeout(0.01):
        pass
    async with RunningTimeout(None):
        assert await asyncio.sleep(0.1, "slept") == "slept"


async def test_cancellation_from_outside_stays_cancellation():
    async def wait():
        async with RunningTimeout(60):
            await asyncio.Event().wait()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("limit_s", [0.001, 0.2])
async def test_a_reply_that_came_during_a_stall_wins_over_the_limit(limit_s):
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with theirs:
        async with RunningTimeout(limit_s):
            asyncio.get_running_loop().call_soon(lambda: (theirs.send(b"ok"), time.sleep(0.3)))
            assert await reader.readexactly(2) == b"ok"
    writer.close()


async def test_code_that_keeps_blocking_the_loop_still_times_out():
    with pytest.raises(TimeoutError):
        async with RunningTimeout(0.01):
            for _ in range(100):
                time.sleep(0.07)
                await asyncio.sleep(0)


async def test_excused_time_extends_the_limit_only_while_it_grows():
    excused_until, outlived = time.monotonic() + 0.3, False
    with pytest.raises(TimeoutError):
        async with RunningTimeout(0.1, lambda: min(time.monotonic(), excused_until)):
            outlived = await asyncio.sleep(0.3, True)
            await asyncio.Event().wait()
    assert outlived


@pytest.mark.parametrize(("limit_s", "step_s"), [(0.001, 0.01), (10, 0.5), (60, 1), (3600, 36)])
async def test_a_long_limit_wakes_the_loop_seldom(limit_s, step_s, monkeypatch):
    loop, delays_s = asyncio.get_running_loop(), []
    call_later = loop.call_later
    monkeypatch.setattr(loop, "call_later", lambda *args: delays_s.append(args[0]) or call_later(*args))
    async with RunningTimeout(limit_s):
        assert delays_s == [step_s]
