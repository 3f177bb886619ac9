import asyncio
import contextlib
import os
import resource
import signal

import psutil
import pytest

from rollout_worker.client import WorkerError
from tests.support.chaos import is_alive
from tests.support.fake_server import hang, tool_call
from tests.support.harness import assert_exact, command, target, until, worker_process, write_config


async def test_after_kill_9_unfinished_groups_run_again_and_finished_ones_are_kept(tmp_path, server):
    server.script = lambda ask: hang() if "stuck" in ask.text else "hello"
    path = write_config(tmp_path, [server], server={"max_inflight": 2})
    async with worker_process(path) as worker:
        await worker.submit(group_id="acked")
        acked = await worker.client.lease()
        await worker.client.ack(acked)
        await worker.submit(group_id="leased")
        lease = await worker.client.lease()
        ready = await worker.reaches(await worker.submit(group_id="ready"), "ready")
        await worker.submit("stuck", group_id="running")
        await worker.submit(group_id="queued")
        await until(lambda: server.open_requests == 2)

    server.script = "hello"
    async with worker_process(path) as worker:
        rest = await worker.client.lease(9, min_groups=3)

        assert [group.group_id for group in rest.groups] == ["ready", "running", "queued"]
        assert rest.groups[0].completions == ready.completions
        assert await worker.client.group("leased") == lease.groups[0]
        assert_exact([*acked.samples(), *lease.samples(), *rest.samples()], server)
        for each, group_ids in ((acked, ["acked"]), (lease, ["leased"])):
            assert (await worker.client.ack(each)).group_ids == group_ids
        await worker.client.ack(rest)
        assert (
            await worker.client.submit({"prompt": "hi", "n": 2, "group_id": "acked"})
        ).status == "delivered"
        assert (await worker.client.lease(wait_s=0)).lease_id is None
        per_group = server.served_tokens // 5
        assert await worker.metric("rollout_generated_tokens_total", backend="recovered") == 2 * per_group
        assert await worker.metric("rollout_generated_tokens_total") == 4 * per_group
        assert await worker.metric("rollout_settled_tokens_total", fate="delivered") == 4 * per_group


async def test_sigterm_lets_running_groups_finish_and_takes_no_more(tmp_path, server):
    gate = asyncio.Event()

    async def script(_):
        await gate.wait()
        return "hello"

    server.script = script
    path = write_config(tmp_path, [server], server={"shutdown_grace_s": 200, "max_inflight": 2})
    async with worker_process(path) as worker:
        caller = asyncio.create_task(worker.roll_out())
        await until(lambda: server.open_requests == 2)
        queued = await worker.submit()
        worker.process.terminate()
        await until(lambda: "stopping" in worker.log())

        assert (await worker.http.get("/readyz")).status_code == 503
        assert (await worker.http.get("/healthz")).status_code == 200
        assert (await worker.http.post("/v1/groups", json={"prompt": "hi"})).status_code == 503
        gate.set()
        assert (await caller).status == "delivered"
        assert await worker.process.wait() == 0
        assert len(server.asks) == 2
    async with worker_process(path) as worker:
        await worker.reaches(queued, "ready")


async def test_sigterm_with_the_server_down_answers_callers_and_costs_no_attempt(tmp_path, server):
    path = write_config(tmp_path, [server], server={"shutdown_grace_s": 0.1, "max_attempts": 1})
    await server.stop()
    async with worker_process(path) as worker:
        poll = asyncio.create_task(worker.client.lease(wait_s=200))
        await worker.submit(group_id="g")
        caller = asyncio.create_task(worker.roll_out())
        await until(lambda: queued_is(worker, 2))
        worker.process.terminate()

        assert await worker.process.wait() == 0
        assert (await poll).lease_id is None
        with pytest.raises(WorkerError, match="will run at its next start"):
            await caller
        assert "Traceback" not in worker.log()

    await server.start()
    async with worker_process(path) as worker:
        await worker.reaches("g", "ready")


async def queued_is(worker, count):
    return await worker.metric("rollout_queued_groups") == count


STARTS_A_PROGRAM = '''
import pathlib, subprocess

def run() -> int:
    """Run a program."""
    script = "touch started; until [ -e go ]; do sleep 0.05; done"
    return subprocess.call(["sh", "-c", script], cwd=pathlib.Path(__file__).parent)
'''


def signal_its_group(process):
    os.killpg(process.pid, signal.SIGINT)


def signal_each_process(process):
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.terminate()


@pytest.mark.local_executor("the signal would end the private Ray")
@pytest.mark.parametrize("stop", [signal_its_group, signal_each_process], ids=["a terminal", "systemd"])
async def test_a_stop_signal_that_ends_a_tools_program_too_is_not_scored(tmp_path, server, stop):
    server.script = lambda ask: "Done." if ask.turn else tool_call("run")
    sections = {"server": {"shutdown_grace_s": 200}, "tools": {"run": target("run")}}
    path = write_config(tmp_path, [server], STARTS_A_PROGRAM, **sections)
    async with worker_process(path, start_new_session=True) as worker:
        group_id = await worker.submit(n=1)
        await until((tmp_path / "started").exists)
        stop(worker.process)
        assert await worker.process.wait() == 0

    (tmp_path / "go").touch()
    async with worker_process(path) as worker:
        (completion,) = (await worker.reaches(group_id, "ready")).completions
        assert completion.turns[0].tool_calls[0].result == "0"


def hang_up_on_its_group(process):
    os.killpg(process.pid, signal.SIGHUP)


def end_its_children(process):
    for each in psutil.Process(process.pid).children():
        each.terminate()


@pytest.mark.local_executor("the signal would end the private Ray")
@pytest.mark.parametrize("send", [hang_up_on_its_group, end_its_children])
async def test_a_signal_that_ends_a_tools_program_and_not_the_worker_is_not_scored(tmp_path, server, send):
    server.script = lambda ask: "Done." if ask.turn else tool_call("run")
    path = write_config(tmp_path, [server], STARTS_A_PROGRAM, tools={"run": target("run")})
    async with worker_process(path, start_new_session=True) as worker:
        for _ in range(2):  # the witness is replaced
            group_id = await worker.submit(n=1)
            await until((tmp_path / "started").exists)
            (tmp_path / "started").unlink()
            send(worker.process)
            assert "a signal reached" in (await worker.reaches(group_id, "stale")).reason

        group_id = await worker.submit(n=1)
        await until((tmp_path / "started").exists)
        worker.process.send_signal(signal.SIGHUP)  # to the worker alone, it is only a reload
        await until(lambda: "reloaded" in worker.log())
        (tmp_path / "go").touch()
        await worker.reaches(group_id, "ready")


async def test_a_second_signal_ends_the_grace_period(tmp_path, server):
    server.script = hang
    async with worker_process(write_config(tmp_path, [server], server={"shutdown_grace_s": 9000})) as worker:
        await worker.reaches(await worker.submit(), "running")
        worker.process.send_signal(signal.SIGINT)
        await until(lambda: "stopping" in worker.log())
        worker.process.send_signal(signal.SIGINT)
        assert await worker.process.wait() == 0


HUNG_CODE = """
import asyncio, pathlib, subprocess, sys, time

def note(name):
    pathlib.Path(__file__).with_name(f"{name}.began").touch()

def start_and_hang(name):
    subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    note(name)
    time.sleep(600)

def on_thread() -> str:
    "Hang."
    note("on_thread")
    time.sleep(600)

def in_process() -> str:
    "Hang."
    start_and_hang("in_process")

async def stubborn() -> str:
    "Ignore cancellation, with each thread of the loop's executor hung."
    for _ in range(40):
        asyncio.get_running_loop().run_in_executor(None, time.sleep, 600)
    note("stubborn")
    while True:
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            pass

async def blocking() -> str:
    "Block the event loop."
    note("blocking")
    time.sleep(600)

def reward(**_):
    start_and_hang("reward")
"""


def calls_what_the_prompt_names(ask):
    name = ask.text.partition("run:")[2].partition("<")[0]
    return "hello" if name == "reward" else tool_call(name)


@pytest.mark.local_executor("it counts the children of the worker's own process")
@pytest.mark.parametrize(("ending", "exit_code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
async def test_hung_code_does_not_hold_the_worker_and_no_child_outlives_it(
    tmp_path, server, ending, exit_code
):
    server.script = calls_what_the_prompt_names
    tools = {name: target(name, timeout_s=600) for name in ("on_thread", "in_process", "stubborn")}
    tools["in_process"]["processes"] = 1
    path = write_config(
        tmp_path,
        [server],
        HUNG_CODE,
        server={"shutdown_grace_s": 0.1},
        tools=tools,
        rewards={"reward": target("reward", timeout_s=600)},
    )
    async with worker_process(path) as worker:
        for name in (*tools, "reward"):
            await worker.submit(f"run:{name}", n=1)
            await until((tmp_path / f"{name}.began").exists)
        children = psutil.Process(worker.process.pid).children(recursive=True)
        worker.process.send_signal(ending)

        assert len(children) == 6  # two reward hosts, a tool's process, two programs and the signal witness
        assert await worker.process.wait() == exit_code, worker.log()
        await until(lambda: not any(map(is_alive, children)))


@pytest.mark.local_executor("on Ray it blocks an actor: see tests/peers/test_ray.py")
async def test_sigterm_ends_a_worker_whose_loop_is_blocked_and_says_where(tmp_path, server):
    server.script = calls_what_the_prompt_names
    tools = {"blocking": target("blocking")}
    path = write_config(tmp_path, [server], HUNG_CODE, server={"shutdown_grace_s": 0}, tools=tools)
    async with worker_process(path) as worker:
        group_id = await worker.submit("run:blocking", n=1)
        await until((tmp_path / "blocking.began").exists)
        worker.process.terminate()

        assert await worker.process.wait() == 1
        assert "in blocking" in worker.log()

    server.script = "hello"
    async with worker_process(path) as worker:
        await worker.reaches(group_id, "ready")


async def test_a_second_worker_on_the_folder_is_refused(worker):
    code, output = await command("serve", "--config", worker.folder / "worker.toml")

    assert (code, "another worker is using" in output, "Traceback" in output) == (2, True, False)
    assert (await worker.roll_out()).status == "delivered"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="another process's limits are set on Linux only")
async def test_a_full_disk_gives_503_damages_nothing_and_heals(tmp_path, server):
    gate = asyncio.Event()

    async def script(ask):
        if "gated" in ask.text:
            await gate.wait()
        return "hello"

    async def readiness_is(status):
        return (await worker.http.get("/readyz")).status_code == status

    server.script = script
    path = write_config(tmp_path, [server])
    async with worker_process(path) as worker:
        await worker.submit(group_id="leased")
        lease = await worker.client.lease()
        await worker.submit("gated", group_id="running")
        await until(lambda: server.open_requests == 2)
        limits = resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (8192, limits[1]))
        gate.set()
        await until(lambda: readiness_is(503))

        for route, body in (
            ("groups", {"prompt": "hi", "group_id": "refused"}),
            (f"leases/{lease.lease_id}/ack", {}),
        ):
            response = await worker.http.post(f"/v1/{route}", json=body)
            assert (response.status_code, response.json()["error"]["code"]) == (503, "store_unavailable")
            assert "retry-after" in response.headers
        assert await worker.client.group("leased") == lease.groups[0]

        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, limits)
        await until(lambda: readiness_is(200))
        await worker.reaches("running", "ready")

    async with worker_process(path) as worker:
        assert (await worker.http.get("/v1/groups/refused")).status_code == 404
        assert (await worker.client.ack(lease)).group_ids == ["leased"]
        assert_exact([*lease.samples(), *(await worker.client.lease()).samples()], server)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="another process's limits are set on Linux only")
async def test_no_group_starts_while_a_result_does_not_fit_though_small_writes_do(tmp_path, server):
    server.script = lambda ask: "\x01" * 100_000 if "large" in ask.text else "hello"
    server.max_model_len = 200_000
    async with worker_process(write_config(tmp_path, [server], sampling={"max_tokens": 150_000})) as worker:
        limits = resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE)
        room = (tmp_path / "rollout-data" / "store.sqlite3-wal").stat().st_size + 2**20
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (room, limits[1]))
        await worker.submit("large", group_id="large")
        await until(lambda: "cannot be written" in worker.log())
        await worker.submit(group_id="small")

        assert (await worker.http.get("/readyz")).status_code == 503
        assert (await worker.client.group("small")).status == "queued"
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, limits)
        assert len((await worker.client.lease(2, min_groups=2)).groups) == 2
