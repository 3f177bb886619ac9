import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fake_server import FakeServer
from tests.support.harness import worker_here, write_config

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1", TOKENIZERS_PARALLELISM="false"
)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def start_server(stack):
    async def start(script="hello", kind=FakeServer, **options):
        server = await kind(script, **options).start()
        stack.push_async_callback(server.stop)
        return server

    return start


@pytest.fixture
async def server(start_server):
    """Says "hello", until a test sets its `script`."""
    return await start_server()


@pytest.fixture
def start_worker(stack, tmp_path, server):
    """Takes the arguments of `write_config`. By default the worker uses `server`."""

    async def start(servers=None, **options):
        path = write_config(tmp_path, [server] if servers is None else servers, **options)
        return await stack.enter_async_context(worker_here(path))

    return start


@pytest.fixture
async def worker(start_worker):
    return await start_worker()
