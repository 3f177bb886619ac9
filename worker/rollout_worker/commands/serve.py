"""`rollout-worker serve`."""

import asyncio
import contextlib
import logging
import signal

from rollout_worker.app import RunningWorker, run_worker
from rollout_worker.background import BackgroundTasks
from rollout_worker.commands.runtime import on_stop_signal
from rollout_worker.commands.signal_witness import SignalWitness
from rollout_worker.config import Config, load_config
from rollout_worker.errors import Refusal
from rollout_worker.process_tuning import tune_garbage_collector

logger = logging.getLogger(__name__)

_SIGNALLED = "a signal reached the worker's children, and may have ended a program of this group"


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
        await _until_stopped(worker, config.server.shutdown_grace_s, asked_to_reload)
    logger.info("stopped")


async def _until_stopped(worker: RunningWorker, grace_s: float, asked_to_reload: asyncio.Event) -> None:
    loop, asked_to_stop, tasks = asyncio.get_running_loop(), asyncio.Event(), BackgroundTasks()

    def distrust_running_groups() -> None:
        if asked_to_stop.is_set():
            logger.info("there is no grace period, because the signal reached the worker's children too")
            tasks.start(worker.coordinator.drain(0), "stopping")
        elif count := worker.coordinator.abandon_running(_SIGNALLED):
            logger.warning("%d running groups are dropped: a signal reached the worker's children", count)

    async def reload_when_asked() -> None:
        while True:
            await asked_to_reload.wait()
            asked_to_reload.clear()
            witness.ask()  # a terminal that closes sends SIGHUP to the whole job
            with contextlib.suppress(Refusal):  # it has been logged
                await worker.live.reload()

    # Soon, so that the same signal to the worker is seen first.
    witness = SignalWitness(lambda: loop.call_soon(distrust_running_groups))
    with contextlib.closing(witness):
        on_stop_signal(loop, asked_to_stop.set, grace_s)
        logger.info("listening on %s", worker.url)
        reloading = tasks.keep_running(reload_when_asked, "reloading")
        await asked_to_stop.wait()
        reloading.cancel()
        on_stop_signal(loop, tasks.cancel)
        tasks.start(worker.coordinator.drain(grace_s), "draining")
        witness.ask()
        await tasks.join()
