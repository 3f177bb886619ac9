import contextlib
import os
import secrets

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fake_server import FakeServer
from tests.support.harness import worker_here, write_config
from tests.support.ray_cluster import ray_cluster

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_UPDATE_CHECK="1", TOKENIZERS_PARALLELISM="false"
)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Ray reads these as it is imported: stay on loopback, and report nothing.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))


def pytest_addoption(parser):
    parser.addoption("--executor", choices=["local", "ray"], default="local", help="where workers run groups")


def pytest_runtest_setup(item):
    if item.config.getoption("executor") == "ray" and (mark := item.get_closest_marker("local_executor")):
        pytest.skip(mark.args[0])


@pytest.fixture(scope="session", autouse=True)
def executor(request):
    """With `--executor ray`, each worker of each test runs its groups in an actor on one real Ray node."""
    if request.config.getoption("executor") == "local":
        yield
        return
    import ray

    with ray_cluster(cpus=4) as cluster, pytest.MonkeyPatch.context() as patch:
        for key, value in {
            "KIND": "ray",
            "ADDRESS": cluster.address,
            "ACTORS": 1,
            "SHIP_FOLDER": "false",
        }.items():
            patch.setenv(f"ROLLOUT_EXECUTOR__{key}", str(value))
        with ray.init(cluster.address):
            yield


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
