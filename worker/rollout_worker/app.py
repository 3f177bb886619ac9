"""Wires the parts of a worker together. Nothing here is global, so two workers can share a process."""

import asyncio
import contextlib
import logging
import resource
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from rollout_metrics.instruments import WorkerMetrics
from rollout_worker.api.application import build_application
from rollout_worker.api.door import is_loopback
from rollout_worker.api.handlers import Handlers
from rollout_worker.api.server import bind, serving, url_of
from rollout_worker.backends.pool import ServerPool
from rollout_worker.config import BackendConfig, Config
from rollout_worker.errors import Refusal, SetupError
from rollout_worker.local_model.process import LocalModel, require_local_extra
from rollout_worker.parts.agreement import Agreement
from rollout_worker.parts.feed import Feed
from rollout_worker.parts.filtering import Filtering
from rollout_worker.parts.health import Health
from rollout_worker.parts.normalizing import Normalizing
from rollout_worker.parts.push import Push
from rollout_worker.parts.run_log import RunLog
from rollout_worker.parts.time_use import TimeUse
from rollout_worker.parts.traffic import Traffic
from rollout_worker.plugins.registry import Plugins
from rollout_worker.rollout.assembly import reply_roles
from rollout_worker.rollout.model import Model
from rollout_worker.scoring.scorer import Scorer
from rollout_worker.service.admission import Admission
from rollout_worker.service.conclusion import Concluder
from rollout_worker.service.coordinator import Coordinator
from rollout_worker.service.executor import Executor
from rollout_worker.service.part import Part
from rollout_worker.store.database import Database
from rollout_worker.viewer.routes import live_routes

logger = logging.getLogger(__name__)

# Beside a connection for each rollout: the trainer's connections, the store, and what users' code opens.
_SPARE_FILES = 256
_LAG_INTERVAL_S = 0.1
_LAG_WINDOW_S = 15


@dataclass(frozen=True)
class Worker:
    url: str
    coordinator: Coordinator
    admission: Admission


@contextlib.asynccontextmanager
async def run_worker(config: Config, no_auth: bool = False) -> AsyncIterator[Worker]:
    """Raises `SetupError` for whatever the user has to change. Quick checks come before slow loads."""
    settings = config.server
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    if not (api_key or no_auth or is_loopback(settings.host)):
        raise SetupError(
            f"server.host = {settings.host!r} is open to other machines. "
            "Set an API key in ROLLOUT_SERVER__API_KEY, or pass --no-auth"
        )
    if not config.backends:
        require_local_extra()
    if shortage := raise_file_limit(settings.max_inflight):
        logger.warning("%s", shortage)
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(Database.open(settings.data_dir))
        listener = stack.enter_context(bind(settings.host, settings.port))
        plugins = Plugins(config)
        model = Model(config, reply_roles(plugins))
        await stack.enter_async_context(plugins.running())
        backends = await stack.enter_async_context(backends_of(config))
        metrics = WorkerMetrics((backend.label for backend in backends), config.rewards)
        servers = await stack.enter_async_context(ServerPool.open(config, backends, metrics))
        admission = Admission(config, plugins.catalog())
        scorer = Scorer(config)
        parts = list(_parts(config, store, admission, scorer, metrics))
        if traffic := config.traffic and Traffic(config, store, metrics):
            parts.append(traffic)
        executor = Executor(config, model, plugins, servers, metrics)
        coordinator = Coordinator(
            config, store, executor, servers, metrics, Concluder(config, scorer, metrics, parts), parts
        )
        try:
            await stack.enter_async_context(coordinator.running())
        except Refusal as refusal:
            raise SetupError(str(refusal)) from None
        stack.callback(asyncio.create_task(_watch_loop_lag(metrics)).cancel)
        handlers = Handlers(coordinator, admission, metrics, settings.max_pending_groups)
        pages = await stack.enter_async_context(live_routes(config, coordinator.stats))
        application = build_application(handlers, api_key, not no_auth, pages)
        await stack.enter_async_context(
            serving(traffic.wrap(application) if traffic else application, listener)
        )
        stack.push_async_callback(coordinator.drain, 0)  # first, so that waiting callers get their answer
        yield Worker(url_of(listener), coordinator, admission)


def _parts(
    config: Config, store: Database, admission: Admission, scorer: Scorer, metrics: WorkerMetrics
) -> Iterator[Part]:
    if scorer.normalizer.methods:
        yield Normalizing(scorer.normalizer, store, metrics)
    if config.ensembles:
        yield Agreement(config, store, metrics)
    if config.health:
        yield Health(config.health, store, metrics)
    if config.scoring.drop_zero_variance:
        yield Filtering(store, metrics)
    if config.tasks:
        yield Feed(config, store, admission, metrics)
    if config.run_log:
        yield RunLog(config, store, metrics)
    if config.push:
        yield Push(config, store, metrics)
    yield TimeUse(config, store, metrics)


@contextlib.asynccontextmanager
async def backends_of(config: Config) -> AsyncIterator[list[BackendConfig]]:
    if config.backends:
        yield config.backends
    else:
        async with LocalModel(config).running() as backend:
            yield [backend]


def raise_file_limit(max_inflight: int) -> str | None:
    """Return an explanation if the limit is too low all the same."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = max_inflight + _SPARE_FILES
    if soft == resource.RLIM_INFINITY:
        return None
    wanted = max(4 * needed, 8192)
    for limit in (wanted, needed):
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        if limit > soft:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                soft = limit
    if soft >= needed:
        return None
    return (
        f"server.max_inflight = {max_inflight} needs {needed} file descriptors; the limit is {soft}. "
        "Raise it (ulimit -n, or docker run --ulimit nofile=...), or lower server.max_inflight"
    )


async def _watch_loop_lag(metrics: WorkerMetrics) -> None:
    lags_s = deque([0.0], maxlen=int(_LAG_WINDOW_S / _LAG_INTERVAL_S))
    metrics.loop_lag_s.set_function(lambda: max(lags_s))
    while True:
        due = time.monotonic() + _LAG_INTERVAL_S
        await asyncio.sleep(_LAG_INTERVAL_S)
        lags_s.append(max(0.0, time.monotonic() - due))
