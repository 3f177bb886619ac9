"""`rollout-worker serve`."""

import asyncio
import contextlib
import logging
import signal

from rollout_worker.app import run_worker
from rollout_worker.background import BackgroundTasks
from rollout_worker.commands.runtime import on_stop_signal
from rollout_worker.commands.signal_witness import signal_witness
from rollout_worker.config import Config, load_config
from rollout_worker.errors import Refusal
from rollout_worker.process_tuning import tune_garbage_collector
from rollout_worker.service.live_changes import LiveChanges

logger = logging.getLogger(__name__)


async def serve(config: Config, no_auth: bool, cancel_pending: bool) -> None:
    """A stop signal to the worker alone drains. Any other, or a second, stops at once and loses nothing."""
    loop = asyncio.get_running_loop()
    if not config.gateway.port and any(agent.external for agent in config.agents.values()):
        logger.warning("gateway.port is not set, so external agents' sessions cannot outlive this worker")
    asked_to_reload = asyncio.Event()  # a SIGHUP during start-up takes effect after it
    signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(asked_to_reload.set))
    async with run_worker(
        config, no_auth, cancel_pending, read_config=lambda: load_config(config.file)
    ) as worker:
        tune_garbage_collector(config.server.max_inflight if config.executor.kind == "local" else 0)
        grace_s, asked_to_stop, tasks = config.server.shutdown_grace_s, asyncio.Event(), BackgroundTasks()
        with signal_witness() as others_were_signalled:
            on_stop_signal(loop, asked_to_stop.set, grace_s)
            logger.info("listening on %s", worker.url)
            tasks.keep_running(lambda: _reload_when_asked(worker.live, asked_to_reload), "reloading")
            await asked_to_stop.wait()
            tasks.cancel()
            if worker.coordinator.state()["pending_groups"]["running"] and others_were_signalled():
                logger.info("stopping at once, because the signal reached the worker's children too")
                await worker.coordinator.drain(0)
            else:
                tasks.start(worker.coordinator.drain(grace_s), "draining")
        on_stop_signal(loop, tasks.cancel)
        await tasks.join()
    logger.info("stopped")


async def _reload_when_asked(live: LiveChanges, is_asked: asyncio.Event) -> None:
    while True:
        await is_asked.wait()
        is_asked.clear()
        with contextlib.suppress(Refusal):  # it has been logged
            await live.reload()
