"""Runs the local model's process for a test, and talks to it."""

import asyncio
import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import numpy as np

from tests.support.tiny_model import forward_logprobs

KEY = "test-key"


@contextlib.contextmanager
def server_process(folder, *arguments, environ=None):
    command = [
        sys.executable,
        "-m",
        "rollout_worker.local_model.server",
        "--source",
        folder,
        "--name",
        "tiny",
    ]
    lifeline, held_end = os.pipe()
    with subprocess.Popen(
        [*command, "--lifeline", str(lifeline), *arguments],
        env=os.environ | {"LOCAL_MODEL_API_KEY": KEY, "OMP_NUM_THREADS": "1"} | (environ or {}),
        stdout=subprocess.PIPE,
        pass_fds=[lifeline],
        start_new_session=True,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
            os.close(lifeline)
            os.close(held_end)


@contextlib.contextmanager
def serve_local(folder, *arguments):
    with server_process(folder, *arguments) as process:
        line = process.stdout.readline().strip()
        assert line.startswith("http://127.0.0.1:"), line
        yield LocalServer(line, folder)


@dataclass
class LocalServer:
    url: str
    folder: Path

    async def call(self, path, body=None, key=KEY):
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
        async with aiohttp.request(method, self.url + path, json=body, headers=headers) as reply:
            return reply.status, await reply.json(content_type=None)

    async def post(self, path, **body):
        status, reply = await self.call(path, body)
        assert status == 200, reply

    async def reload(self, folder):
        await self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})

    async def update(self, folder, label, mode="abort"):
        await self.post(f"/pause?mode={mode}")
        await self.reload(folder)
        await self.post("/update_weight_version", new_version=label)
        await self.post("/resume")

    async def complete(self, prompt, **settings):
        asked = {"model": "tiny", "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
        status, reply = await self.call("/v1/completions", asked | {"prompt": prompt} | settings)
        assert status == 200, reply
        return reply["choices"][0] | {"usage": reply["usage"]}

    async def complete_exactly(self, prompt, **settings):
        """Also checks the logprobs against a plain forward pass."""
        choice = await self.complete(prompt, **settings)
        expected = forward_logprobs(self.folder, prompt + choice["token_ids"])[len(prompt) :]
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-3)
        return choice

    async def until_running(self, count):
        while (await self.call("/load"))[1]["server_load"] != count:
            await asyncio.sleep(0.002)

    async def until_started(self, request):
        """`request` is the task of the only request, which may be over before it is seen running."""
        while not request.done() and not (await self.call("/load"))[1]["server_load"]:
            await asyncio.sleep(0.002)
