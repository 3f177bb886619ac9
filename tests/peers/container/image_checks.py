"""Runs the image that `make test-image` builds. It needs root, so no other target collects this file.

buildah runs it in a chroot, with the image's files, user and environment, on this machine's loopback.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from rollout_schemas import to_samples
from tests.support.fake_server import hang, tool_call
from tests.support.harness import Handle, assert_exact, target, until, write_config

ENVIRON = os.environ | {
    "CONTAINERS_STORAGE_CONF": str(Path(__file__).parents[3] / ".peers/image/storage.conf")
}
IMAGE = "localhost/rollout-worker"
KEY = "key-of-the-test"
CODE = '''
import subprocess


def leave_orphan() -> str:
    """Start a program that outlives its parent."""
    return subprocess.check_output("sleep 200 >/dev/null & echo $!", shell=True, text=True).strip()
'''


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], env=ENVIRON, text=True).strip()


class Containers:
    """Each command gets a new container. They share /config and the data volume."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        image = json.loads(buildah("inspect", "--type", "image", IMAGE))["Docker"]["config"]
        assert list(image["Volumes"]) == ["/data"]
        self.entrypoint = image["Entrypoint"]
        self.serve_command = self.entrypoint + image["Cmd"]
        self.health_command = image["Healthcheck"]["Test"][1:]
        # As Docker does, start the volume from the image's own folder, owner included.
        files = buildah("mount", self._new())
        subprocess.run(["cp", "-a", f"{files}/data", folder / "data"], check=True)

    def _new(self):
        name = buildah("from", "--pull-never", IMAGE)
        self._stack.callback(buildah, "rm", name)
        return name

    async def _start(self, command, settings):
        name = self._new()
        log_path = self._folder / f"{name}.log"
        with log_path.open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                "buildah", "run", "--isolation=chroot", "--cap-drop=ALL",
                f"--volume={self._folder}/config:/config:ro", f"--volume={self._folder}/data:/data",
                *(f"--env=ROLLOUT_SERVER__{key.upper()}={value}" for key, value in settings.items()),
                name, "--", *command, env=ENVIRON, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        self._stack.push_async_callback(_end, process)
        return process, log_path.read_text

    async def run(self, command, **settings):
        """Return the exit code and the output. `settings` are keys of `[server]`."""
        process, log = await self._start(command, settings)
        return await process.wait(), log()

    async def serve(self, grace_s=200):
        """The handle also has `port`, `process`, and `init`, which gets a stop signal."""
        settings = {"host": "127.0.0.1", "port": 0, "api_key": KEY, "shutdown_grace_s": grace_s}
        process, log = await self._start(self.serve_command, settings)

        def address():
            assert process.returncode is None, log()
            return re.search(r"listening on (http://[\d.]+:(\d+))", log())

        found = await until(address, timeout_s=200)
        worker = Handle(found[1], self._folder, KEY)
        self._stack.push_async_callback(worker.close)
        worker.port, worker.process = found[2], process
        inside = psutil.Process(process.pid).children(recursive=True)
        (worker.init,) = (item for item in inside if item.name() == self.serve_command[0])
        return worker


async def _end(process):
    if process.returncode is None:
        for child in reversed(psutil.Process(process.pid).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    await process.wait()


@pytest.fixture
def containers(stack, server, tmp_path):
    tools, rewards = {"leave_orphan": target("leave_orphan")}, {"correct": {"builtin": "math"}}
    write_config(tmp_path / "config", [server], CODE, tools=tools, rewards=rewards)
    return Containers(tmp_path, stack)


async def test_a_group_is_rolled_out_and_scored_by_a_plain_user(containers, server):
    server.script = lambda ask: str(5 + ask.number % 2)
    worker = await containers.serve()

    group = await worker.roll_out(n=4, data={"answer": "5"})

    assert sorted(completion.reward for completion in group.completions) == [0, 0, 1, 1]
    assert_exact(to_samples(group), server)
    assert {item.uids().real for item in [worker.init, *worker.init.children(recursive=True)]} == {10001}


async def test_a_program_that_a_tool_leaves_behind_is_reaped(containers, server):
    server.script = lambda ask: "5" if ask.turn else tool_call("leave_orphan")
    worker = await containers.serve()
    group = await worker.roll_out(n=1, data={"answer": "5"})
    pid = int(group.completions[0].turns[0].tool_calls[0].result)

    (orphan,) = (item for item in worker.init.children() if item.pid == pid)
    orphan.kill()
    await until(lambda: not psutil.pid_exists(pid))


async def test_sigterm_lets_a_group_finish_and_the_volume_keeps_it(containers, server):
    may_answer = asyncio.Event()

    async def script(_):
        await may_answer.wait()
        return "5"

    server.script = script
    first = await containers.serve()
    group_id = await first.submit(data={"answer": "5"})
    await until(lambda: server.open_requests == 2)
    first.init.terminate()

    async def is_stopping():
        return (await first.http.get("/readyz")).status_code == 503

    await until(is_stopping)
    may_answer.set()
    assert await first.process.wait() == 0

    lease = await (await containers.serve()).client.lease()
    assert [(group.group_id, group.metrics["reward_mean"]) for group in lease.groups] == [(group_id, 1)]
    assert len(server.asks) == 2


async def test_a_group_that_outlasts_the_grace_period_runs_in_the_next_container(containers, server):
    server.script = hang
    first = await containers.serve(grace_s=0.1)
    group_id = await first.submit(data={"answer": "5"})
    await until(lambda: server.open_requests == 2)
    first.init.terminate()
    assert await first.process.wait() == 0

    server.script = "5"
    assert (await (await containers.serve()).reaches(group_id, "ready")).metrics["reward_mean"] == 1


async def test_the_health_check_passes_with_a_worker_even_if_its_model_server_is_down(containers, server):
    await server.stop()
    worker = await containers.serve()
    assert (await worker.http.get("/readyz")).status_code == 503
    assert await containers.run(containers.health_command, port=worker.port) == (0, "")


async def test_run_needs_no_key_and_reads_a_folder_of_links(containers, server, tmp_path):
    server.script = "5"
    config = tmp_path / "config"
    (config / "tasks.jsonl").write_text('{"prompt": "2 + 3?", "answer": "5"}\n')
    names = [path.name for path in config.iterdir()]
    (config / "..data").mkdir()  # as Kubernetes mounts a ConfigMap
    for name in names:
        (config / name).rename(config / "..data" / name)
        (config / name).symlink_to(f"..data/{name}")

    arguments = ["run", "tasks.jsonl", "--out", "/data/rollouts.jsonl"]
    code, output = await containers.run([*containers.entrypoint, *arguments])

    assert code == 0, output
    assert json.loads((tmp_path / "data/rollouts.jsonl").read_text())["metrics"]["reward_mean"] == 1


async def test_the_health_check_fails_with_no_worker(containers):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        code, output = await containers.run(containers.health_command, port=silent.getsockname()[1])
    assert code == 1 and "ConnectionRefusedError" in output


async def test_it_will_not_serve_without_a_key(containers):
    code, output = await containers.run(containers.serve_command, port=0)
    assert code == 2 and "ROLLOUT_SERVER__API_KEY" in output


async def test_it_holds_no_torch_and_no_sources(containers):
    _, output = await containers.run(["sh", "-c", "ls /; pip list --disable-pip-version-check"])
    names = re.findall(r"^\S+", output, re.MULTILINE)
    assert "rollout-worker" in names and {"torch", "transformers", "ray", "src"}.isdisjoint(names)
