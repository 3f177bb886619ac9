"""Wires the parts of a worker together. Nothing here is global, so two workers can share a process."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollout_metrics.instruments import WorkerMetrics
from rollout_metrics.usage import ConfigSummary
from rollout_worker.api.application import api_routers, build_application
from rollout_worker.api.auth import is_loopback
from rollout_worker.api.routers.docs import docs_router
from rollout_worker.config import BackendConfig, Config
from rollout_worker.errors import Refusal, SetupError
from rollout_worker.executors.local import LocalExecutor
from rollout_worker.executors.loop_lag import watching_loop_lag
from rollout_worker.executors.protocol import Executor
from rollout_worker.executors.quarantine.executor import QuarantineExecutor
from rollout_worker.http_server.server import bind, serving
from rollout_worker.local_model.process import LocalModel, require_local_extra
from rollout_worker.logs import Redactor
from rollout_worker.monitors.failures import Failures
from rollout_worker.monitors.gauges import show_load, show_servers
from rollout_worker.monitors.server_load import ServerLoads
from rollout_worker.monitors.time_use import TimeUse
from rollout_worker.monitors.traffic import Traffic
from rollout_worker.process_tuning import file_shortage, raise_file_limit
from rollout_worker.rollout.preflight import OpenPreflight, Preflight
from rollout_worker.scoring.versions import Scorers
from rollout_worker.service.admission import Admission
from rollout_worker.service.backend_list import BackendList
from rollout_worker.service.config_changes import ConfigChanges, Setup
from rollout_worker.service.coordinator import Coordinator
from rollout_worker.service.extension import Extension
from rollout_worker.service.external.executor import ExternalExecutor
from rollout_worker.service.intake import Intake
from rollout_worker.service.live_changes import LiveChanges
from rollout_worker.service.results import ResultBuilder
from rollout_worker.store.database import Database
from rollout_worker.tracing.setup import build_tracer
from rollout_worker.viewer.routes import live_viewer_router

if TYPE_CHECKING:
    from rollout_worker.evals.evals import Evals

logger = logging.getLogger(__name__)

_OpenBackends = contextlib.AbstractAsyncContextManager[list[BackendConfig]]


@dataclass(frozen=True)
class RunningWorker:
    """The parts of a started worker that commands use."""

    url: str
    coordinator: Coordinator
    admission: Admission
    preflight: OpenPreflight
    live: LiveChanges


@contextlib.asynccontextmanager
async def run_worker(
    config: Config,
    no_auth: bool = False,
    cancel_pending: bool = False,
    is_embedded: bool = False,
    read_config: Callable[[], Config] | None = None,
) -> AsyncIterator[RunningWorker]:
    """Raises `SetupError` for whatever the user has to change. Quick checks come before slow loads.

    `read_config` gives the config for a reload. Without it, reloads are refused.
    """
    settings = config.server
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    if not (api_key or no_auth or is_loopback(settings.host)):
        raise SetupError(
            f"server.host = {settings.host!r} is open to other machines. "
            "Set an API key in ROLLOUT_SERVER__API_KEY, or pass --no-auth"
        )
    programs = (name for name, item in config.agents.items() if item.runs_programs)
    if not api_key and (name := next(programs, None)):
        raise SetupError(
            f"agents.{name}: a command could read each task's answer from the worker's API. "
            "Set an API key in ROLLOUT_SERVER__API_KEY"
        )
    if config.uses_local_model:
        require_local_extra()
    _allow_files(config, is_embedded)
    async with contextlib.AsyncExitStack() as stack:
        max_pending_bytes = int(settings.max_pending_mb * 2**20)
        store = await stack.enter_async_context(Database.open(settings.data_dir, max_pending_bytes))
        listener = stack.enter_context(bind(settings.host, settings.port))
        with _as_setup_error():
            backends = await BackendList.load(config, store)
        metrics = WorkerMetrics(_labels_of(config, backends), config.scored)
        tracer = build_tracer(config, store, metrics)
        running: list[BackendConfig] = []  # the local model has no address until it has started
        opening = _executor_of(
            config, _noting(backends_of(config, backends.current), running), store, metrics
        )
        executor = await stack.enter_async_context(opening)
        show_load(executor, stack.enter_context(watching_loop_lag(metrics.record)), metrics)
        changes = ConfigChanges(_setup_of(config, executor), store)
        with _as_setup_error():
            await changes.check(cancel_pending)
        admission = Admission(config, executor.catalog, tracer.group_span if tracer else None)
        scorers = Scorers(config)
        preflight = functools.partial(_preflight, config, backends, executor)
        evals = _evals(config, store, admission, preflight, metrics)
        extensions = list(_extensions(config, store, admission, preflight, scorers, metrics, evals))
        extensions += _diagnosis(
            config, backends.current, executor, metrics, lambda: coordinator, lambda: live
        )
        redact = Redactor(config.secrets)
        failures = Failures(
            config.environments, lambda: executor.load().servers, redact, metrics, agents=config.agents
        )
        extensions.append(failures)
        if config.audit:
            from rollout_worker.monitors.audit.audit import Audit

            extensions.append(Audit(config, running, lambda: executor.load().servers, metrics))
        if traffic := config.traffic and Traffic(config.traffic, store, metrics):
            extensions.append(traffic)
        extensions.append(changes)

        def reconfigure(changed: Config) -> None:
            _allow_files(changed, is_embedded)
            show_servers(_labels_of(changed, backends), executor, metrics)
            admission.reconfigure(changed)
            coordinator.reconfigure(changed)

        live: LiveChanges = LiveChanges(
            config, read_config, backends, scorers, executor, extensions, reconfigure
        )
        extensions.append(live)
        if tracer:  # last, because the others can still settle a group as they stop
            await tracer.reconfigured(config, backends.current)
            extensions.append(tracer)
        coordinator: Coordinator = Coordinator(
            config,
            store,
            executor,
            metrics,
            ResultBuilder(config.scoring, scorers, metrics, extensions, store.disk.max_record_bytes),
            extensions,
        )
        with _as_setup_error():
            await stack.enter_async_context(coordinator.running())
        routers = api_routers(coordinator, admission, metrics, settings.max_pending_groups, live, evals)
        viewer = await stack.enter_async_context(live_viewer_router(config, coordinator.stats))
        application = build_application([*routers, docs_router(routers), viewer], api_key, not no_auth)
        url = await stack.enter_async_context(
            serving(traffic.wrap(application) if traffic else application, listener)
        )
        stack.push_async_callback(coordinator.drain, 0)  # first, so that waiting callers get their answer
        yield RunningWorker(url, coordinator, admission, preflight, live)


@contextlib.contextmanager
def _as_setup_error() -> Iterator[None]:
    """At start-up, a refusal has no HTTP caller to go to."""
    try:
        yield
    except Refusal as refusal:
        raise SetupError(str(refusal)) from None


@contextlib.asynccontextmanager
async def _executor_of(
    config: Config, servers: _OpenBackends, store: Database, metrics: WorkerMetrics
) -> AsyncIterator[Executor]:
    external = {name: agent for name, agent in config.agents.items() if agent.external}
    if config.executor.kind != "ray":
        opening = QuarantineExecutor.open(config, servers, metrics.record, is_restoring=bool(external))
        async with opening as own:
            yield ExternalExecutor(config, store, own.local, own, is_apart=False) if external else own
        return

    from rollout_worker.executors.ray.connection import connected

    with connected(config):
        from rollout_worker.executors.ray.executor import RayExecutor

        async with (
            servers as backends,
            RayExecutor.open(config, contextlib.nullcontext(backends), metrics) as on_ray,
        ):
            if not external:
                yield on_ray
                return
            needed = config.model_copy(
                update={"agents": external, "tools": {}, "environments": {}, "mcp": {}}
            )
            running = contextlib.nullcontext(backends)
            async with LocalExecutor.open(needed, running, metrics.record, is_restoring=True) as here:
                yield ExternalExecutor(config, store, here, on_ray, is_apart=True)


def _preflight(
    config: Config, backends: BackendList, executor: Executor
) -> contextlib.AbstractAsyncContextManager[Preflight]:
    are_up = all(server.state == "up" for server in executor.load().servers.values())
    return Preflight.open(config, backends.current if are_up and config.executor.kind != "ray" else [])


def _setup_of(config: Config, executor: Executor) -> Setup:
    builtins = {name: str(item.builtin) for name, item in config.environments.items() if item.builtin}
    model, rewards = config.model, sorted(config.rewards)
    agents = {name: item.gives_reward for name, item in config.agents.items()}
    catalog, teachers = executor.catalog, sorted(config.teachers)
    return Setup(
        model.name,
        model.tokenizer,
        config.eval_only,
        rewards,
        catalog,
        builtins,
        agents,
        teachers,
        model.images,
    )


def _diagnosis(
    config: Config,
    backends: list[BackendConfig],
    executor: Executor,
    metrics: WorkerMetrics,
    coordinator: Callable[[], Coordinator],
    live: Callable[[], LiveChanges],
) -> list[Extension]:
    summary = ConfigSummary(
        has_feed=bool(config.tasks),
        tools=config.tools.keys(),
        remote_rewards=[name for name, item in config.rewards.items() if item.builtin in ("judge", "http")],
        process_tools=[name for name, tool in config.tools.items() if tool.processes],
        has_push=config.push is not None,
    )
    servers = ServerLoads(backends, Redactor(config.secrets), lambda: executor.load().inflight > 0)
    time_use = TimeUse(
        summary,
        config.server.max_inflight,
        config.scoring.max_queued_groups,
        metrics,
        lambda: coordinator().state(),
        recent=lambda: coordinator().history.recent(),
        server_loads=servers.loads,
        settled_evals=lambda: coordinator().history.settled_evals,
        unclaimed_rollouts=lambda: coordinator().unclaimed_rollouts(),
        queued_mb_share=lambda: executor.load().bytes_to_score / 2**20 / live().config.scoring.max_queued_mb,
    )
    return [servers, time_use]


def _evals(
    config: Config, store: Database, admission: Admission, preflight: OpenPreflight, metrics: WorkerMetrics
) -> "Evals | None":
    if not config.evals:
        return None
    from rollout_worker.evals.evals import Evals

    return Evals(config, store, admission, preflight, metrics)


def _extensions(
    config: Config,
    store: Database,
    admission: Admission,
    preflight: OpenPreflight,
    scorers: Scorers,
    metrics: WorkerMetrics,
    evals: "Evals | None",
) -> Iterator[Extension]:
    """Each is imported only if it is used, to keep an idle worker small."""
    if scorers.normalizer.methods:
        from rollout_worker.monitors.normalizer import Normalizing

        yield Normalizing(scorers, store, metrics)
    if config.ensembles:
        from rollout_worker.monitors.agreement import Agreement

        yield Agreement(config.ensembles, store, metrics)
    if config.teachers:
        from rollout_worker.monitors.teachers import TeacherMetrics

        yield TeacherMetrics(config.teachers, metrics)
    if config.health:
        from rollout_worker.monitors.health import Health

        yield Health(config.health, store, metrics)
    if config.scoring.drop_zero_variance:
        from rollout_worker.monitors.filtering import Filtering

        yield Filtering(store, metrics)
    if config.tasks:
        from rollout_worker.feed.feed import Feed
        from rollout_worker.feed.files import FeedFiles

        # Rows are spooled in the data folder, because the system's temporary one may be in memory.
        files = FeedFiles(
            config.tasks, config.feed, config.curriculum, config.server.data_dir, admission, preflight
        )
        intake = Intake(config.server, config.delivery.max_staleness)
        yield Feed(files, intake, store, metrics, scorers.solving)
    if evals:
        yield evals
    if config.push:  # ahead of the run log, because it can still deliver a group as it stops
        from rollout_worker.push.pusher import build_push

        yield build_push(config, store, metrics)
    if config.run_log:
        from rollout_worker.run_log.writer import RunLog

        run_log = RunLog(config.run_log, config.server, config.tasks.keys(), store, metrics)
        if evals:
            eval_log = run_log.eval_log()
            evals.on_done = eval_log.add
            yield eval_log
        yield run_log


@contextlib.asynccontextmanager
async def backends_of(config: Config, servers: list[BackendConfig]) -> AsyncIterator[list[BackendConfig]]:
    if config.uses_local_model:
        async with LocalModel(config).running() as backend:
            yield [backend]
    else:
        yield servers


@contextlib.asynccontextmanager
async def _noting(opening: _OpenBackends, running: list[BackendConfig]) -> AsyncIterator[list[BackendConfig]]:
    async with opening as backends:
        running += backends
        yield backends


def _labels_of(config: Config, backends: BackendList) -> list[str]:
    return ["local"] if config.uses_local_model else [backend.label for backend in backends.current]


def _allow_files(config: Config, is_embedded: bool) -> None:
    """An embedded worker's process, and so its limits, are the host program's."""
    if shortage := (file_shortage if is_embedded else raise_file_limit)(config.server.max_inflight):
        logger.warning("%s", shortage)
